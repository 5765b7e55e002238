"""Checks that no new request was granted what a job ahead of it in the queue could have started on.

The checker does no placement of its own. It knows that a waiting job could have started only when the new
request asked for at least as much of everything, and no quota or hold could tell the two apart.
"""

from bisect import bisect_left, bisect_right
from math import inf

from tests.faults.checker.history import Violation, gibibytes, succeeded

_COMPARED_FIELDS = {"gpus", "vram", "cpus", "memory", "ports", "max_runtime", "select"}
_IRRELEVANT_FIELDS = {"job", "user", "team", "priority", "ttl", "wait"}
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def check_order(calls, histories, site):
    grants = [call for call in calls if call["op"] == "allocate" and call["status"] == 201]
    grants.sort(key=lambda call: call["start"])
    starts = [call["start"] for call in grants]
    for history in histories:
        queued = [each for each in history.observations if each.state == "queued"]
        if not (queued and history.request):
            continue
        until = _surely_queued_until(history)
        for grant in grants[bisect_right(starts, queued[0].end) : bisect_left(starts, until)]:
            # A job that is overdue for renewal may be passed.
            deadline = max(each.deadline for each in queued if each.end < grant["start"])
            if grant["end"] < min(until, deadline) and _must_go_first(
                history.request, grant["request"], site
            ):
                detail = f"{grant['reply']['lease']} was granted at {grant['end']:.3f}"
                yield Violation("jumped_queue", f"{detail}, while {history.lease} waited ahead of it")


def _surely_queued_until(history):
    """Returns the last time at which a write showed the lease to be waiting. A read may lag behind."""
    renewals = [call for call in history.calls if call["op"] == "renew" and succeeded(call)]
    times = [call["start"] for call in renewals if call["reply"]["state"] == "queued"]
    if history.observations[-1].state == "cancelled" and history.release_requested_at() < inf:
        times.append(history.release_requested_at())
    return max(times, default=-inf)


def _must_go_first(waiting, new, site):
    return _ranks_ahead(waiting, new) and _needs_no_more(waiting, new) and _has_quota_too(waiting, new, site)


def _ranks_ahead(waiting, new):
    """Tells whether the job comes first whatever anyone has used, which the history does not show."""
    lead = waiting.get("priority", 0) - new.get("priority", 0)
    return lead > 0 or (lead == 0 and (waiting["team"], waiting["user"]) == (new["team"], new["user"]))


def _needs_no_more(waiting, new):
    """Tells whether the waiting job fits wherever the new request does, also on held nodes."""
    if new.get("preemptible") or new.get("reservation"):
        return False  # it may use what others have a claim to
    shapes = [
        {field: value for field, value in each.items() if field not in _COMPARED_FIELDS | _IRRELEVANT_FIELDS}
        for each in (waiting, new)
    ]
    if shapes[0] != shapes[1] or any(
        waiting.get(each) != new.get(each) for each in ("gpus", "vram", "select")
    ):
        return False
    return all(needed <= granted for needed, granted in zip(_amounts(waiting), _amounts(new), strict=True))


def _amounts(request):
    runtime = request.get("max_runtime")
    seconds = int(runtime[:-1]) * _SECONDS[runtime[-1]] if runtime else inf
    return request.get("cpus", 0), gibibytes(request.get("memory")), request.get("ports", 0), seconds


def _has_quota_too(waiting, new, site):
    """Tells whether each quota of the waiting job also applied to the new request."""
    return all(
        quota[owner] == new[owner]
        for quota in site["quotas"]
        for owner in ("team", "user")
        if quota.get(owner) == waiting[owner]
    )
