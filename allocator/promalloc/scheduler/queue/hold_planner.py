"""Plans the hold for a blocked job: the placement that the leases in its way will leave soonest."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Sequence
from math import inf

import numpy as np

from promalloc.cluster.free import FreeNode
from promalloc.cluster.memo import lazy
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Hold, Lease, Member
from promalloc.model.request import Request
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.job import jobs_for
from promalloc.scheduler.members import members_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.queue.what_if import free_after
from promalloc.scheduler.search.budget import SEARCH_BUDGET, Budget, effort
from promalloc.scheduler.search.candidates import SchedulingContext
from promalloc.scheduler.search.search import search

_FIRST_LOOK = 64  # nodes; a cluster up to this size is planned exactly
PLAN_BUDGET = 3 * SEARCH_BUDGET  # for bringing a plan's start forward, in the units of the search's budget
_WORK_PER_VACATED_NODE = 150


class HoldPlanner:
    """Plans holds on one state of the cluster. One planner is for one thread."""

    def __init__(self, cluster: ClusterState, now: float, packing: PackingModel | None = None) -> None:
        self._cluster, self._now = cluster, now
        self._packing = packing if packing and packing.table is cluster.table else None
        self._emptied: dict[int, ClusterState] = {}  # by how many of `_busy_rows` are empty
        self._vacated_nodes: dict[tuple[int, frozenset[str]], FreeNode] = {}  # by row and leaving leases
        self._work = 0

    def hold_for(self, request: Request, before: Hold | None) -> Hold | None:
        """Returns the placement that the fewest leases must leave, taken in the order in which they end.

        Returns None if more than leases is in the way: a hand-started job, a fault or a node that is not
        ready. The work is bounded, so a very large job may get a later start than it could have.
        """
        found = self._enough_rows(request)
        if found is None:
            return None
        rows, members = found
        # The old hold's nodes and its start are always tried, so that a new plan never starts later.
        old = (self._cluster.table.row_of.get(member.node) for member in (before.members if before else ()))
        rows = list(dict.fromkeys((*rows, *(row for row in old if row is not None))))
        leases = self._by_end(rows)
        # Fewer than `low` leases are too few to leave, and `high` of them are enough.
        low, high, count, self._work = 0, len(leases), 1, 0
        if before and before.starts_by:
            count = bisect_right(leases, before.starts_by, key=self._end_of)
        while low < high and self._work < PLAN_BUDGET:
            count = min(count, high - 1)
            leaving = {lease.id for lease in leases[:count]}
            if fitting := self._members(self._vacated(rows, leaving), request):
                high, members = count, fitting
            else:
                low = count + 1
            count = min(max(1, 4 * low), (low + high) // 2)  # small steps first, since they cost less
        return Hold(members, before.since if before else self._now, self._starts_by(leases[:high], members))

    def _enough_rows(self, request: Request) -> tuple[list[int], tuple[Member, ...]] | None:
        """Empties more and more of the nodes that empty soonest, and returns them once the job fits."""
        rows, count = self._busy_rows, _FIRST_LOOK
        if (whole := self._emptied.get(len(rows))) and self._members(whole, request) is None:
            return None
        while True:
            some = rows[:count]
            if len(some) not in self._emptied:
                self._emptied[len(some)] = self._vacated(some, {each.id for each in self._leases_on(some)})
            if members := self._members(self._emptied[len(some)], request):
                return some, members
            if len(some) == len(rows):
                return None
            count *= 4

    @lazy
    def _busy_rows(self) -> list[int]:
        """Returns the ready nodes that have leases, in the order in which they are expected to empty."""
        nodes = self._cluster.nodes
        ready = np.flatnonzero(self._cluster.ready(self._now)).tolist()

        def emptiness(row: int) -> tuple[float, tuple[int, int, int]]:
            return max(map(self._end_of, self._leases_on([row])), default=0), self._load(row)

        return sorted((row for row in ready if nodes[row].allocations), key=emptiness)

    def _by_end(self, rows: Sequence[int]) -> list[Lease]:
        """Returns these nodes' leases by when they end. Those with no end come last, emptiest node first."""
        leases = {lease.id: lease for lease in self._leases_on(sorted(rows, key=self._load))}
        return sorted(leases.values(), key=self._end_of)

    def _starts_by(self, leaving: Sequence[Lease], members: Sequence[Member]) -> float | None:
        """Returns the time before which backfilled jobs must end, or None if there is no such time."""
        if leaving and (last := self._end_of(leaving[-1])) < inf:
            return last
        # The start time is unknown, but it cannot be before the leases on the job's own GPUs end.
        uuids = {gpu.uuid for member in members for gpu in member.gpus}
        ends = (
            self._end_of(lease)
            for lease in leaving
            if any(gpu.uuid in uuids for member in lease.members for gpu in member.gpus)
        )
        return max((end for end in ends if end < inf), default=None)

    def _end_of(self, lease: Lease) -> float:
        """Returns when a lease's max_runtime ends, or infinity if it has none or has overrun it."""
        return lease.runs_until if lease.runs_until > self._now else inf

    def _load(self, row: int) -> tuple[int, int, int]:
        checkpoint()
        node = self._cluster.nodes[row]
        shares = sum(
            allocation.grant.share
            for free_gpu in node.gpus
            for allocation in free_gpu.allocations
            if allocation.lease.live
        )
        return shares, node.cpu_account.held, node.memory_account.held

    def _leases_on(self, rows: Iterable[int]) -> Iterable[Lease]:
        return (
            held.lease for row in rows for held in self._cluster.nodes[row].allocations if held.lease.live
        )

    def _vacated(self, rows: Sequence[int], leaving: Container[str]) -> ClusterState:
        """Returns the cluster as it would be if these leases had left these rows."""
        cluster, nodes = self._cluster, {}
        for row in rows:
            gone = frozenset(lease.id for lease in self._leases_on([row]) if lease.id in leaving)
            if (row, gone) not in self._vacated_nodes:
                self._vacated_nodes[row, gone] = free_after(cluster, row, gone)
                self._work += _WORK_PER_VACATED_NODE
            if (node := self._vacated_nodes[row, gone]) is not cluster.nodes[row]:
                nodes[row] = node
        return cluster.with_free(nodes)

    def _members(self, cluster: ClusterState, request: Request) -> tuple[Member, ...] | None:
        """Returns the members that the job would get on this cluster, and counts the search's work."""
        jobs, budget = jobs_for(cluster.table.policy, request, len(cluster.table)), Budget()
        if isinstance(jobs, Refusal) or self._now > cluster.informed_until:
            return None
        result = search(SchedulingContext(cluster, self._now, packing=self._packing), jobs, budget)
        self._work += budget.spent + (effort(result.job) if result else 0)
        return members_for(cluster, result.assignments) if result else None
