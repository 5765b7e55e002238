"""What a run did, so that one in which little happened cannot pass."""

from collections import Counter

from tests.faults.checker.history import is_definite, stories_of

# The least of each, for every 1,000 operations.
_FLOORS = {
    "granted at once": 30,
    "started from the queue": 2,
    "refused as busy": 10,
    "refused as over_quota": 10,
    "renewals": 30,
    "releases": 30,
}
_EXPECTED_CODES = ("busy", "over_quota", "queue_full", "lease_ended", "store_unavailable", "telemetry_stale")


def mix_of(calls):
    calls = [call for call in calls if call["op"] != "list"]
    answers, failures = Counter(), Counter()
    for call in calls:
        if is_definite(call):
            answers[f"{call['op']} {call['status']} {call['reply'].get('code', '')}".strip()] += 1
        else:
            failures[call["reply"].get("code") or call.get("error", "no answer")] += 1
    return {
        "operations": answers.total(),
        "answers": dict(sorted(answers.items())),
        "no definite answer": dict(sorted(failures.items())),
    }


def events_of(calls):
    counts = Counter((call["op"], call["status"], call["reply"].get("code")) for call in calls)
    stories = stories_of(calls).values()
    last_states = Counter(story.sightings[-1].state for story in stories if story.sightings)
    announced = {call["key"] for call in calls if call["op"] == "allocate" and call["status"] in (201, 202)}
    return {
        "leases": len(stories),
        "granted at once": counts["allocate", 201, None],
        "queued": counts["allocate", 202, None],
        "started from the queue": sum(
            story.sightings[0].state == "queued" and bool(story.sightings[-1].members)
            for story in stories
            if story.sightings
        ),
        "made by a call whose answer was lost": sum(
            story.sightings[0].view["job"] not in announced for story in stories if story.sightings
        ),
        "refused as busy": counts["allocate", 409, "busy"],
        "refused as over_quota": counts["allocate", 409, "over_quota"],
        "renewals": counts["renew", 200, None],
        "releases": counts["release", 200, None],
        "members given back": counts["give_back", 200, None],
        "expired": last_states["expired"],
        "cancelled": last_states["cancelled"],
    }


def shortfalls(figures, operations, outages):
    wanted = [(name, figures["events"][name], floor * operations // 1000) for name, floor in _FLOORS.items()]
    wanted += [
        ("operations", figures["operations"], operations),
        ("outages", sum(figures["outages"].values()), outages),
        ("calls to a dead server", figures["no definite answer"].get("ConnectionRefusedError", 0), outages),
    ]
    return [f"Too few {name}: {count} of {least}" for name, count, least in wanted if count < least]


def surprises(calls):
    """Answers that no right request gets from a right allocator, such as 400 and 500."""
    return Counter(
        f"{call['op']} {call['status']} {code}"
        for call in calls
        if (call["status"] or 0) >= 400 and (code := call["reply"].get("code")) not in _EXPECTED_CODES
    )


def outage_counts(outages):
    return dict(Counter(f"{each['server'].partition('-')[0]} {each['how']}" for each in outages))
