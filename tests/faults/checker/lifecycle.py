"""Checks that a lease is what was asked for, and stays so until it expires or its holder releases it."""

from itertools import product

from tests.faults.checker.history import HOLDING, LIVE, Violation, epoch_seconds, gibibytes, succeeded

_GIB = 1 << 30
_HEAD = {"cpus": 1, "memory": "2GiB"}
_STAGES = {"queued": 0, "active": 1, "orphaned": 1, "released": 2, "expired": 2, "cancelled": 2}


def check_lifecycle(history):
    """Yields at most one violation of each kind."""
    if history.request is None:
        return
    for kind, findings in (
        ("lost", _losses),
        ("not_as_asked", _mismatches),
        ("changed", _changes),
        ("ended_early", _early_ends),
        ("came_back", _returns),
    ):
        if detail := next(findings(history), None):
            yield Violation(kind, f"{history.lease}: {detail}")


def _in_order(history):
    """Returns each pair of observations of which the first ended before the second began."""
    return (
        (first, then) for first, then in product(history.observations, repeat=2) if first.end < then.start
    )


def _losses(history):
    if not history.listed:
        yield "it is not in the last listing"
    for call in history.calls:
        if call["status"] == 404:
            yield f"{call['op']} got 404 at {call['end']:.3f}"
    for first, then in _in_order(history):
        # A grant sets a new deadline, which its max_runtime may bring forward.
        was_granted = not first.members and then.members
        if first.state in LIVE and then.deadline < first.deadline and not was_granted:
            yield f"its deadline went back from {first.view['expires_at']} to {then.view['expires_at']}"
        if first.members and not then.members:
            yield f"its grant was gone at {then.end:.3f}"


def _mismatches(history):
    request = history.request
    granted = next((each for each in history.observations if each.members or each.state in HOLDING), None)
    if granted is None:
        return
    wanted = {f"worker-{rank}": request for rank in range(request.get("workers", 1))}
    wanted |= {"head": _HEAD} if request.get("head") else {}
    if granted.members.keys() != wanted.keys():
        yield f"it has {list(granted.members)[:20]} for {request}"
    elif wrong := [name for name, member in granted.members.items() if not _meets(member, wanted[name])]:
        yield f"it has {granted.members[wrong[0]]} for {request}"
    if (granted.view["user"], granted.view["team"]) != (request["user"], request["team"]):
        yield f"it belongs to {granted.view['user']} of {granted.view['team']}"


def _meets(member, asked):
    def size(field):
        return gibibytes(asked.get(field)) * _GIB

    if "vram" in asked:
        has_gpus = [gpu["vram_bytes"] for gpu in member["gpus"]] == [size("vram")]
    else:
        has_gpus = sum(gpu["share"] for gpu in member["gpus"]) == asked.get("gpus", 0)
    has_host = (member["cpus"], member["memory_bytes"]) == (asked.get("cpus", 0), size("memory"))
    return has_gpus and has_host and len(member["ports"]) >= asked.get("ports", 0)


def _changes(history):
    granted = [each for each in history.observations if each.members]
    for first, then in product(granted, repeat=2):
        if first.view["members"] == then.view["members"]:
            continue
        for name, member in first.members.items():
            later = then.members.get(name)
            if later is None:
                if history.release_requested_at(name) > then.end:
                    yield f"{name} was gone at {then.end:.3f}, unasked"
            elif later != member and not _became_leader(history, member, later, first, then):
                yield f"{member} became {later}"


def _became_leader(history, member, later, first, then):
    """Tells whether the only change is the port that a member gains when the leader is given back."""
    if member["ports"]:
        member, later, first, then = later, member, then, first
    gained = not member["ports"] and len(later["ports"]) == 1 and member == later | {"ports": []}
    asked = any(call["op"] == "give_back" and call["start"] < then.end for call in history.calls)
    return gained and asked and first.start < then.end


def _early_ends(history):
    was_granted = any(each.members for each in history.observations)
    states = HOLDING if was_granted else LIVE
    deadline = max((each.deadline for each in history.observations if each.state in states), default=0)
    members = {name for each in history.observations for name in each.members}
    asked = max(map(history.release_requested_at, members or [None]))
    for each in history.observations:
        if each.state == "expired" and min(each.end, epoch_seconds(each.view["ended_at"])) < deadline:
            yield f"it expired at {each.view['ended_at']}, before its deadline of {deadline:.0f}"
        if each.state in ("released", "cancelled") and each.end < asked:
            yield f"it was {each.state} at {each.end:.3f}, unasked"
    for call in history.calls:
        if call["status"] == 410 and call["end"] < min(deadline, asked):
            yield f"{call['op']} got 410 at {call['end']:.3f}, before its deadline of {deadline:.0f}"


def _returns(history):
    if len(ends := {each.state for each in history.observations if each.state not in LIVE}) > 1:
        yield f"it ended as {sorted(ends)}"
    for first, then in _in_order(history):
        if _STAGES[then.state] < _STAGES[first.state]:
            yield f"it was {first.state} at {first.end:.3f}, and {then.state} after {then.start:.3f}"
        if first.members and (back := then.members.keys() - first.members.keys()):
            yield f"{sorted(back)} came back after {then.start:.3f}"
    for call in history.calls:
        if call["status"] == 410 and any(
            each.state in LIVE and each.start > call["end"] for each in history.observations
        ):
            yield f"it was live after a 410 at {call['end']:.3f}"
        if succeeded(call) and call["reply"]["state"] in LIVE:
            kept = [member["id"] for member in call["reply"]["members"]]
            if call["op"] == "release" or call.get("member") in kept:
                yield f"it outlived its {call['op']} at {call['end']:.3f}"
