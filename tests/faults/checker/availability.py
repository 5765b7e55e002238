"""Checks that the allocators keep answering: while the database is frozen, and beside costly requests."""

from collections import defaultdict

from tests.faults.checker.history import HOLDING, Violation, is_definite

WRITE_DEADLINE = 10  # seconds, as the manual promises
NOT_READY_WITHIN = 8  # seconds from the start of a freeze
# A write that starts this long after the freeze cannot be part of a commit that was sent before it.
COMMITS_SENT_WITHIN = 1
# These two leave room for a busy machine, and still tell a call that waits for the database from one that
# does not.
_MAX_READ_SECONDS = 5
_MAX_WRITE_SECONDS = WRITE_DEADLINE + 5

READS = ("metrics", "nodes", "dry_run", "ready")
_WRITES = ("allocate", "renew", "release", "give_back")
COSTLY_CLIENT = "costly"


def check_freezes(calls, histories, outages):
    freezes = [outage["frozen"] for outage in outages if "frozen" in outage]
    for start, end in freezes:
        during = [call for call in calls if start <= call["start"] < end and call["client"] != COSTLY_CLIENT]
        yield from _unanswered_reads([call for call in during if call["op"] in READS], start, end)
        for call in during:
            if call["op"] in _WRITES and min(call["end"], end) - call["start"] > _MAX_WRITE_SECONDS:
                yield Violation("write_hung", f"{_describe(call)} did not fail by its deadline")
    if freezes:
        yield from _late_writes(calls, histories, freezes)


def check_stalls(calls, outages):
    """Reports renewals and releases that ran into their deadline while no server was away."""
    for call in calls:
        is_urgent = call["op"] in ("renew", "release") and call["client"] != COSTLY_CLIENT
        if (
            is_urgent
            and call["end"] - call["start"] >= WRITE_DEADLINE
            and not any(each["start"] < call["end"] and call["start"] < each["end"] for each in outages)
        ):
            yield Violation("stalled", f"{_describe(call)} took {call['end'] - call['start']:.1f} s")


def _unanswered_reads(reads, start, end):
    # Readings can go stale for a moment on a busy machine, but a freeze must not keep them so.
    last_dry_runs = {call["server"]: call for call in reads if call["op"] == "dry_run"}
    for call in reads:
        code = call["reply"].get("code")
        if call["status"] is None or min(call["end"], end) - call["start"] > _MAX_READ_SECONDS:
            yield Violation("read_failed", f"{_describe(call)} was not answered in time")
        elif call["op"] == "ready":
            if call["start"] > start + NOT_READY_WITHIN and call["end"] < end and code != "store_unavailable":
                yield Violation("still_ready", f"{_describe(call)} got {call['status']}")
        elif not is_definite(call) and (code != "telemetry_stale" or call in last_dry_runs.values()):
            yield Violation("read_failed", f"{_describe(call)} got {call['status']} {code}")


def _late_writes(calls, histories, freezes):
    """Reports each change that only a write which had already failed during a freeze can have made."""

    def was_dropped(call):
        return call["status"] == 503 and any(
            start + COMMITS_SENT_WITHIN <= call["start"] and call["end"] < end for start, end in freezes
        )

    requests = defaultdict(list)
    for call in calls:
        if call["op"] == "allocate" and (call["status"] in (201, 202) or not is_definite(call)):
            requests[call["key"]].append(call)
    for history in histories:
        for causes in _possible_causes(history, requests):
            if causes and all(map(was_dropped, causes)):
                yield Violation(
                    "late_write", f"{history.lease}: {_describe(causes[0])} failed, but took effect"
                )
                break


def _possible_causes(history, requests):
    """Yields, for each change that was seen in the lease, the calls that may have made it."""

    def started_before(observation, *ops):
        return [call for call in history.calls if call["op"] in ops and call["start"] < observation.end]

    if not history.observations:
        return
    first = history.observations[0]
    yield requests[first.view["job"]]
    for each in history.observations:
        if each.state in ("released", "cancelled"):
            yield started_before(each, "release", "give_back")
        if first.state in HOLDING and first.end < each.start and each.deadline > first.deadline:
            yield started_before(each, "renew")


def _describe(call):
    return f"{call['op']} on allocator {call['server']} at {call['start']:.3f}"
