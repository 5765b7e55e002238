"""The fewest nodes that have enough of up to three resources between them.

Any weighting of the resources gives a bound (the best nodes by that weight must add up to the need) and a
guess (take them until all is met). Only the counts between the two are searched.
"""

from itertools import product

import numpy as np

from promalloc.cluster.node_table import Counts, Positions
from promalloc.model.selectors import Numbers
from promalloc.scheduler.search.budget import Budget, OutOfBudget

_SLACK = 1e-9  # for rounding, always on the side of searching on
_MAX_SWAPS_TRIED = 200


def fewest_nodes(
    have: Counts, need: Counts, places: Positions, counts: range, budget: Budget
) -> list[int] | None:
    """`have` has a row per node, best first, and no more than `need`. No two nodes may share a place.

    Returns rows. If the budget runs out, they are the best guess.
    """
    cover = _Cover(have, need, places)
    counts = range(counts.start, min(counts.stop, len(np.unique(places)) + 1))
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
    return chosen and (cover.even(max(least, len(chosen))) or cover.bettered(chosen, least))


def _weightings(resources: int) -> Numbers:
    quarters = [steps for steps in product(range(5), repeat=resources) if sum(steps) == 4]
    return np.array(quarters, dtype=np.float64) / 4


class _Cover:
    def __init__(self, have: Counts, need: Counts, places: Positions) -> None:
        self._have, self._need, self._places = have, need, places
        self._fractions = have / need
        self._places_repeat = len(np.unique(places)) < len(places)

    def bound(self, weights: Numbers) -> int:
        scores = self._fractions @ weights
        best = scores[self._one_per_place(np.argsort(-scores))]
        return int(np.searchsorted(np.cumsum(best), 1 - _SLACK)) + 1

    def even(self, count: int) -> list[int] | None:
        """The best nodes that could each take an equal part."""
        rows = self._one_per_place(np.flatnonzero((self._have >= -(-self._need // count)).all(axis=1)))
        return rows[:count].tolist() if len(rows) >= count else None

    def guess(self, weights: Numbers) -> list[int] | None:
        rows = self._one_per_place(np.argsort(-(self._fractions @ weights), kind="stable"))
        met = np.cumsum(self._have[rows], axis=0) >= self._need
        return rows[: met.argmax(axis=0).max() + 1].tolist() if met.any(axis=0).all() else None

    def search(self, count: int, weights: Numbers, budget: Budget) -> list[int] | None:
        budget.spend(len(self._have))
        scores = self._fractions @ weights
        order = np.lexsort((*self._have.T, -scores))
        have, places = self._have[order].tolist(), self._places[order].tolist()
        score_before = [0.0, *np.cumsum(scores[order]).tolist()]
        most_from = np.maximum.accumulate(self._have[order][::-1])[::-1].tolist()
        worth, lack = (weights / self._need).tolist(), self._need.tolist()
        chosen: dict[int, int] = {}  # by place
        at = 0
        while max(lack) > 0:
            budget.spend(8)
            left = count - len(chosen)
            if (
                at < len(have)
                and all(short <= left * most for short, most in zip(lack, most_from[at], strict=True))
                and sum(max(0, short) * each for short, each in zip(lack, worth, strict=True))
                <= score_before[min(at + left, len(have))] - score_before[at] + _SLACK
            ):
                if chosen.setdefault(places[at], at) == at:
                    lack = [short - amount for short, amount in zip(lack, have[at], strict=True)]
                at += 1
            elif chosen:
                dropped = chosen.popitem()[1]
                lack = [short + amount for short, amount in zip(lack, have[dropped], strict=True)]
                at = dropped + 1
                while not self._places_repeat and at < len(have) and have[at] == have[dropped]:
                    at += 1
            else:
                return None
        rows: list[int] = order[list(chosen.values())].tolist()
        return rows

    def bettered(self, chosen: list[int], least: int) -> list[int]:
        """Brings in better-ranked nodes: to make up `least`, and for any that the total can do without."""
        rows = self._one_per_place(np.concatenate((chosen, np.delete(np.arange(len(self._have)), chosen))))
        kept = sorted(rows[: max(least, len(chosen))].tolist())
        for row in rows[len(kept) :][:_MAX_SWAPS_TRIED].tolist():
            spare = self._have[kept].sum(axis=0, dtype=np.float64) + self._have[row] - self._need
            needless = np.flatnonzero((self._have[kept] <= spare).all(axis=1))
            if len(needless) and kept[needless[-1]] > row and spare.max() < 2**52:
                kept = sorted([*kept[: needless[-1]], *kept[needless[-1] + 1 :], row])
        return kept

    def _one_per_place(self, rows: Positions) -> Positions:
        if not self._places_repeat:
            return rows
        return rows[np.sort(np.unique(self._places[rows], return_index=True)[1])]
