"""Gives blocked jobs their holds during one pass over the queue, and tells the leases that must make way.

These jobs get a hold:
- the first in line that only leases are blocking;
- the first that waits for each quota;
- any that can start by preempting others;
- any that has been promised its start, wherever it now is in the queue.
"""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.lease import Hold, Lease, with_hold
from promalloc.model.resources import Resources
from promalloc.scheduler.closures import closure_key
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.hold_planner import HoldInputs, Reach
from promalloc.scheduler.queue.holds import (
    after_lapse,
    continuing,
    has_progressed,
    is_near,
    is_same_hold,
    lapses_at,
    quota_blockers,
    quota_hold,
)
from promalloc.scheduler.queue.pending import enqueue_key
from promalloc.scheduler.queue.preemption import notices_for_hold, yields_to
from promalloc.scheduler.queue.summary import RequestSummary
from promalloc.scheduler.quota.costs import ByModel, QuotaOwner, cost_by_model
from promalloc.scheduler.quota.limits import QuotaExcess
from promalloc.service.queue.protocols import QueueWrite, Searches
from promalloc.service.searches import PendingSearch
from promalloc.service.state import State

log = logging.getLogger(__name__)
MAX_HOLDS = 32  # on nodes, beside that of the first in line
MAX_FAR_PROMISES = 4  # each may keep GPUs idle for long
_MAX_FAILED_PLANS = 32  # in one pass


class HoldChange(NamedTuple):
    is_unfinished: bool = False  # ask again for the same job
    has_planned: bool = False
    frees_room: bool = False
    due_at: float = inf  # when the hold needs another look


class _Unfinished(Exception):
    """A plan is being made in the background."""


