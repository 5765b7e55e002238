"""Counts what a run did, so that a run in which little happened cannot pass."""

from collections import Counter

from tests.faults.checker.availability import COSTLY_CLIENT
from tests.faults.checker.history import histories_by_lease, is_definite, is_operation, succeeded

_MIN_PER_1000_OPERATIONS = {
    "granted at once": 30,
    "started from the queue": 2,
    "refused as busy": 10,
    "refused as over_quota": 10,
    "renewals": 30,
    "releases": 30,
    "told to leave": 0.5,
    "started in a reservation": 0.1,
}
_EXPECTED_CODES = ("busy", "over_quota", "queue_full", "lease_ended", "store_unavailable", "telemetry_stale")
# An outage can outlast the time that the booker asks for.
_EXPECTED_FOR = {COSTLY_CLIENT: ("never_fits", "rate_limited"), "booker": ("denied", "invalid_request")}


def summarize(calls, outages):
    answers, failures = Counter(), Counter()
    for call in calls:
        if is_operation(call):
            answers[f"{call['op']} {call['status']} {call['reply'].get('code', '')}".strip()] += 1
        elif not is_definite(call):
            failures[call["reply"].get("code") or call.get("error", "no answer")] += 1
    return {
        "operations": answers.total(),
        "answers": dict(sorted(answers.items())),
        "no definite answer": dict(sorted(failures.items())),
        "events": _events(calls),
        "outages": dict(Counter(f"{each['server'].partition('-')[0]} {each['how']}" for each in outages)),
    }


def shortfalls(summary, operations, outages, restarts):
    """Returns a message for each thing of which the run did too little."""
    events = summary["events"]
    wanted = [
        (name, events[name], int(rate * operations / 1000)) for name, rate in _MIN_PER_1000_OPERATIONS.items()
    ]
    wanted += [
        ("operations", summary["operations"], operations),
        ("outages", sum(summary["outages"].values()), outages),
        ("calls to a dead server", summary["no definite answer"].get("ConnectionRefusedError", 0), restarts),
    ]
    return [f"Too few {name}: {count} of {minimum}" for name, count, minimum in wanted if count < minimum]


def unexpected(calls):
    """Counts the answers that a correct allocator never gives to these clients, such as 400 and 500."""
    return Counter(
        f"{call['op']} {call['status']} {code}"
        for call in calls
        if (call["status"] or 0) >= 400
        and (code := call["reply"].get("code")) not in _EXPECTED_CODES
        and (call["op"], code) != ("renew", "denied")  # its grace is over
        and code not in _EXPECTED_FOR.get(call["client"], ())
    )


def _events(calls):
    counts = Counter((call["op"], call["status"], call["reply"].get("code")) for call in calls)
    seen = [each.observations for each in histories_by_lease(calls).values() if each.observations]
    last_states = Counter(observations[-1].state for observations in seen)
    announced = {call["key"] for call in calls if call["op"] == "allocate" and call["status"] in (201, 202)}
    return {
        "leases": len(seen),
        "granted at once": counts["allocate", 201, None],
        "queued": counts["allocate", 202, None],
        "started from the queue": sum(each[0].state == "queued" and bool(each[-1].members) for each in seen),
        "made by a call whose answer was lost": sum(each[0].view["job"] not in announced for each in seen),
        "refused as busy": counts["allocate", 409, "busy"],
        "refused as over_quota": counts["allocate", 409, "over_quota"],
        "renewals": counts["renew", 200, None],
        "releases": counts["release", 200, None],
        "members given back": counts["give_back", 200, None],
        "told to leave": sum(bool(each[-1].view.get("preempt_at")) for each in seen),
        "reservations": len({call["key"] for call in calls if call["op"] == "reserve" and succeeded(call)}),
        "started in a reservation": sum(
            any(one.members and one.view.get("reservation") for one in each) for each in seen
        ),
        "expired": last_states["expired"],
        "cancelled": last_states["cancelled"],
        **Counter(call["tag"] for call in calls if "tag" in call and is_definite(call)),
    }
