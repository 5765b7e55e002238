"""Checks that leases are preempted only as agreed, and that a reserved GPU is promised to nobody else.

Reservations are made only on a node with one GPU, so they never move. No other lease there has a max_runtime.
"""

from collections import defaultdict
from itertools import combinations
from math import inf
from typing import NamedTuple

from tests.faults.checker.history import Violation, epoch_seconds, succeeded
from tests.faults.checker.limits import claims


class _Reservation(NamedTuple):
    name: str
    gpus: set
    time: tuple  # its start and end
    in_force: tuple  # from when and until when it was certainly confirmed


def check_notices(history, site):
    told = [each for each in history.observations if each.view.get("preempt_at")]
    if not (told and history.request):
        return
    first = told[0]
    earliest = epoch_seconds(first.view["granted_at"]) + site["min_runtime"]
    if not history.request.get("preemptible") or epoch_seconds(first.view["preempt_at"]) < earliest:
        yield Violation("preempted_unfairly", f"{history.lease} must leave at {first.view['preempt_at']}")
    later = (each for each in history.observations if each.start > first.end)
    if any(each.view.get("preempt_at") != first.view["preempt_at"] for each in later):
        yield Violation("notice_changed", f"{history.lease} was told to leave at {first.view['preempt_at']}")


def check_reservations(calls, histories):
    by_key = defaultdict(set)
    for call in calls:
        if call["op"] == "reserve" and succeeded(call):
            by_key[call["key"]].add(call["reply"]["reservation"])
        elif call["op"] == "unreserve" and call["status"] == 404:
            yield Violation("lost", f"reservation {call['reservation']} got 404 at {call['end']:.3f}")
    yield from (
        Violation("key_reused", f"{key} made {sorted(made)}") for key, made in by_key.items() if len(made) > 1
    )
    reservations = _reservations(calls)
    for one, other in combinations(reservations, 2):
        if (
            one.gpus & other.gpus
            and _overlap(one.time, other.time)
            and _overlap(one.in_force, other.in_force)
        ):
            yield Violation("double_booked", f"{one.name} and {other.name} both have {sorted(one.gpus)}")
    reserved = {gpu for each in reservations for gpu in each.gpus}
    for lease, gpu, held in _lasting_claims(histories):
        for each in reservations if gpu in reserved else ():
            if gpu in each.gpus and _overlap(held, each.in_force):
                yield Violation("reservation_broken", f"{lease} has {gpu}, which {each.name} has reserved")


def _reservations(calls):
    cancelled_at, found = defaultdict(lambda: inf), {}
    for call in (each for each in calls if each["op"] == "unreserve"):
        cancelled_at[call["reservation"]] = min(cancelled_at[call["reservation"]], call["start"])
    for call in sorted((each for each in calls if each["op"] == "reserve"), key=lambda each: each["end"]):
        if succeeded(call):
            reply, name = call["reply"], call["reply"]["reservation"]
            start, end = epoch_seconds(reply["start"]), epoch_seconds(reply["end"])
            in_force = call["end"], min(end, cancelled_at[name])
            found.setdefault(name, _Reservation(name, set(reply["gpus"]), (start, end), in_force))
    return list(found.values())


def _lasting_claims(histories):
    """Yields the GPUs of the leases that nothing would make leave, with the time in which each was held."""
    for history in histories:
        request = history.request
        if request and not any(map(request.get, ("preemptible", "reservation", "max_runtime"))):
            for (kind, name), _, start, end in claims(history):
                if kind == "GPU share":
                    yield history.lease, name.partition(" ")[2], (start, end)


def _overlap(one, other):
    return max(one[0], other[0]) < min(one[1], other[1])
