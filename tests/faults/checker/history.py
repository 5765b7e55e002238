"""The calls of a history, sorted into one story for each lease."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import NamedTuple

HOLDING = ("active", "orphaned")
LIVE = ("queued", *HOLDING)


class Violation(NamedTuple):
    kind: str
    detail: str


class Sighting(NamedTuple):
    """The lease was as `view` shows it at some moment from `start` to `end`."""

    start: float
    end: float
    view: dict

    @property
    def state(self):
        return self.view["state"]

    @property
    def deadline(self):
        return moment(self.view["expires_at"])

    @property
    def members(self):
        return {member["id"]: member for member in self.view["members"]}


@dataclass
class Story:
    lease: str
    request: dict | None = None  # None if no client was told of it
    sightings: list[Sighting] = field(default_factory=list)  # by their ends
    calls: list[dict] = field(default_factory=list)  # those that name it, answered or not
    listed: bool = False

    def asked_to_free(self, member=None):
        """When its holder first asked to release it, or to give this member back."""
        starts = (
            call["start"]
            for call in self.calls
            if call["op"] == "release" or (call["op"] == "give_back" and call["member"] == member)
        )
        return min(starts, default=inf)


def moment(timestamp):
    """Replies cut times down to the second, so the true moment is no earlier."""
    return datetime.fromisoformat(timestamp).timestamp()


def read_calls(path):
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def succeeded(call):
    return call["status"] in (200, 201, 202)


def is_definite(call):
    """After any other call, the client cannot know whether it took effect."""
    return call["status"] is not None and call["status"] < 500 and call["reply"].get("code") != "rate_limited"


def stories_of(calls) -> dict[str, Story]:
    stories = {}

    def story(lease):
        return stories.get(lease) or stories.setdefault(lease, Story(lease))

    for call in sorted(calls, key=lambda call: call["end"]):
        if "lease" in call:
            story(call["lease"]).calls.append(call)
        if not succeeded(call):
            continue
        for view in call["reply"]["leases"] if call["op"] == "list" else [call["reply"]]:
            seen = story(view["lease"])
            seen.sightings.append(Sighting(call["start"], call["end"], view))
            seen.listed |= call["op"] == "list"
            seen.request = seen.request or call.get("request")
    return stories
