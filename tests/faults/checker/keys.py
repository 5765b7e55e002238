"""Idempotency keys, and where each lease came from. A client sends its key as the `job` too."""

from collections import defaultdict
from math import inf

from tests.faults.checker.history import Violation, is_definite, succeeded


def check_keys(calls, stories):
    attempts, leases = defaultdict(list), defaultdict(set)
    for call in calls:
        if call["op"] == "allocate":
            attempts[call["key"]].append(call)
            if succeeded(call):
                leases[call["key"]].add(call["reply"]["lease"])
    for story in stories.values():
        if story.request is None and story.sightings:
            key = story.sightings[0].view["job"]
            if all(map(is_definite, attempts.get(key, ()))):
                yield Violation("unaccounted", f"{story.lease}: no unanswered call can have made it")
            else:
                leases[key].add(story.lease)
    for key, made in leases.items():
        if len(made) > 1:
            yield Violation("key_reused", f"{key} made {sorted(made)}")
        elif sum(call["status"] in (201, 202) for call in attempts[key]) > 1:
            yield Violation("key_reused", f"{key} was twice answered as new")
        answered = min((call["end"] for call in attempts[key] if succeeded(call)), default=inf)
        if any(
            call["start"] > answered and is_definite(call) and not succeeded(call) for call in attempts[key]
        ):
            yield Violation("lost", f"{key} made {sorted(made)}, and a repeat was refused")
