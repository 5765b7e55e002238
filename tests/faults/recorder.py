"""Writes each call to the history file, and counts the run's progress."""

import json
import threading
from collections import Counter

from tests.faults.checker.history import is_definite, is_operation

_LEASE_FIELDS = (
    "code",
    "lease",
    "state",
    "job",
    "user",
    "team",
    "expires_at",
    "granted_at",
    "ended_at",
    "preempt_at",
    "reservation",
    "start",
    "end",
    "next",
)
_MEMBER_FIELDS = ("id", "node", "cpus", "memory_bytes", "gpus", "ports")


def checked_fields(reply):
    """Returns the part of a reply that the checker reads, which keeps the history small."""
    kept = {key: reply[key] for key in _LEASE_FIELDS if key in reply}
    if reply.get("lease"):
        kept["members"] = [{key: member[key] for key in _MEMBER_FIELDS} for member in reply["members"]]
    elif reply.get("reservation"):
        kept["gpus"] = [gpu["uuid"] for member in reply["members"] for gpu in member["gpus"]]
    if "leases" in reply:
        kept["leases"] = [checked_fields(lease) for lease in reply["leases"]]
    return kept


class Recorder:
    def __init__(self, file):
        self.operations = 0
        self.grants = 0
        self.tagged = Counter()  # definite answers to the calls that have a `tag`
        self._file = file
        self._lock = threading.Lock()

    def record(self, call):
        line = json.dumps(call, separators=(",", ":")) + "\n"
        with self._lock:
            self._file.write(line)
            self.operations += is_operation(call)
            self.grants += call["status"] == 201
            if "tag" in call and is_definite(call):
                self.tagged[call["tag"]] += 1

    def wait_for(self, operations, finished):
        """Waits until the run has made this many operations. Returns False if it finishes first."""
        while self.operations < operations:
            if finished.wait(0.02):
                return False
        return not finished.is_set()
