"""Plans the hold for a blocked job: the placement that the leases in its way will leave soonest.

A lease that yields to the job can leave soon, so the same plan chooses whom to preempt.
"""

from bisect import bisect_right
from collections.abc import Container, Iterable, Sequence
from enum import Enum, auto
from math import inf
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.free import FreeNode
from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import Allowance, ClusterState
from promalloc.cluster.timeline import members_by_row
from promalloc.model.lease import Hold, Lease, Member
from promalloc.model.request import Request
from promalloc.model.units import MILLI
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.filters import suitable
from promalloc.scheduler.job import jobs_for
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.queue.holds import frees_enough, is_near
from promalloc.scheduler.queue.preemption import is_overdue, leaves_by, notice_due_at, victim_cost, yields_to
from promalloc.scheduler.queue.what_if import beside_holds, free_after, held_rows
from promalloc.scheduler.quota.costs import quota_cost
from promalloc.scheduler.quota.limits import QuotaExcess
from promalloc.scheduler.search.budget import SEARCH_BUDGET, Budget, effort
from promalloc.scheduler.search.candidates import SchedulingContext
from promalloc.scheduler.search.search import search

_FIRST_LOOK = 64  # nodes; a cluster up to this size is planned exactly
PLAN_BUDGET = 3 * SEARCH_BUDGET  # for improving a plan, in the units of the search's budget
_WORK_PER_VACATED_NODE, _WORK_PER_SEARCH = 150, 1000
_MAX_DELAYS = 3
_ENDS_TRIED = (0, 1, 3, 15, 63)  # the reservations after which a plan is tried, in the order of their ends
_DRIFT = 2.0  # seconds by which a notice may be late before the promised start moves


class Reach(Enum):
    """Which leases a plan may wait for."""

    ALL = auto()
    NEAR = auto()  # those that can be preempted, or that end as soon
    HELD = auto()  # the same, but on the nodes of the job's present hold for as long as that can be kept


class HoldInputs(NamedTuple):
    """All that a plan depends on, apart from the cluster."""

    request: Request
    before: Hold | None = None
    reach: Reach = Reach.ALL
    others: Sequence[Hold] = ()  # whose room the job must leave alone
    for_quota: Sequence[Lease] = ()  # these must leave too, wherever they are
    excesses: Sequence[QuotaExcess] = ()  # the quotas for which they must
    allowances: tuple[Allowance, ...] = ()  # of GPU models, once those have left


class _Leaver(NamedTuple):
    """A running lease, and what its leaving means."""

    order: float  # when it can have left; the same for all that can be told to leave at once
    priority: float  # its own, if it has to be preempted
    cost: int  # of preempting it, or of waiting for it for an unknown time
    age: float
    leaves_by: float
    is_victim: bool
    lease: Lease


def plan_hold(
    cluster: ClusterState, inputs: HoldInputs, now: float, packing: PackingModel | None = None
) -> Hold | None:
    """Returns the placement that can be free soonest, with the leases in its way.

    Returns None if more than leases and reservations is in the way: a hand-started job, a fault, maintenance
    or a node that is not ready. The work is bounded, so a very large job may be held for a later start.
    """
    cluster = cluster.with_allowances(inputs.allowances)
    promise = inputs.before if inputs.before and inputs.before.is_promise else None
    stands = promise and _is_undisturbed(promise, inputs, cluster, now)
    if promise and stands and inputs.reach is Reach.HELD:
        # A search costs time, so it is made only before someone is told to leave.
        stands = not _is_notice_due(promise, cluster, now) or _still_fits(promise, inputs, cluster, now)
        if stands:
            return promise
    hold = _soonest(cluster, inputs, now, packing)
    if promise is None or (hold and hold.is_promise and (hold.starts_by or 0) <= (promise.starts_by or 0)):
        return hold
    if stands and _still_fits(promise, inputs, cluster, now):
        return promise
    if inputs.reach is Reach.HELD:
        return _soonest(cluster, inputs._replace(reach=Reach.ALL), now, packing)
    return hold


