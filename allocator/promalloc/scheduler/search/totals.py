"""Places a request for a `total`: picks the fewest nodes, then divides the total among them."""

from itertools import product

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.node_table import Counts, Positions
from promalloc.model.selectors import Numbers
from promalloc.model.units import GIB, MIB, MILLI
from promalloc.scheduler.capacity import Assignment, Capacity
from promalloc.scheduler.job import Portion, ResolvedJob
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.budget import Attempt, Budget, OutOfBudget
from promalloc.scheduler.search.candidates import ModelCandidates

_ROUND_AMOUNTS = {"cpus": (MILLI, 1), "memory": (GIB, MIB, 1), "gpus": (1,)}
_SLACK = 1e-9  # so that a rounding error never prunes a solution
_MAX_SWAPS_TRIED = 200


def assign_total(
    attempt: Attempt, job: ResolvedJob, candidates: ModelCandidates, most_workers: int
) -> list[Assignment] | None:
    """Returns assignments that add up to the job's total, on at most `most_workers` nodes, or None."""
    rows = candidates.rows_with_room(attempt.capacity, attempt.within)
    rows = best_rows(candidates.leading_keys + candidates.packing_keys, rows, len(rows))
    have = np.column_stack([amounts(attempt.capacity, candidates, portion)[rows] for portion in job.portions])
    need = np.array([portion.total for portion in job.portions])
    domains = rows if attempt.spread is None else attempt.spread[rows]
    chosen = fewest_nodes(
        have, need, domains, range(candidates.group.members, most_workers + 1), attempt.budget
    )
    if not chosen:
        return None
    given = {
        portion.resource: [amount * portion.unit for amount in _divided(portion, most)]
        for portion, most in zip(job.portions, have[chosen].T.tolist(), strict=True)
    }
    return [
        candidates.assign(
            attempt.capacity,
            row,
            replace(candidates.group.request, **{name: given[name][at] for name in given}),
        )
        for at, row in enumerate(rows[chosen].tolist())
    ]


def amounts(capacity: Capacity, candidates: ModelCandidates, portion: Portion) -> Counts:
    """Returns how much of one resource each node could contribute."""
    if portion.resource == "gpus":
        return np.minimum(capacity.table.count(capacity.is_free & candidates.gpus), portion.most)
    return np.minimum(capacity.cpus if portion.resource == "cpus" else capacity.memory, portion.most)


