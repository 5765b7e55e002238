"""`python -m tests.faults.checker DIRECTORY` checks the history that a run left there."""

import json
import sys
from pathlib import Path

from tests.faults.checker import check
from tests.faults.checker.history import read_calls

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    directory = Path(sys.argv[1])
    site, outages, events = (
        json.loads((directory / f"{name}.json").read_text()) for name in ("site", "outages", "events")
    )
    violations, _ = check(read_calls(directory / "history.jsonl"), site, outages, events)
    for kind, detail in violations:
        print(f"{kind}: {detail}")
    print(f"{len(violations)} violations")
    sys.exit(bool(violations))
