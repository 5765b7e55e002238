"""Checks that every change to a lease has exactly one event, and that no event lacks its change."""

from collections import Counter, defaultdict
from itertools import pairwise

from tests.faults.checker.history import LIVE, Violation


def check_events(events, histories):
    """`events` were listed after the final listing of leases, so a live lease may have changed since that."""
    by_lease, violations = defaultdict(list), []
    for event in events:
        by_lease[event["lease"]].append(event)
    for lease in by_lease.keys() - histories.keys():
        violations.append(Violation("stray_event", f"{lease} has events, and never existed"))
    for lease, history in histories.items():
        if history.listed:
            violations += [
                Violation("events", f"{lease}: {each}") for each in _mismatches(by_lease[lease], history)
            ]
    return violations


def _mismatches(events, history):
    states, actions = [None, *(each["after"] for each in events)], Counter(each["action"] for each in events)
    if [each["before"] for each in events] != states[:-1]:
        steps = [(each["before"], each["after"]) for each in events]
        yield f"its events do not follow from one another: {steps}"
    if any(
        one["reason"] == other["reason"] and one["action"] == other["action"]
        for one, other in pairwise(events)
    ):
        yield "an event is repeated"
    if unrecorded := {seen.state for seen in history.observations} - set(states):
        yield f"it was {unrecorded.pop()}, with no event"
    last = history.observations[-1]
    if last.state in LIVE:
        return
    if states[-1] != last.state:
        yield f"it is {last.state}, and its last event says {states[-1]}"
    for action, changes in (
        ("granted", bool(last.view["granted_at"])),
        ("preempted", bool(last.view["preempt_at"])),
    ):
        if actions[action] != changes:
            yield f"it was {action} {changes:d} times, with {actions[action]} such events"
    given_back = max(len(seen.members) for seen in history.observations) - len(last.members)
    if actions["member_released"] != given_back:
        yield f"{given_back} members were given back, with {actions['member_released']} such events"
