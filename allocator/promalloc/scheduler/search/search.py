"""Seats a whole job: its workers and its head, under one of the options."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import numpy as np

from promalloc.model.selectors import Mask, Numbers
from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.job import Job
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.apart import seat_apart
from promalloc.scheduler.search.arena import Arena
from promalloc.scheduler.search.budget import FULL, Budget, OutOfBudget, effort
from promalloc.scheduler.search.candidates import Candidates, ModelCandidates, SchedulingContext
from promalloc.scheduler.search.distance import kilometres, sites
from promalloc.scheduler.search.options import options
from promalloc.scheduler.search.together import seat_together
from promalloc.scheduler.search.totals import seat_total

_MAX_HEAD_SITES = 16
_FIRST_HEAD_ROWS = 3


class Found(NamedTuple):
    job: Job
    seats: list[Assignment]  # in the order of the members: the first one leads
    candidates: int


def search(ground: SchedulingContext, jobs: Sequence[Job], budget: Budget) -> Found | None:
    """The first job that fits. None proves that none does, unless the budget is then exhausted."""
    most_gpus = ground.cluster.table.most_gpus
    for job in jobs:
        if job.workers[0].least_gpus <= most_gpus and (found := _Search(ground, job, budget).run()):
            return found
    return None


class _Search:
    def __init__(self, ground: SchedulingContext, job: Job, budget: Budget) -> None:
        self._job, self._budget, self._table = job, budget, ground.cluster.table
        self._stock = ground.stock(job)
        self._prospects = [Candidates(ground, self._stock, job, part) for part in job.parts]
        self._spread = self._table.label(job.request.spread).classes if job.request.spread else None
        self._dead_end = 200 + (len(self._table) + len(self._table.gpus)) // 100
        self._cut_short = False

    def run(self) -> Found | None:
        near = self._job.request.near
        seats = self._seats(kilometres(sites(self._table), near) if isinstance(near, tuple) else None)
        if seats is None:
            return None
        candidates = reduce(np.logical_or, [each.nodes for each in self._prospects[: len(self._job.workers)]])
        seats = self._near_head(seats) if near == "head" else seats
        return Found(self._job, seats, int(np.count_nonzero(candidates)))

    def _near_head(self, first: list[Assignment]) -> list[Assignment]:
        """Tries the head at each site, and keeps the job whose members are closest to it."""
        places = sites(self._table)

        def badness(seats: list[Assignment]) -> tuple[int, float]:
            at = places[[seat.row for seat in seats]]
            return len(seats), kilometres(at, tuple(at[0])).sum()

        origins = places[self._prospects[-1 if self._job.head else 0].nodes]
        origins = np.unique(origins[~np.isnan(origins[:, 0])], axis=0)
        best = first
        for at in np.argsort(kilometres(origins, tuple(places[first[-1].row])))[
            : min(_MAX_HEAD_SITES, FULL // effort(self._job))
        ]:
            if badness(best)[1]:
                best = min(best, self._seats(kilometres(places, tuple(origins[at]))) or best, key=badness)
        return best

    def _seats(self, distances: Numbers | None) -> list[Assignment] | None:
        job, best, most = self._job, None, self._job.most_workers
        choices = [each.by_model(distances) for each in self._prospects]
        with suppress(OutOfBudget):
            for head_rows, offers, within in self._attempts(choices):
                arena = Arena(self._stock, within, self._spread, self._budget)
                if seats := self._with_head(arena, offers, most, head_rows):
                    # A total goes on to the other options, but only for fewer workers.
                    best, most = seats, len(seats) - bool(job.head) - 1
                    if not job.portions or most < job.workers[0].members:
                        break
                self._budget.spend(self._dead_end)
        return best and self._in_order(best)

    def _attempts(
        self, choices: list[list[ModelCandidates]]
    ) -> Iterator[tuple[int | None, Sequence[ModelCandidates], Mask]]:
        """A short look at every option comes first, so that a hopeless one cannot use up the budget."""
        unfinished = []
        for option in options(self._stock, self._job, choices):
            self._cut_short = False
            yield _FIRST_HEAD_ROWS, *option
            if self._cut_short:
                unfinished.append(option)
        yield from ((None, *option) for option in unfinished)

    def _with_head(
        self, arena: Arena, offers: Sequence[ModelCandidates], most: int, head_rows: int | None
    ) -> list[Assignment] | None:
        """The workers choose first. Only if that leaves no room for the head does it choose before them."""
        if not self._job.request.head:
            return self._workers(arena, offers, most)
        *offers, head = offers
        workers = self._workers(arena, offers, most)
        if workers is None:
            return None
        own_node, left = self._job.request.head.own_node, arena.stock.less(workers)
        unused = np.ones_like(arena.within)
        unused[[seat.row for seat in workers]] = False
        rows = np.flatnonzero(head.room(left) * arena.within * (unused if own_node else 1))
        if len(rows):
            return [
                head.seat(left, int(best_rows([*head.wishes, unused, *head.filling], rows, 1)[0])),
                *workers,
            ]
        best, rows = None, np.flatnonzero(head.first_room * arena.within)
        self._cut_short = len(rows) > _FIRST_HEAD_ROWS
        for row in best_rows(head.wishes + head.filling, rows, head_rows or len(rows)).tolist():
            within = arena.within.copy()
            within[row] = not own_node
            for seat in head.seats(arena.stock, row, offers, self._budget):
                if rest := self._workers(
                    arena._replace(stock=arena.stock.less([seat]), within=within), offers, most
                ):
                    best, most = [seat, *rest], len(rest) - 1
                    if len(rest) == len(workers):
                        return best
                try:
                    self._budget.spend(3 * self._dead_end + effort(self._job))
                except OutOfBudget:
                    return best
        return best

    def _workers(self, arena: Arena, offers: Sequence[ModelCandidates], most: int) -> list[Assignment] | None:
        if self._job.portions:
            return seat_total(arena, self._job, offers[0], most)
        shares_nodes = self._job.request.colocate and self._spread is None
        return seat_together(arena, offers) if shares_nodes else seat_apart(arena, offers)

    def _in_order(self, seats: list[Assignment]) -> list[Assignment]:
        """The head, then each group. A node's workers are neighbours, and a head-eligible node leads."""
        if len(seats) == 1:
            return seats
        group_at = {part.group: at for at, part in enumerate(self._job.workers)}
        first_at: dict[int, int] = {}
        for seat in seats:
            first_at.setdefault(seat.row, len(first_at))
        return sorted(
            seats,
            key=lambda seat: (
                -1 if seat.part.is_head else group_at[seat.part.group],
                not self._table.head_eligible[seat.row],
                first_at[seat.row],
            ),
        )
