"""The waiting leases in their order: priority, then the team that holds least against its quota, then age."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import accumulate
from math import inf, nextafter
from typing import NamedTuple

from promalloc.cluster.node_table import Catalog
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.model.units import WHOLE
from promalloc.scheduler.quota import Amounts, Owner, Tally, team_of, user_of

Rank = tuple[int, float]  # lower goes first
Ticket = tuple[float, str]  # when a lease was queued, and its id
Place = tuple[Rank, Ticket]
FRONT: Place = ((-(2**63), 0), (-inf, ""))
NEWCOMER: Ticket = (inf, "")


class _Order(NamedTuple):
    ranks: list[Rank]
    lanes: list[list[list[Ticket]]]  # those of each rank
    ahead: list[int]  # how many leases come before each rank


class Line:
    """A lane has one team's leases of one priority, so only lanes move when a team's share changes."""

    def __init__(self, tally: Tally) -> None:
        self.leases: dict[str, Lease] = {}
        self.holder: Lease | None = None  # the one that has a hold, even if its time is up
        self._tally = tally
        self._lanes: dict[tuple[int, Owner], list[Ticket]] = {}
        self._of_user: Counter[Owner] = Counter()
        self._last_since = -inf
        self._order: _Order | None = None
        self._order_as_of: tuple[Catalog, int] | None = None

    def __len__(self) -> int:
        return len(self.leases)

    def count_of(self, request: Request) -> int:
        return self._of_user[user_of(request)]

    def next_since(self, now: float) -> float:
        """After everyone who waits, even if another allocator's clock is ahead of this one."""
        return max(now, nextafter(self._last_since, inf))

    def follow(self, lease: Lease) -> None:
        if lease.queued:
            if lease.id not in self.leases:
                self._join(lease)
            self.leases[lease.id] = lease
        elif before := self.leases.pop(lease.id, None):
            self._leave(before)
        if lease.queued and lease.hold:
            self.holder = lease
        elif self.holder and self.holder.id == lease.id:
            self.holder = None

    def rank(self, catalog: Catalog, request: Request) -> Rank:
        fullness = self._tally.fullness(catalog.policy.quotas, team_of(request), _installed(catalog))
        return -(request.priority or 0), fullness

    def position(self, catalog: Catalog, lease: Lease) -> int:
        order = self._ordered(catalog)
        at = bisect_left(order.ranks, self.rank(catalog, lease.request))
        return 1 + order.ahead[at] + sum(bisect_left(lane, ticket_of(lease)) for lane in order.lanes[at])

    def after(self, catalog: Catalog, place: Place) -> Iterator[tuple[Place, Lease]]:
        """Good until the line or the tally changes."""
        order = self._ordered(catalog)
        for at in range(bisect_left(order.ranks, place[0]), len(order.ranks)):
            rank = order.ranks[at]
            passed = place[1] if rank == place[0] else FRONT[1]
            rests = (
                map(lane.__getitem__, range(bisect_right(lane, passed), len(lane)))
                for lane in order.lanes[at]
            )
            for ticket in merge(*rests):
                yield (rank, ticket), self.leases[ticket[1]]

    def _join(self, lease: Lease) -> None:
        insort(self._lanes.setdefault(_lane_of(lease), []), ticket_of(lease))
        self._of_user[user_of(lease.request)] += 1
        self._last_since = max(self._last_since, lease.granted_at)
        self._order = None

    def _leave(self, lease: Lease) -> None:
        lane, user = self._lanes[_lane_of(lease)], user_of(lease.request)
        del lane[bisect_left(lane, ticket_of(lease))]
        if not lane:
            del self._lanes[_lane_of(lease)]
        self._of_user[user] -= 1
        if not self._of_user[user]:
            del self._of_user[user]
        self._order = None

    def _ordered(self, catalog: Catalog) -> _Order:
        if self._order is None or self._order_as_of != (catalog, self._tally.version):
            quotas, installed = catalog.policy.quotas, _installed(catalog)
            teams = {team for _, team in self._lanes}
            fullness = {team: self._tally.fullness(quotas, team, installed) for team in teams}
            by_rank: dict[Rank, list[list[Ticket]]] = {}
            for (priority, team), lane in self._lanes.items():
                by_rank.setdefault((-priority, fullness[team]), []).append(lane)
            ranks = sorted(by_rank)
            lanes = [by_rank[rank] for rank in ranks]
            ahead = list(accumulate((sum(map(len, tied)) for tied in lanes), initial=0))
            self._order, self._order_as_of = _Order(ranks, lanes, ahead), (catalog, self._tally.version)
        return self._order


def ticket_of(lease: Lease) -> Ticket:
    return lease.granted_at, lease.id


def _lane_of(lease: Lease) -> tuple[int, Owner]:
    return lease.request.priority or 0, team_of(lease.request)


def _installed(catalog: Catalog) -> Amounts:
    columns = (catalog.card_counts, catalog.cpus, catalog.memory)
    cards, cpus, memory = (int(column.sum()) for column in columns)
    return Amounts(cards * WHOLE, cpus, memory)
