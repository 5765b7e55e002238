"""Searches for a placement of a whole job, trying each choice of GPU models and domain in turn."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import numpy as np

from promalloc.cluster.node_table import NodeTable
from promalloc.model.request import Coordinates
from promalloc.model.selectors import Mask, Numbers
from promalloc.scheduler.capacity import Assignment
from promalloc.scheduler.job import ResolvedJob
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.budget import SEARCH_BUDGET, Attempt, Budget, OutOfBudget, effort
from promalloc.scheduler.search.candidates import Candidates, ModelCandidates, SchedulingContext
from promalloc.scheduler.search.options import options
from promalloc.scheduler.search.totals import assign_total
from promalloc.scheduler.search.workers import assign_apart, assign_colocated

_MAX_HEAD_SITES = 16
_FIRST_HEAD_ROWS = 3
_EARTH_RADIUS = 6371.0  # km
_UNKNOWN_DISTANCE = 100_000.0  # further than any place on Earth


class SearchResult(NamedTuple):
    job: ResolvedJob
    assignments: list[Assignment]  # in the order of the members: the first is the leader
    candidates: int


def search(context: SchedulingContext, jobs: Sequence[ResolvedJob], budget: Budget) -> SearchResult | None:
    """Places the first of the jobs that fits. None proves that none fits, unless the budget is exhausted."""
    most_gpus = context.cluster.table.most_gpus
    for job in jobs:
        if job.workers[0].least_gpus <= most_gpus and (found := _Search(context, job, budget).run()):
            return found
    return None


class _Search:
    """The search for one job."""

    def __init__(self, context: SchedulingContext, job: ResolvedJob, budget: Budget) -> None:
        self._job, self._budget, self._table = job, budget, context.cluster.table
        self._capacity = context.capacity(job)
        self._candidates = [Candidates(context, self._capacity, job, group) for group in job.groups]
        self._spread = self._table.label(job.request.spread).classes() if job.request.spread else None
        self._dead_end = 200 + (len(self._table) + len(self._table.gpus)) // 100
        self._cut_short = False

    def run(self) -> SearchResult | None:
        near = self._job.request.near
        assignments = self._assign(kilometres(sites(self._table), near) if isinstance(near, tuple) else None)
        if assignments is None:
            return None
        candidates = reduce(
            np.logical_or, [each.nodes for each in self._candidates[: len(self._job.workers)]]
        )
        assignments = self._near_head(assignments) if near == "head" else assignments
        return SearchResult(self._job, assignments, int(np.count_nonzero(candidates)))

    def _near_head(self, first: list[Assignment]) -> list[Assignment]:
        """Tries the head at each site, and keeps the job whose members are closest to it."""
        places = sites(self._table)

        def penalty(assignments: list[Assignment]) -> tuple[int, float]:
            at = places[[assignment.row for assignment in assignments]]
            return len(assignments), kilometres(at, tuple(at[0])).sum()

        origins = places[self._candidates[-1 if self._job.head else 0].nodes]
        origins = np.unique(origins[~np.isnan(origins[:, 0])], axis=0)
        best = first
        for at in np.argsort(kilometres(origins, tuple(places[first[-1].row])))[
            : min(_MAX_HEAD_SITES, SEARCH_BUDGET // effort(self._job))
        ]:
            if penalty(best)[1]:
                best = min(best, self._assign(kilometres(places, tuple(origins[at]))) or best, key=penalty)
        return best

    def _assign(self, distances: Numbers | None) -> list[Assignment] | None:
        """Returns the assignments for the best option that fits, or None."""
        job, best, most = self._job, None, self._job.most_workers
        choices = [each.by_model(distances) for each in self._candidates]
        with suppress(OutOfBudget):
            for head_rows, per_group, within in self._attempts(choices):
                attempt = Attempt(self._capacity, within, self._spread, self._budget)
                if assignments := self._with_head(attempt, per_group, most, head_rows):
                    # A total goes on to the other options, but only for fewer workers.
                    best, most = assignments, len(assignments) - bool(job.head) - 1
                    if not job.portions or most < job.workers[0].members:
                        break
                self._budget.spend(self._dead_end)
        return best and self._in_order(best)

    def _attempts(
        self, choices: list[list[ModelCandidates]]
    ) -> Iterator[tuple[int | None, Sequence[ModelCandidates], Mask]]:
        """Yields each option, with the number of nodes to try for the head, or None for all of them.

        Every option gets a short try first, so that a hopeless one cannot use up the budget.
        """
        unfinished = []
        for option in options(self._capacity, self._job, choices):
            self._cut_short = False
            yield _FIRST_HEAD_ROWS, *option
            if self._cut_short:
                unfinished.append(option)
        yield from ((None, *option) for option in unfinished)

    def _with_head(
        self, attempt: Attempt, per_group: Sequence[ModelCandidates], most: int, head_rows: int | None
    ) -> list[Assignment] | None:
        """Places the workers and then the head or, if that leaves the head no room, the head first."""
        if not self._job.request.head:
            return self._workers(attempt, per_group, most)
        *per_group, head = per_group
        workers = self._workers(attempt, per_group, most)
        if workers is None:
            return None
        own_node, left = self._job.request.head.own_node, attempt.capacity.less(workers)
        unused = np.ones_like(attempt.within)
        unused[[assignment.row for assignment in workers]] = False
        rows = np.flatnonzero(head.room(left) * attempt.within * (unused if own_node else 1))
        if len(rows):
            return [
                head.assign(
                    left, int(best_rows([*head.leading_keys, unused, *head.packing_keys], rows, 1)[0])
                ),
                *workers,
            ]
        best, rows = None, np.flatnonzero(head.initial_room * attempt.within)
        self._cut_short = len(rows) > _FIRST_HEAD_ROWS
        for row in best_rows(head.leading_keys + head.packing_keys, rows, head_rows or len(rows)).tolist():
            within = attempt.within.copy()
            within[row] = not own_node
            for assignment in head.alternatives(attempt.capacity, row, per_group, self._budget):
                if rest := self._workers(
                    attempt._replace(capacity=attempt.capacity.less([assignment]), within=within),
                    per_group,
                    most,
                ):
                    best, most = [assignment, *rest], len(rest) - 1
                    if len(rest) == len(workers):
                        return best
                try:
                    self._budget.spend(3 * self._dead_end + effort(self._job))
                except OutOfBudget:
                    return best
        return best

    def _workers(
        self, attempt: Attempt, per_group: Sequence[ModelCandidates], most: int
    ) -> list[Assignment] | None:
        if self._job.portions:
            return assign_total(attempt, self._job, per_group[0], most)
        shares_nodes = self._job.request.colocate and self._spread is None
        return assign_colocated(attempt, per_group) if shares_nodes else assign_apart(attempt, per_group)

    def _in_order(self, assignments: list[Assignment]) -> list[Assignment]:
        """Sorts the members: the head, then each group, node by node with head-eligible nodes first."""
        if len(assignments) == 1:
            return assignments
        group_at = {group.name: at for at, group in enumerate(self._job.workers)}
        first_at: dict[int, int] = {}
        for assignment in assignments:
            first_at.setdefault(assignment.row, len(first_at))
        return sorted(
            assignments,
            key=lambda assignment: (
                -1 if assignment.group.is_head else group_at[assignment.group.name],
                not self._table.head_eligible[assignment.row],
                first_at[assignment.row],
            ),
        )


def sites(table: NodeTable) -> Numbers:
    """Returns each node's latitude and longitude, or NaN where they are unknown."""
    places = np.column_stack([table.label(key).numbers() for key in ("latitude", "longitude")])
    places[~(np.abs(places) <= (90, 360)).all(axis=1)] = np.nan
    return places


def kilometres(places: Numbers, origin: Coordinates) -> Numbers:
    """Returns the great-circle distance from `origin` to each place."""
    (latitude, longitude), (north, east) = np.radians(places).T, np.radians(origin)
    haversine = np.sin((latitude - north) / 2) ** 2
    haversine += np.cos(latitude) * np.cos(north) * np.sin((longitude - east) / 2) ** 2
    distances: Numbers = 2 * _EARTH_RADIUS * np.arcsin(np.sqrt(haversine.clip(0, 1)))
    return np.nan_to_num(distances, nan=_UNKNOWN_DISTANCE).round(3)
