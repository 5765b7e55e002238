"""Runs clients against three allocators while servers are killed and frozen, and checks the answers."""

import argparse
import json
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from tests.faults.planted import CAUGHT_AS, settings_for
from tests.faults.run import Settings, fault_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000, help="calls that get a definite answer")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=("postgres", "sqlite"), default="postgres")
    parser.add_argument("--plant", choices=CAUGHT_AS, help="a bug to plant, which the checker must catch")
    options = parser.parse_args()
    settings = Settings(options.operations, options.seed, options.database, **settings_for(options.plant))
    directory = Path(tempfile.mkdtemp(prefix="promalloc-faults-"))
    print(f"The history and the servers' logs are in {directory}", file=sys.stderr)
    terminated = threading.Event()  # the calls that were made by then are still checked
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    verdict = fault_run(directory, settings, terminated.is_set)
    kinds = Counter(violation.kind for violation in verdict.violations)
    print(json.dumps(verdict.figures | {"violations": kinds}, indent=2))
    for kind, detail in {violation.kind: violation for violation in reversed(verdict.violations)}.values():
        print(f"The first {kind}: {detail}")
    for problem in verdict.problems:
        print(problem)
    sys.exit(bool(verdict.violations or verdict.problems))
