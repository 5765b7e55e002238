"""Reads the recorded calls, and groups them by lease."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import NamedTuple

HOLDING = ("active", "orphaned")
LIVE = ("queued", *HOLDING)
# While the database is slow, reads come from memory. They may lag this many seconds behind others' writes.
_MAX_READ_LAG = 5


class Violation(NamedTuple):
    kind: str
    detail: str


class Observation(NamedTuple):
    """A reply about a lease, which was true at some time between `start` and `end`."""

    start: float
    end: float
    view: dict

    @property
    def state(self):
        return self.view["state"]

    @property
    def deadline(self):
        return epoch_seconds(self.view["expires_at"])

    @property
    def members(self):
        return {member["id"]: member for member in self.view["members"]}


@dataclass
class LeaseHistory:
    """All that the clients did with one lease, and were told about it."""

    lease: str
    request: dict | None = None  # None if no client was told of it
    observations: list[Observation] = field(default_factory=list)  # sorted by `end`
    calls: list[dict] = field(default_factory=list)  # those that name the lease, answered or not
    listed: bool = False  # in the listing at the end of the run

    def release_requested_at(self, member=None):
        """Returns when its holder first asked to release the lease, or to give this member back."""
        starts = (
            call["start"]
            for call in self.calls
            if call["op"] == "release" or (call["op"] == "give_back" and call["member"] == member)
        )
        return min(starts, default=inf)


def epoch_seconds(timestamp):
    """Parses a reply's time. Replies round down to the second, so the true time is no earlier."""
    return datetime.fromisoformat(timestamp).timestamp()


def gibibytes(size):
    """Parses a size of a request, which is always in whole GiB or left out."""
    return int(size.removesuffix("GiB")) if size else 0


def read_calls(path):
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def succeeded(call):
    return call["status"] in (200, 201, 202)


def is_definite(call):
    """Tells whether the answer says for certain whether the call took effect."""
    return call["status"] is not None and call["status"] < 500 and call["reply"].get("code") != "rate_limited"


def is_operation(call):
    """Tells whether the call counts towards the run's length: it is about a lease, and was answered."""
    return ("lease" in call or "key" in call) and is_definite(call)


def histories_by_lease(calls, outages=()) -> dict[str, LeaseHistory]:
    histories = {}

    def history(lease):
        return histories.get(lease) or histories.setdefault(lease, LeaseHistory(lease))

    for call in sorted(calls, key=lambda call: call["end"]):
        if "lease" in call:
            history(call["lease"]).calls.append(call)
        if not succeeded(call) or call["op"] == "reserve" or not (call["op"] == "list" or is_operation(call)):
            continue
        for view in call["reply"]["leases"] if call["op"] == "list" else [call["reply"]]:
            seen = history(view["lease"])
            seen.observations.append(Observation(_oldest_state_shown(call, outages), call["end"], view))
            seen.listed |= call["op"] == "list"
            seen.request = seen.request or call.get("request")
    return histories


def _oldest_state_shown(call, outages):
    """Returns the earliest time whose state the reply may show. Only a read can show one from before it."""
    if call["op"] not in ("read", "poll"):
        return call["start"]
    oldest = call["start"] - _MAX_READ_LAG
    for outage in sorted(outages, key=lambda each: -each["start"]):
        # No allocator can catch up while the database is away.
        if (
            outage["server"] in ("postgres", "sqlite")
            and outage["start"] < call["start"]
            and oldest < outage["end"]
        ):
            oldest = min(oldest, outage["start"] - _MAX_READ_LAG)
    return oldest
