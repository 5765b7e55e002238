"""Writes each call to the history, and counts progress."""

import json
import threading

from tests.faults.checker.history import is_definite

_KEPT = ("code", "lease", "state", "job", "user", "team", "expires_at", "granted_at", "ended_at", "next")
_KEPT_OF_MEMBER = ("id", "node", "cpus", "memory_bytes", "gpus", "ports")


def essentials(reply):
    kept = {key: reply[key] for key in _KEPT if key in reply}
    if "members" in reply:
        kept["members"] = [{key: member[key] for key in _KEPT_OF_MEMBER} for member in reply["members"]]
    if "leases" in reply:
        kept["leases"] = [essentials(lease) for lease in reply["leases"]]
    return kept


class Recorder:
    def __init__(self, file):
        self.operations = 0  # calls with a definite answer
        self.grants = 0
        self._file = file
        self._lock = threading.Lock()

    def record(self, call):
        line = json.dumps(call, separators=(",", ":")) + "\n"
        with self._lock:
            self._file.write(line)
            self.operations += is_definite(call)
            self.grants += call["status"] == 201