def _is_notice_due(hold: Hold, cluster: ClusterState, now: float) -> bool:
    rows = held_rows(cluster.table, hold)
    leases = (held.lease for row in rows for held in cluster.nodes[row].allocations)
    blockers = (each for each in leases if each.id in hold.blockers)
    return any(notice_due_at(each, cluster, hold.starts_by or 0) <= now + _DRIFT for each in blockers)


def _still_fits(hold: Hold, inputs: HoldInputs, cluster: ClusterState, now: float) -> bool:
    """Tells by one search whether the job will have room once the leases in the hold's way have left."""
    starts_by, rows = hold.starts_by or 0, held_rows(cluster.table, hold)
    timeline = cluster.timeline.after(starts_by).delayed(max(0, starts_by - now)).promising(hold.members)
    leases = (held.lease for row in rows for held in cluster.nodes[row].allocations)
    leaving = {*hold.blockers, *(each.id for each in leases if each.gone_by <= starts_by + _DRIFT)}
    planner = _Planner(cluster.with_timeline(timeline), inputs._replace(others=()), now, None)
    return planner.fits(rows, leaving)


def _soonest(
    cluster: ClusterState, inputs: HoldInputs, now: float, packing: PackingModel | None
) -> Hold | None:
    """Plans beside the reservations or, if they leave no room, for a time when some of them are over."""

    def after(moment: float) -> Hold | None:
        later = cluster.with_timeline(cluster.timeline.after(moment))
        return _clear_of_bookings(later, inputs, now, packing, moment)

    hold = _clear_of_bookings(cluster, inputs, now, packing)
    if hold or inputs.reach is not Reach.ALL or not (ends := cluster.timeline.reservation_ends()):
        return hold
    if (latest := after(ends[-1])) is None:
        return None
    earlier = (after(ends[at]) for at in _ENDS_TRIED if at < len(ends) - 1)
    return next(filter(None, earlier), latest)


def _is_undisturbed(hold: Hold, inputs: HoldInputs, cluster: ClusterState, now: float) -> bool:
    """Tells without a search that a hold's nodes are as they were when it was planned, or emptier."""
    deadline, ready = (hold.starts_by or 0) + _DRIFT, cluster.ready(now)
    if now > deadline + cluster.handover:
        return False
    for row, members in held_rows(cluster.table, hold).items():
        if not ready[row] or cluster.timeline.maintenance_at[row] < inf:
            return False
        gpus = (cluster.free_gpu(row, uuid) for uuid in _uuids(members))
        if any(each.state > GpuState.SETTLING or each.in_foreign_use for each in gpus):
            return False
        for lease in (held.lease for held in cluster.nodes[row].allocations if held.lease.live):
            yields = yields_to(lease.request, inputs.request)
            if lease.id in hold.blockers:
                if leaves_by(lease, cluster, now, yields) > deadline:
                    return False
            elif yields and lease.granted_at > hold.since:
                return False  # it may have been let in on what is held
    return all(
        each.id in hold.blockers and leaves_by(each, cluster, now, True) <= deadline
        for each in inputs.for_quota
    )


def _clear_of_bookings(
    cluster: ClusterState, inputs: HoldInputs, now: float, packing: PackingModel | None, not_before: float = 0
) -> Hold | None:
    hold, before = None, inputs.before
    delay = max(0, not_before + cluster.handover - now)
    for _ in range(_MAX_DELAYS):
        later = cluster.with_timeline(cluster.timeline.delayed(delay)) if delay else cluster
        if (hold := _Planner(later, inputs, now, packing).plan()) is None:
            return None
        if not_before > (hold.starts_by or 0):
            hold = replace(hold, starts_by=not_before, is_bounded=hold.is_bounded or not hold.blockers)
        if not (hold.is_bounded and hold.starts_by):
            return hold
        if before and before.is_bounded and before.starts_by and hold.starts_by <= before.starts_by + _DRIFT:
            hold = replace(hold, starts_by=min(hold.starts_by, before.starts_by))
        assert hold.starts_by
        # The job must also be clear of the bookings at the time at which it will really run.
        if cluster.timeline.is_empty or hold.starts_by + cluster.handover <= now + delay:
            return hold
        delay = hold.starts_by + cluster.handover - now
    return hold and replace(hold, is_bounded=False)


