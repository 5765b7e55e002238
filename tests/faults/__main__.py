"""Runs clients against three allocators while servers are killed, and checks what the clients were told."""

import argparse
import json
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from tests.faults.planted import CAUGHT_AS
from tests.faults.run import fault_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000, help="calls that get a definite answer")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plant", choices=CAUGHT_AS, help="a fault to plant, in place of the outages")
    arguments = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="promalloc-faults-"))
    print(f"The history and the servers' logs are in {directory}", file=sys.stderr)
    terminated = threading.Event()  # what was done by then is still judged
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    verdict = fault_run(directory, arguments.operations, arguments.seed, arguments.plant, terminated.is_set)
    kinds = Counter(violation.kind for violation in verdict.violations)
    print(json.dumps(verdict.figures | {"violations": kinds}, indent=2))
    for kind, detail in {violation.kind: violation for violation in reversed(verdict.violations)}.values():
        print(f"The first {kind}: {detail}")
    for complaint in verdict.complaints:
        print(complaint)
    sys.exit(bool(verdict.violations or verdict.complaints))
