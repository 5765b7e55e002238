"""Keeps the waiting leases in order: by priority, then by their team's dominant share, then by age."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator, Set
from copy import copy
from heapq import merge
from itertools import accumulate
from math import inf, nextafter
from typing import NamedTuple

from promalloc.cluster.node_table import NodeTable
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES
from promalloc.scheduler.quota import QuotaOwner, QuotaUsage, quota_cost, team_of, user_of

Rank = tuple[int, float]  # lower goes first
EnqueueKey = tuple[float, str]  # when a lease was queued, and its id
SortKey = tuple[Rank, EnqueueKey]
FRONT: SortKey = ((-(2**63), 0), (-inf, ""))
NEW_REQUEST: EnqueueKey = (inf, "")


class _QueueOrder(NamedTuple):
    as_of: tuple[NodeTable, int]  # the table, and the version of the quota usage
    ranks: list[Rank]
    lanes: list[list[list[EnqueueKey]]]  # those of each rank
    ahead: list[int]  # how many leases come before each rank


class PendingQueue:
    """The queue of waiting leases.

    Each lane holds one team's leases of one priority, so when a team's share changes only the lanes are
    sorted again.
    """

    def __init__(self, quota_usage: QuotaUsage) -> None:
        self.leases: dict[str, Lease] = {}
        self.holder: Lease | None = None  # the lease that has the hold, even if its time is up
        self.held_nodes: Set[str] = frozenset()
        self.held_quota = NO_RESOURCES
        self._quota_usage = quota_usage
        self._lanes: dict[tuple[int, QuotaOwner], list[EnqueueKey]] = {}
        self._of_user: Counter[QuotaOwner] = Counter()
        self._last_since = -inf
        self._order: _QueueOrder | None = None
        self._is_shared = False

    def copy(self, quota_usage: QuotaUsage) -> "PendingQueue":
        """Returns an independent queue, ordered by a copy of this queue's quota usage.

        The two share their contents until one of them changes, so most writes copy nothing.
        """
        self._is_shared = True
        other = copy(self)
        other._quota_usage = quota_usage
        return other

    def __len__(self) -> int:
        return len(self.leases)

    def count_of(self, request: Request) -> int:
        """Returns how many leases the request's user has in the queue."""
        return self._of_user[user_of(request)]

    def next_since(self, now: float) -> float:
        """Returns an enqueue time after all others, even if another allocator's clock is ahead."""
        return max(now, nextafter(self._last_since, inf))

    def follow(self, lease: Lease) -> None:
        """Adds, updates or removes a lease, according to its new state."""
        if self._is_shared:
            self.leases, self._of_user = self.leases.copy(), self._of_user.copy()
            self._lanes = {key: lane.copy() for key, lane in self._lanes.items()}
            self._is_shared = False
        if lease.queued:
            if lease.id not in self.leases:
                self._join(lease)
            self.leases[lease.id] = lease
        elif before := self.leases.pop(lease.id, None):
            self._leave(before)
        if lease.queued and lease.hold:
            if self.holder is None or self.holder.hold is not lease.hold:
                self.held_nodes = {member.node for member in lease.hold.members}
                self.held_quota = quota_cost(lease.hold.members)
            self.holder = lease
        elif self.holder and self.holder.id == lease.id:
            self.holder = None

    def rank(self, table: NodeTable, request: Request) -> Rank:
        """Returns the part of a request's sort key that comes before its age."""
        dominant_share = self._quota_usage.dominant_share(
            table.policy.quotas, team_of(request), table.installed
        )
        return -(request.priority or 0), dominant_share

    def position(self, table: NodeTable, lease: Lease) -> int:
        """Returns a waiting lease's position, counted from 1."""
        order = self._ordered(table)
        at = bisect_left(order.ranks, self.rank(table, lease.request))
        return 1 + order.ahead[at] + sum(bisect_left(lane, enqueue_key(lease)) for lane in order.lanes[at])

    def after(self, table: NodeTable, sort_key: SortKey) -> Iterator[tuple[SortKey, Lease]]:
        """Yields the leases after `sort_key`, in order. The queue must not change meanwhile."""
        order = self._ordered(table)
        for at in range(bisect_left(order.ranks, sort_key[0]), len(order.ranks)):
            rank = order.ranks[at]
            passed = sort_key[1] if rank == sort_key[0] else FRONT[1]
            rests = (
                map(lane.__getitem__, range(bisect_right(lane, passed), len(lane)))
                for lane in order.lanes[at]
            )
            for key in merge(*rests):
                yield (rank, key), self.leases[key[1]]

    def _join(self, lease: Lease) -> None:
        insort(self._lanes.setdefault(_lane_of(lease), []), enqueue_key(lease))
        self._of_user[user_of(lease.request)] += 1
        self._last_since = max(self._last_since, lease.granted_at)
        self._order = None

    def _leave(self, lease: Lease) -> None:
        lane, user = self._lanes[_lane_of(lease)], user_of(lease.request)
        del lane[bisect_left(lane, enqueue_key(lease))]
        if not lane:
            del self._lanes[_lane_of(lease)]
        self._of_user[user] -= 1
        if not self._of_user[user]:
            del self._of_user[user]
        self._order = None

    def _ordered(self, table: NodeTable) -> _QueueOrder:
        """Returns the lanes by rank. They are sorted again only if the queue or a share has changed."""
        order, as_of = self._order, (table, self._quota_usage.version)
        if order is None or order.as_of != as_of:
            quotas, installed = table.policy.quotas, table.installed
            teams = {team for _, team in self._lanes}
            dominant_share = {
                team: self._quota_usage.dominant_share(quotas, team, installed) for team in teams
            }
            by_rank: dict[Rank, list[list[EnqueueKey]]] = {}
            for (priority, team), lane in self._lanes.items():
                by_rank.setdefault((-priority, dominant_share[team]), []).append(lane)
            ranks = sorted(by_rank)
            lanes = [by_rank[rank] for rank in ranks]
            ahead = list(accumulate((sum(map(len, tied)) for tied in lanes), initial=0))
            order = self._order = _QueueOrder(as_of, ranks, lanes, ahead)
        return order


def enqueue_key(lease: Lease) -> EnqueueKey:
    return lease.granted_at, lease.id


def _lane_of(lease: Lease) -> tuple[int, QuotaOwner]:
    return lease.request.priority or 0, team_of(lease.request)
