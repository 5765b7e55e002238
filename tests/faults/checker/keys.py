"""Checks that each lease has a request, and that each Idempotency-Key made one lease at most.

Clients also send the key as the request's `job`, so that a listed lease can be traced to its key.
"""

from collections import defaultdict
from math import inf

from tests.faults.checker.history import Violation, is_definite, succeeded


def check_keys(calls, histories):
    attempts, leases = defaultdict(list), defaultdict(set)
    for call in calls:
        if call["op"] == "allocate":
            attempts[call["key"]].append(call)
            if succeeded(call):
                leases[call["key"]].add(call["reply"]["lease"])
    for history in histories.values():
        if history.request is None and history.observations:
            key = history.observations[0].view["job"]
            if all(map(is_definite, attempts.get(key, ()))):
                yield Violation("unaccounted", f"{history.lease}: no unanswered call can have made it")
            else:
                leases[key].add(history.lease)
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