def _divided(portion: Portion, most: list[int]) -> list[int]:
    """Divides a portion as evenly as the nodes' limits in `most` allow, in round amounts if possible."""
    for step in _ROUND_AMOUNTS[portion.resource]:
        given, left = [0] * len(most), portion.total // step
        # The smallest first, so that what they cannot take falls to the larger.
        for done, at in enumerate(sorted(range(len(most)), key=lambda at: (most[at], -at))):
            steps = min(most[at] // step, left // (len(most) - done))
            given[at], left = steps * step, left - steps
        if sum(given) == portion.total and min(given) >= portion.least:
            break
    return given


def fewest_nodes(
    have: Counts, need: Counts, domains: Positions, counts: range, budget: Budget
) -> list[int] | None:
    """Returns the fewest rows of `have` that add up to `need`, or None if no number in `counts` does.

    `have` has a row per node, best first, with no amount above `need`. No two chosen nodes may share a
    domain. If the budget runs out, the result is the best found so far.
    """
    cover = _Cover(have, need, domains)
    counts = range(counts.start, min(counts.stop, len(np.unique(domains)) + 1))
    for weightings in (np.eye(len(need)), _weightings(len(need))):
        least = max(counts.start, *map(cover.bound, weightings))
        if least not in counts:
            return None
        if even := cover.even(least):
            return even
    chosen = min(filter(None, map(cover.guess, weightings)), key=len, default=None)
    chosen = chosen if chosen and len(chosen) < counts.stop else None
    try:
        for count in range(least, len(chosen) if chosen else counts.stop):
            if found := cover.search(count, max(weightings, key=cover.bound), budget):
                chosen = found
                break
    except OutOfBudget:
        if chosen is None:
            raise
    return chosen and (cover.even(max(least, len(chosen))) or cover.improved(chosen, least))


def _weightings(resources: int) -> Numbers:
    """Returns the ways to weigh the resources against each other, in quarters."""
    quarters = [steps for steps in product(range(5), repeat=resources) if sum(steps) == 4]
    return np.array(quarters, dtype=np.float64) / 4


class _Cover:
    """Solves the covering problem of `fewest_nodes` by branch and bound."""

    def __init__(self, have: Counts, need: Counts, domains: Positions) -> None:
        self._have, self._need, self._domains = have, need, domains
        self._fractions = have / need
        self._domains_repeat = len(np.unique(domains)) < len(domains)

    def bound(self, weights: Numbers) -> int:
        """Returns a lower bound on the number of nodes, from one weighting of the resources."""
        scores = self._fractions @ weights
        best = scores[self._one_per_domain(np.argsort(-scores))]
        return int(np.searchsorted(np.cumsum(best), 1 - _SLACK)) + 1

    def even(self, count: int) -> list[int] | None:
        """Returns the best `count` nodes that could each take an equal part, or None."""
        rows = self._one_per_domain(np.flatnonzero((self._have >= -(-self._need // count)).all(axis=1)))
        return rows[:count].tolist() if len(rows) >= count else None

    def guess(self, weights: Numbers) -> list[int] | None:
        """Returns a greedy solution, which takes the largest nodes under this weighting."""
        rows = self._one_per_domain(np.argsort(-(self._fractions @ weights), kind="stable"))
        met = np.cumsum(self._have[rows], axis=0) >= self._need
        return rows[: met.argmax(axis=0).max() + 1].tolist() if met.any(axis=0).all() else None

    def search(self, count: int, weights: Numbers, budget: Budget) -> list[int] | None:
        """Returns a solution with at most `count` nodes, or None if there is none."""
        budget.spend(len(self._have))
        scores = self._fractions @ weights
        order = np.lexsort((*self._have.T, -scores))
        have, domains = self._have[order].tolist(), self._domains[order].tolist()
        score_before = [0.0, *np.cumsum(scores[order]).tolist()]
        most_from = np.maximum.accumulate(self._have[order][::-1])[::-1].tolist()
        unit_scores, missing = (weights / self._need).tolist(), self._need.tolist()
        chosen: dict[int, int] = {}  # by domain
        at = 0
        while max(missing) > 0:
            budget.spend(8)
            left = count - len(chosen)
            if (
                at < len(have)
                and all(short <= left * most for short, most in zip(missing, most_from[at], strict=True))
                and sum(max(0, short) * each for short, each in zip(missing, unit_scores, strict=True))
                <= score_before[min(at + left, len(have))] - score_before[at] + _SLACK
            ):
                if chosen.setdefault(domains[at], at) == at:
                    missing = [short - amount for short, amount in zip(missing, have[at], strict=True)]
                at += 1
            elif chosen:
                dropped = chosen.popitem()[1]
                missing = [short + amount for short, amount in zip(missing, have[dropped], strict=True)]
                at = dropped + 1
                while not self._domains_repeat and at < len(have) and have[at] == have[dropped]:
                    at += 1
            else:
                return None
        rows: list[int] = order[list(chosen.values())].tolist()
        return rows

    def improved(self, chosen: list[int], least: int) -> list[int]:
        """Adds nodes until there are `least`, and swaps in better-ranked ones while the total is met."""
        rows = self._one_per_domain(np.concatenate((chosen, np.delete(np.arange(len(self._have)), chosen))))
        kept = sorted(rows[: max(least, len(chosen))].tolist())
        for row in rows[len(kept) :][:_MAX_SWAPS_TRIED].tolist():
            spare = self._have[kept].sum(axis=0, dtype=np.float64) + self._have[row] - self._need
            needless = np.flatnonzero((self._have[kept] <= spare).all(axis=1))
            if len(needless) and kept[needless[-1]] > row and spare.max() < 2**52:
                kept = sorted([*kept[: needless[-1]], *kept[needless[-1] + 1 :], row])
        return kept

    def _one_per_domain(self, rows: Positions) -> Positions:
        if not self._domains_repeat:
            return rows
        return rows[np.sort(np.unique(self._domains[rows], return_index=True)[1])]