class HoldKeeper:
    def __init__(self, searches: Searches, awaits: Callable[[PendingSearch], bool]) -> None:
        self._searches, self._awaits = searches, awaits
        self._first: str | None = None  # the first in line that could have a hold
        self._first_for_quota: dict[QuotaOwner, str] = {}
        self._unholdable: set[Hashable] = set()
        self._has_planned = False

    def update(
        self, write: QueueWrite, admission: Admission, lease: Lease, summary: RequestSummary | Refusal | None
    ) -> HoldChange:
        """Gives a job that cannot start the hold that is its due, or none. Call it in the queue's order."""
        state, now, self._has_planned = write.state, admission.now, False
        leases, settings = state.allocations.leases, admission.policy.queue
        if (
            lease.hold
            and settings.hold_for
            and not admission.has_hold(lease)
            and not has_progressed(lease.hold, leases)
        ):
            write.change(*after_lapse(lease, leases, admission.cluster, now))
            return HoldChange(frees_room=True, due_at=-inf)
        try:
            is_eligible = isinstance(summary, RequestSummary) and not lease.request.reservation
            hold = (
                self._due(state, admission, lease, summary)
                if isinstance(summary, RequestSummary) and is_eligible
                else None
            )
        except _Unfinished:
            return HoldChange(is_unfinished=True)
        if not (hold or lease.hold):
            return HoldChange(has_planned=self._has_planned)
        frees_room = _store(write, lease, hold, now)
        lease = write.state.queue.leases[lease.id]
        told, due_at = notices_for_hold(lease, leases, admission.cluster, now)
        give_notice(write, told)
        if hold and hold.is_bounded and hold.starts_by:
            due_at = min(due_at, max(now, hold.starts_by + admission.cluster.handover) + 1)
        return HoldChange(
            False, self._has_planned, frees_room, min(due_at, lapses_at(lease, settings) if hold else inf)
        )

    def _due(self, state: State, admission: Admission, lease: Lease, summary: RequestSummary) -> Hold | None:
        request, key, promise = summary.resolved, enqueue_key(lease), _promise(lease)
        wanted = promise.quota if promise else summary.least
        models = cost_by_model(promise.members) if promise else admission.awaited_model(summary, None)
        if excesses := admission.excesses(request, wanted, models, None):
            if any(each.limit.per for each in excesses):
                return None  # no lease's end gives GPU time back
            for_quota = _leaving_for_quota(state, admission, lease, excesses)
            hold = (
                self._on_nodes(state, admission, lease, summary, for_quota, excesses) if for_quota else None
            )
            return hold or self._on_quota(state, admission, lease, wanted, models, excesses)
        if admission.excesses(
            request, wanted, models if promise else admission.awaited_model(summary, key), key
        ):
            return None
        hold = self._on_nodes(state, admission, lease, summary, [], [])
        if hold is None or promise:
            return hold
        # Only now is it known how much the job will take of its quotas, and when.
        if request.max_runtime and hold.is_bounded and hold.starts_by:
            delay = hold.starts_by + admission.cluster.handover - admission.now
            request = replace(request, max_runtime=request.max_runtime + delay)
        if admission.excesses(request, hold.quota, models := cost_by_model(hold.members), key):
            self._first = None if self._first == lease.id else self._first
            excesses = admission.excesses(summary.resolved, hold.quota, models, None)
            return self._on_quota(state, admission, lease, hold.quota, models, excesses) if excesses else None
        return hold

    def _on_quota(
        self,
        state: State,
        admission: Admission,
        lease: Lease,
        wanted: Resources,
        models: ByModel,
        excesses: list[QuotaExcess],
    ) -> Hold | None:
        owner, hold, cluster = excesses[0].owner, lease.hold, admission.cluster
        if not admission.policy.queue.hold_for or self._first_for_quota.get(owner, lease.id) != lease.id:
            return None
        model = next(iter(models), None) if any(each.limit.gpu_model for each in excesses) else None
        is_current = (
            hold
            and (hold.quota_owner, hold.quota_model) == (owner, model)
            and not has_progressed(hold, state.allocations.leases)
        )
        if not (hold and is_current) or (
            hold.is_bounded and admission.now > (hold.starts_by or 0) + cluster.handover
        ):
            if (case := (owner, wanted, model)) in self._unholdable:
                return None
            own = [each for each in excesses if each.owner == owner]
            if (found := quota_blockers(own, None, state.allocations, cluster, admission.now)) is None:
                self._unholdable.add(case)
                return None
            hold, self._has_planned = quota_hold(owner, wanted, model, *found), True
        self._first_for_quota[owner] = lease.id
        return hold

    def _on_nodes(
        self,
        state: State,
        admission: Admission,
        lease: Lease,
        summary: RequestSummary,
        for_quota: list[Lease],
        excesses: list[QuotaExcess],
    ) -> Hold | None:
        old = lease.hold if lease.hold and lease.hold.members else None
        is_first = bool(self._first in (None, lease.id) and admission.policy.queue.hold_for and not for_quota)
        is_promised = bool(old and old.is_promise)
        if (reach := _reach(state, admission, lease, is_first)) is None:
            return None
        request = summary.resolved
        allowances = admission.allowances(request, enqueue_key(lease), for_quota)
        case = (
            summary.shape,
            closure_key(admission.cluster, request),
            request.shared_priority,
            reach,
            bool(for_quota),
            allowances,
        )
        if not is_promised and (case in self._unholdable or len(self._unholdable) >= _MAX_FAILED_PLANS):
            return None
        holds = (each.hold for each in admission.holders if each.id != lease.id)
        others = [each for each in holds if each and (each.is_promise or not is_first)]
        inputs = HoldInputs(lease.request, old, reach, others, for_quota, excesses, allowances)
        hold = self._searches.hold(state, admission.now, lease, inputs, case)
        if isinstance(hold, PendingSearch):
            if self._awaits(hold):
                raise _Unfinished
            hold = old
        self._has_planned = True
        if (
            hold
            and hold.is_promise
            and is_first
            and not is_promised
            and _has_too_many_promises(admission, hold)
        ):
            hold = replace(hold, is_bounded=False)
        if hold and is_first:
            self._first = lease.id
        elif not (hold and hold.is_promise and (is_promised or _preempts(state, lease, hold))):
            self._unholdable.add(case)
            return None
        return hold


