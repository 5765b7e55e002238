"""Keeps the waiting leases in order: by priority, by their team's use, by their user's use, and by age."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from copy import copy
from functools import cache, partial
from heapq import merge
from itertools import accumulate, islice
from math import inf, nextafter
from typing import NamedTuple

from promalloc.cluster.node_table import NodeTable
from promalloc.model.lease import Hold, Lease
from promalloc.model.request import Request
from promalloc.scheduler.quota.costs import QuotaOwner, team_of, user_of
from promalloc.scheduler.quota.usage import QuotaUsage

# Lower goes first. The last number says how far a job's own priority is below its user's highest.
Rank = tuple[int, float, float, int]
EnqueueKey = tuple[float, str]  # when a lease was queued, and its id
SortKey = tuple[Rank, EnqueueKey]
FRONT: SortKey = ((-(2**63), 0, 0, 0), (-inf, ""))
NEW_REQUEST: EnqueueKey = (inf, "")
_Group = tuple[int, QuotaOwner, QuotaOwner]  # the priority against others, the team and the user


class _QueueOrder(NamedTuple):
    as_of: tuple[NodeTable, int]  # the table, and the version of the quota usage
    ranks: list[Rank]
    lanes: list[list[list[EnqueueKey]]]  # those of each rank
    ahead: list[int]  # how many leases come before each rank
    highest: Mapping[_Group, int]  # each group's highest priority


class PendingQueue:
    """The queue of waiting leases.

    Each lane holds one user's leases of one priority, so when someone's use changes only the lanes are sorted
    again. Leases with equal requests are twins: where one cannot start, no later one can.
    """

    def __init__(self, quota_usage: QuotaUsage) -> None:
        self.leases: dict[str, Lease] = {}
        # These two are replaced and never changed. They include the holds whose time is up.
        self.holders: Mapping[str, Lease] = {}  # by id: the leases that hold room on nodes
        self.quota_holders: Mapping[QuotaOwner, Lease] = {}  # those that hold only a quota
        self.abandoned_hold: tuple[Hold, float] | None = None  # the last whose lease was cancelled, and when
        self._quota_usage = quota_usage
        self._lanes: dict[tuple[_Group, int], list[EnqueueKey]] = {}
        self._twins: dict[str, int] = {}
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

    def twin_key(self, lease: Lease) -> int:
        """Returns a number that a waiting lease shares with its twins."""
        return self._twins[lease.id]

    def next_since(self, now: float) -> float:
        """Returns an enqueue time after all others, even if another allocator's clock is ahead."""
        return max(now, nextafter(self._last_since, inf))

    def follow(self, lease: Lease) -> None:
        """Adds, updates or removes a lease, according to its new state."""
        before = self.leases.get(lease.id)
        if not (before or lease.queued):
            return
        if self._is_shared:
            self.leases, self._twins, self._of_user = (
                self.leases.copy(),
                self._twins.copy(),
                self._of_user.copy(),
            )
            self._lanes = {key: lane.copy() for key, lane in self._lanes.items()}
            self._is_shared = False
        if lease.queued:
            self.leases[lease.id] = lease
            if not before:
                self._join(lease)
        elif before:
            self._leave(before)
        if (before and before.hold) or (lease.queued and lease.hold):
            self._follow_hold(before, lease)

    def rank(self, table: NodeTable, request: Request) -> Rank:
        """Returns the part of a request's sort key that comes before its age."""
        (group, priority), quotas = _lane_of(request), table.policy.quotas
        team, user = (self._quota_usage.share(quotas, owner, table.installed) for owner in group[1:])
        highest = self._ordered(table).highest.get(group, priority) if self.count_of(request) else priority
        return -group[0], team, user, max(0, highest - priority)

    def sort_key(self, table: NodeTable, lease: Lease) -> SortKey:
        return self.rank(table, lease.request), enqueue_key(lease)

    def position(self, table: NodeTable, lease: Lease) -> int:
        """Returns a waiting lease's position, counted from 1."""
        order = self._ordered(table)
        at = bisect_left(order.ranks, self.rank(table, lease.request))
        return 1 + order.ahead[at] + sum(bisect_left(lane, enqueue_key(lease)) for lane in order.lanes[at])

    def after(
        self, table: NodeTable, sort_key: SortKey, skipped: Container[int] = ()
    ) -> Iterator[tuple[SortKey, Lease]]:
        """Yields the leases after `sort_key` in order, but none whose twin key is `skipped` by then.

        The queue must not change meanwhile.
        """
        order, twins = self._ordered(table), self._twins
        for at in range(bisect_left(order.ranks, sort_key[0]), len(order.ranks)):
            rank = order.ranks[at]
            passed = sort_key[1] if rank == sort_key[0] else FRONT[1]
            rests = (islice(lane, bisect_right(lane, passed), None) for lane in order.lanes[at])
            for key in merge(*((key for key in rest if twins[key[1]] not in skipped) for rest in rests)):
                if twins[key[1]] not in skipped:
                    yield (rank, key), self.leases[key[1]]

    def _join(self, lease: Lease) -> None:
        insort(self._lanes.setdefault(_lane_of(lease.request), []), enqueue_key(lease))
        self._twins[lease.id] = hash(lease.request)
        self._of_user[user_of(lease.request)] += 1
        self._last_since = max(self._last_since, lease.granted_at)
        self._order = None

    def _leave(self, lease: Lease) -> None:
        lane, user = self._lanes[_lane_of(lease.request)], user_of(lease.request)
        del lane[bisect_left(lane, enqueue_key(lease))], self.leases[lease.id], self._twins[lease.id]
        if not lane:
            del self._lanes[_lane_of(lease.request)]
        self._of_user[user] -= 1
        if not self._of_user[user]:
            del self._of_user[user]
        self._order = None

    def _follow_hold(self, before: Lease | None, lease: Lease) -> None:
        self.holders = {name: each for name, each in self.holders.items() if name != lease.id}
        self.quota_holders = {
            owner: each for owner, each in self.quota_holders.items() if each.id != lease.id
        }
        if lease.queued and lease.hold and lease.hold.quota_owner:
            self.quota_holders = {**self.quota_holders, lease.hold.quota_owner: lease}
        elif lease.queued and lease.hold:
            self.holders = {**self.holders, lease.id: lease}
        elif before and before.hold and lease.ended_at is not None and not before.hold.is_bounded:
            self.abandoned_hold = before.hold, lease.ended_at

    def _ordered(self, table: NodeTable) -> _QueueOrder:
        """Returns the lanes by rank. They are sorted again only if the queue or someone's use has changed."""
        order, as_of = self._order, (table, self._quota_usage.version)
        if order is None or order.as_of != as_of:
            share = cache(partial(self._quota_usage.share, table.policy.quotas, cluster=table.installed))
            highest: dict[_Group, int] = {}
            for group, priority in self._lanes:
                highest[group] = max(priority, highest.get(group, priority))
            by_rank: dict[Rank, list[list[EnqueueKey]]] = {}
            for (group, priority), lane in self._lanes.items():
                rank = -group[0], share(group[1]), share(group[2]), highest[group] - priority
                by_rank.setdefault(rank, []).append(lane)
            ranks = sorted(by_rank)
            lanes = [by_rank[rank] for rank in ranks]
            ahead = list(accumulate((sum(map(len, tied)) for tied in lanes), initial=0))
            order = self._order = _QueueOrder(as_of, ranks, lanes, ahead, highest)
        return order


def enqueue_key(lease: Lease) -> EnqueueKey:
    return lease.granted_at, lease.id


def _lane_of(request: Request) -> tuple[_Group, int]:
    return (request.shared_priority, team_of(request), user_of(request)), request.priority or 0