class _Planner:
    def __init__(
        self, cluster: ClusterState, inputs: HoldInputs, now: float, packing: PackingModel | None
    ) -> None:
        self._cluster, self._inputs, self._now = cluster, inputs, now
        self._packing = packing if packing and packing.table is cluster.table else None
        jobs = jobs_for(cluster.table.policy, inputs.request, len(cluster.table))
        self._jobs = [] if isinstance(jobs, Refusal) else jobs
        self._always_leaving = {each.id for each in inputs.for_quota}
        self._leavers: dict[str, _Leaver | None] = {}
        self._vacated_nodes: dict[tuple[int, frozenset[str]], FreeNode] = {}  # by row and leaving leases
        self._work = 0

    def plan(self) -> Hold | None:
        if not self._jobs or self._now > self._cluster.informed_until or not (found := self._enough_rows()):
            return None
        rows, leavers, members = found
        self._work = 0
        leavers, members = self._fewest_that_leave_first(rows, leavers, members)
        leavers, members = self._only_the_needed(leavers, members)
        leavers += filter(None, map(self._leaver, self._still_needed_for_quota(leavers, members)))
        blockers = tuple(dict.fromkeys(each.lease.id for each in leavers))
        last = max((each.leaves_by for each in leavers), default=self._last_end(members))
        # With no known start, backfilled jobs must still end before those of these leases that have an end.
        known = (
            last
            if last < inf
            else max((each.leaves_by for each in leavers if each.order < inf), default=None)
        )
        is_bounded = self._now <= last + self._cluster.handover < inf
        return Hold(members, self._now, known, is_bounded, blockers, quota_cost(members))

    def fits(self, rows: Iterable[int], leaving: Container[str]) -> bool:
        return bool(self._jobs and self._members(rows, leaving))

    def _enough_rows(self) -> tuple[list[int], list[_Leaver], tuple[Member, ...]] | None:
        """Empties more and more of the nodes that can serve a worker soonest, until the job fits.

        Returns those nodes, their leases in the order in which they should leave, and the job's members.
        """
        cluster, before = self._cluster, self._inputs.before
        held = list(members_by_row(cluster.table, before.members)) if before else []
        usable = np.logical_or.reduce([self._suitable_rows(at) for at in range(len(self._jobs[0].groups))])
        busy = (
            held
            if self._inputs.reach is Reach.HELD
            else np.flatnonzero(usable & cluster.ready(self._now)).tolist()
        )
        on_row = {row: self._in_leaving_order(row) for row in busy if cluster.nodes[row].allocations}
        ranked, count = sorted(on_row, key=lambda row: on_row[row][0]), _FIRST_LOOK
        while True:
            # The old hold's nodes are always tried, so that a new plan never starts later.
            rows = list(dict.fromkeys((*ranked[:count], *filter(on_row.__contains__, held))))
            leavers = {each.lease.id: each for row in rows for each in on_row[row][1]}
            if members := self._members(rows, leavers):
                return rows, sorted(leavers.values(), key=lambda each: each.order), members
            if count >= len(ranked):
                return None
            count *= 4

    def _suitable_rows(self, group: int) -> np.ndarray:
        if len(self._jobs) > 1 or self._jobs[0].portions:
            return self._cluster.table.everywhere
        worker = self._jobs[0].groups[group]
        nodes, gpus = suitable(self._cluster, worker)
        return np.asarray(nodes & (self._cluster.table.count(gpus) >= worker.least_gpus))

    def _in_leaving_order(self, row: int) -> tuple[tuple[float, ...], list[_Leaver]]:
        """Returns how good a node is for the hold, and its leases. Those that free a worker's GPUs lead."""
        checkpoint()
        node = self._cluster.nodes[row]
        gpus: dict[str, int] = {}
        for held in node.allocations:
            gpus[held.lease.id] = gpus.get(held.lease.id, 0) + sum(each.share for each in held.member.gpus)
        leavers = {held.lease.id: each for held in node.allocations if (each := self._leaver(held.lease))}
        ordered = sorted(leavers.values(), key=lambda each: each[:4])
        wanted = max(group.request.gpus or MILLI * group.least_gpus for group in self._jobs[0].workers)
        chosen = _cheapest(ordered, gpus, wanted - MILLI * int(self._cluster.free_gpus[row]))
        load = sum(gpus.values()), node.cpu_account.held, node.memory_account.held
        if chosen is None:
            return (inf, inf, inf, 0, *load), ordered
        first = max((each[:2] for each in chosen), default=(-inf, -inf))
        rank = *first, sum(each.cost for each in chosen), max((each.age for each in chosen), default=0), *load
        return rank, sorted(ordered, key=lambda each: each not in chosen)

    def _leaver(self, lease: Lease) -> _Leaver | None:
        """Returns None for a lease that has ended, or that this plan may not wait for."""
        if lease.id not in self._leavers:
            self._leavers[lease.id] = self._judge(lease) if lease.live else None
        return self._leavers[lease.id]

    def _judge(self, lease: Lease) -> _Leaver | None:
        cluster, now, settings = self._cluster, self._now, self._cluster.table.policy.queue
        end = leaves_by(lease, cluster, now, yields_to(lease.request, self._inputs.request))
        if end == inf and (lease.outlasted_hold or (lease.notice and is_overdue(lease, cluster, now))):
            return None
        if self._inputs.reach is not Reach.ALL and not is_near(end, settings, now):
            return None
        is_victim = end < lease.gone_by
        order = now if end <= now + (lease.request.grace or 0) else end
        priority = lease.request.shared_priority if is_victim else -inf
        cost = victim_cost(lease) if is_victim or end == inf else 0
        return _Leaver(
            order, priority, cost, now - lease.granted_at if is_victim else 0, end, is_victim, lease
        )

    def _fewest_that_leave_first(
        self, rows: list[int], leavers: list[_Leaver], members: tuple[Member, ...]
    ) -> tuple[list[_Leaver], tuple[Member, ...]]:
        """Returns the shortest start of `leavers` that is enough, with the members that then fit."""
        # Fewer than `low` leases are too few to leave, and `high` of them are enough.
        low, high, count, before = 0, len(leavers), 1, self._inputs.before
        if before and before.starts_by:
            count = bisect_right(leavers, before.starts_by, key=lambda each: each.order)
        while low < high and self._work < PLAN_BUDGET:
            count = min(count, high - 1)
            if fitting := self._members(rows, {each.lease.id for each in leavers[:count]}):
                high, members = count, fitting
            else:
                low = count + 1
            count = min(max(1, 4 * low), (low + high) // 2)  # small steps first, since they cost less
        return leavers[:high], members

    def _only_the_needed(
        self, leavers: list[_Leaver], members: tuple[Member, ...]
    ) -> tuple[list[_Leaver], tuple[Member, ...]]:
        """Spares the leases that the job can do without, so that no work is lost for nothing."""
        if len(leavers) <= 1:
            return leavers, members
        rows, uuids = list(members_by_row(self._cluster.table, members)), _uuids(members)
        there = {held.lease.id for row in rows for held in self._cluster.nodes[row].allocations}
        needed = [each for each in leavers if each.lease.id in there]
        on_gpus = [each for each in needed if not uuids.isdisjoint(_uuids(each.lease.members))]
        if len(on_gpus) < len(needed) and (
            fitting := self._members(rows, {each.lease.id for each in on_gpus})
        ):
            needed, members = on_gpus, fitting
        doubtful = needed if len(on_gpus) < len(needed) else [each for each in needed if each.is_victim]
        for spared in sorted(doubtful, key=lambda each: each[:4], reverse=True):
            rest = [each for each in needed if each is not spared]
            if self._work < 2 * PLAN_BUDGET and (
                fitting := self._members(rows, {each.lease.id for each in rest})
            ):
                needed, members = rest, fitting
        return needed, members

    def _still_needed_for_quota(self, leavers: list[_Leaver], members: Sequence[Member]) -> list[Lease]:
        """Spares the leases on other nodes whose quota is freed anyway by those that must make room."""
        needed, rows = list(self._inputs.for_quota), members_by_row(self._cluster.table, members).keys()
        leaving = [each.lease for each in leavers if each.lease.id not in self._always_leaving]
        for spared in needed[::-1] if leaving else ():
            rest = [each for each in needed if each is not spared]
            is_elsewhere = rows.isdisjoint(self._cluster.rows_of(spared))
            if is_elsewhere and frees_enough(self._inputs.excesses, [*leaving, *rest]):
                needed = rest
        return needed

    def _last_end(self, members: Sequence[Member]) -> float:
        """Returns when the last lease on these nodes ended, for a job that waits only for GPUs to settle."""
        rows = members_by_row(self._cluster.table, members)
        ends = (held.lease.ended_at for row in rows for held in self._cluster.nodes[row].allocations)
        return max(filter(None, ends), default=self._now)

    def _members(self, rows: Iterable[int], leaving: Container[str]) -> tuple[Member, ...] | None:
        """Returns the members that the job would get if these leases had left these rows."""
        cluster, nodes, budget = self._cluster, {}, Budget()
        for row in rows:
            ids = (held.lease.id for held in cluster.nodes[row].allocations)
            gone = frozenset(each for each in ids if each in leaving or each in self._always_leaving)
            if (row, gone) not in self._vacated_nodes:
                self._vacated_nodes[row, gone] = free_after(cluster, row, gone)
                self._work += _WORK_PER_VACATED_NODE
            if (node := self._vacated_nodes[row, gone]) is not cluster.nodes[row]:
                nodes[row] = node
        cluster = beside_holds(cluster.with_free(nodes), self._inputs.others, range(len(cluster.table)))
        result = search(SchedulingContext(cluster, self._now, packing=self._packing), self._jobs, budget)
        self._work += _WORK_PER_SEARCH + budget.spent + (effort(result.job) if result else 0)
        return members_for(cluster, result.assignments) if result else None


def _cheapest(ordered: Sequence[_Leaver], gpus: dict[str, int], missing: int) -> list[_Leaver] | None:
    """Returns some of a node's leases that have `missing` GPUs, can leave soonest, and cost little."""
    first: list[_Leaver] = []
    left = missing
    for each in ordered:
        if left > 0 and gpus[each.lease.id]:
            first.append(each)
            left -= gpus[each.lease.id]
    if left > 0 or not first:
        return None if left > 0 else first
    # One larger lease may do the work of several, and so may the largest few.
    as_soon = [each for each in ordered if each[:2] <= first[-1][:2]]
    largest, left = [], missing
    for each in sorted(as_soon, key=lambda each: -gpus[each.lease.id]):
        if left > 0:
            largest.append(each)
            left -= gpus[each.lease.id]
    singles = ([each] for each in as_soon if gpus[each.lease.id] >= missing)
    return min(first, *singles, largest, key=lambda some: sum(each.cost for each in some))


def _uuids(members: Iterable[Member]) -> set[str]:
    return {gpu.uuid for member in members for gpu in member.gpus}