def give_notice(write: QueueWrite, told: list[Lease]) -> None:
    if told:
        write.change(*told)
    for lease in told:
        assert lease.notice
        write.after_commit.append(partial(log.info, "Lease %s must leave: %s", lease.id, lease.notice.reason))


def _reach(state: State, admission: Admission, lease: Lease, is_first: bool) -> Reach | None:
    """Says which leases a job may wait for, or returns None if it is to hold nothing."""
    if (hold := lease.hold) and hold.is_promise:
        is_preempting = is_near(hold.starts_by, admission.policy.queue, admission.now) and _preempts(
            state, lease, hold
        )
        return Reach.HELD if is_preempting else Reach.ALL
    if is_first:
        return Reach.ALL
    return (
        Reach.NEAR
        if state.quota_usage.may_preempt(lease.request) and len(admission.holders) < MAX_HOLDS
        else None
    )


def _preempts(state: State, lease: Lease, hold: Hold) -> bool:
    blockers = filter(None, map(state.allocations.leases.get, hold.blockers))
    return any(each.notice or yields_to(each.request, lease.request) for each in blockers)


def _has_too_many_promises(admission: Admission, new: Hold) -> bool:
    def is_far(hold: Hold | None) -> bool:
        return bool(
            hold and hold.is_promise and not is_near(hold.starts_by, admission.policy.queue, admission.now)
        )

    return is_far(new) and sum(is_far(each.hold) for each in admission.holders) >= MAX_FAR_PROMISES


def _promise(lease: Lease) -> Hold | None:
    return lease.hold if lease.hold and lease.hold.is_promise else None


def _leaving_for_quota(
    state: State, admission: Admission, lease: Lease, excesses: list[QuotaExcess]
) -> list[Lease]:
    """Returns the leases whose leaving gives a job its quota, if it can hold room on nodes meanwhile.

    It can if they leave by its promised start, as backfilled jobs do, or if they can be preempted.
    """
    promise, cluster, now = _promise(lease), admission.cluster, admission.now
    if not (promise or state.quota_usage.may_preempt(lease.request)):
        return []
    leaving: dict[str, Lease] = {}
    last = now
    for owner in dict.fromkeys(each.owner for each in excesses):
        own = [each for each in excesses if each.owner == owner]
        if (found := quota_blockers(own, lease.request, state.allocations, cluster, now)) is None:
            return []
        leaving, last = leaving | {each.id: each for each in found[0]}, max(last, found[1])
    is_in_time = promise and last <= (promise.starts_by or 0) + cluster.handover
    preempts = any(yields_to(each.request, lease.request) for each in leaving.values())
    return (
        list(leaving.values())
        if is_in_time or (preempts and is_near(last, admission.policy.queue, now))
        else []
    )


def _store(write: QueueWrite, lease: Lease, hold: Hold | None, now: float) -> bool:
    """Stores a job's hold, and removes any that it replaces. Returns whether something is no longer held."""
    queue, leases = write.state.queue, write.state.allocations.leases
    if hold is None:
        write.change(with_hold(lease, None))
        return True
    if hold.quota_owner:
        rivals = [
            each for each in [queue.quota_holders.get(hold.quota_owner)] if each and each.id != lease.id
        ]
    else:
        unpromised = (each for each in queue.holders.values() if each.hold and not each.hold.is_promise)
        rivals = [each for each in unpromised if each.id != lease.id and not hold.is_promise]
    earlier = lease.hold or next((each.hold for each in rivals), None)
    if not earlier and queue.abandoned_hold:
        abandoned, ended_at = queue.abandoned_hold
        earlier = replace(abandoned, since=abandoned.since + now - ended_at)
    live = tuple(name for name in hold.blockers if (each := leases.get(name)) and each.live)
    hold = continuing(replace(hold, blockers=live), earlier, leases, now, is_own=earlier is lease.hold)
    if is_same_hold(lease.hold, hold) and not rivals:
        return False
    write.change(*(with_hold(each, None) for each in rivals), with_hold(lease, hold))
    return bool(rivals or lease.hold)
