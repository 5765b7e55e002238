"""Finds the placement to hold for a blocked job: the one that the leases in its way leave soonest."""

from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence
from functools import cache, cached_property
from math import inf

import numpy as np

from promalloc.cluster.free import FreeNode
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Hold, Lease, Member
from promalloc.model.request import Request
from promalloc.scheduler.outcome import Placement
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.place import place
from promalloc.scheduler.queue.what_if import free_after

_FIRST_LOOK = 64  # nodes; a fleet up to this size is planned exactly


class HoldPlanner:
    """On a fleet that does not change meanwhile."""

    def __init__(self, cluster: ClusterState, now: float, packing: PackingModel | None = None) -> None:
        self._cluster, self._now, self._packing = cluster, now, packing
        self._emptied: dict[int, ClusterState] = {}  # by how many of `_busy_rows` are empty
        self._vacated_nodes: dict[tuple[int, frozenset[str]], FreeNode] = {}  # by row and leaving leases

    def hold_for(self, request: Request, before: Hold | None) -> Hold | None:
        """None if more than leases is in the way: a hand-started job, a fault, a node that is not ready."""
        rows = self._enough_rows(request)
        if rows is None:
            return None
        # The old hold's nodes are always looked at, so that a new plan never starts later.
        old = (self._cluster.table.row_of.get(member.node) for member in (before.members if before else ()))
        rows = list(dict.fromkeys((*rows, *(row for row in old if row is not None))))
        leases = self._by_end(rows)

        @cache
        def without(count: int) -> tuple[Member, ...] | None:
            return self._members(self._vacated(rows, {lease.id for lease in leases[:count]}), request)

        most = 1  # from below, since a try costs as much as the nodes that it vacates
        while most < len(leases) and without(most) is None:
            most *= 2
        count = bisect_left(
            range(min(most, len(leases))), True, most // 2, key=lambda few: bool(without(few))
        )
        if (members := without(count)) is None:
            return None
        return Hold(members, before.since if before else self._now, self._starts_by(leases[:count], members))

    def _enough_rows(self, request: Request) -> list[int] | None:
        """Looks at the nodes that empty soonest, and at more of them until the job would fit."""
        rows, count = self._busy_rows, _FIRST_LOOK
        if (whole := self._emptied.get(len(rows))) and self._members(whole, request) is None:
            return None
        while True:
            some = rows[:count]
            if len(some) not in self._emptied:
                self._emptied[len(some)] = self._vacated(some, {each.id for each in self._leases_on(some)})
            if self._members(self._emptied[len(some)], request) is not None:
                return some
            if len(some) == len(rows):
                return None
            count *= 4

    @cached_property
    def _busy_rows(self) -> list[int]:
        nodes = self._cluster.nodes
        ready = np.flatnonzero(self._cluster.ready(self._now)).tolist()

        def emptiness(row: int) -> tuple[float, tuple[int, int, int]]:
            return max(map(self._end_of, self._leases_on([row])), default=0), self._load(row)

        return sorted((row for row in ready if nodes[row].allocations), key=emptiness)

    def _by_end(self, rows: Sequence[int]) -> list[Lease]:
        """By max_runtime. Those with none follow, a node at a time from the emptiest."""
        leases = {lease.id: lease for lease in self._leases_on(sorted(rows, key=self._load))}
        return sorted(leases.values(), key=self._end_of)

    def _starts_by(self, leaving: Sequence[Lease], members: Sequence[Member]) -> float | None:
        if leaving and (last := self._end_of(leaving[-1])) < inf:
            return last
        # The start is open, but it is not due before the leases on the job's own GPUs are.
        uuids = {gpu.uuid for member in members for gpu in member.gpus}
        ends = (
            self._end_of(lease)
            for lease in leaving
            if any(gpu.uuid in uuids for member in lease.members for gpu in member.gpus)
        )
        return max((end for end in ends if end < inf), default=None)

    def _end_of(self, lease: Lease) -> float:
        return lease.runs_until if lease.runs_until > self._now else inf

    def _load(self, row: int) -> tuple[int, int, int]:
        node = self._cluster.nodes[row]
        shares = sum(
            allocation.grant.share
            for free_gpu in node.gpus
            for allocation in free_gpu.holds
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
            if (node := self._vacated_nodes[row, gone]) is not cluster.nodes[row]:
                nodes[row] = node
        return cluster.with_free(nodes)

    def _members(self, cluster: ClusterState, request: Request) -> tuple[Member, ...] | None:
        outcome = place(cluster, request, self._now, explained=False, packing=self._packing)
        return outcome.members if isinstance(outcome, Placement) else None
