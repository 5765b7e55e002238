"""Prices each free share of a GPU, given the shares that are asked for.

Packing those shares onto the fewest GPUs is a linear program, and its dual values price each size. For
example, a share of 0.8 costs a whole GPU if nothing is asked for that fills the rest. The value of a gap is
that of the most valuable sizes that fit into it.
"""

from collections.abc import Mapping

import numpy as np

from promalloc.cluster.node_table import Counts
from promalloc.model.selectors import Numbers
from promalloc.model.units import MILLI

GRAIN = 2**20  # values are multiples of 1 / GRAIN, so that their sums are exact
_MAX_SIZES = 24
_MAX_PIVOTS = 150
_PLAIN = 0.1  # how much of a price is the plain size, so that no size is free and no gap is worthless
_UNTOUCHED = 1.04  # a GPU with nothing on it can also be granted whole
_ROUNDING = 1e-9


def share_values(asked: Mapping[int, float]) -> Numbers:
    """Returns the value, in GPUs, of each free share from 0 to MILLI. `asked` counts requests by share."""
    values = np.arange(MILLI + 1) / MILLI
    if asked:
        sizes, counts = _in_classes(asked)
        prices = (1 - _PLAIN) * _prices(sizes, counts) + _PLAIN * sizes / MILLI
        values = _best_values(sizes, prices)
    values[MILLI] = _UNTOUCHED
    return (values * GRAIN).round() / GRAIN


def _in_classes(asked: Mapping[int, float]) -> tuple[Counts, Numbers]:
    """Keeps the commonest sizes and the largest. Any other counts as the next larger one."""
    sizes = np.array(sorted({max(asked), *sorted(asked, key=lambda size: -asked[size])[:_MAX_SIZES]}))
    return sizes, np.bincount(np.searchsorted(sizes, list(asked)), list(asked.values())).astype(np.float64)


def _prices(sizes: Counts, counts: Numbers) -> Numbers:
    """Returns each size's dual value, by the simplex method with column generation.

    A column is one way to fill a GPU.
    """
    inverse = np.diag(1 / (MILLI // sizes))  # to start with, each GPU holds one size
    for _ in range(_MAX_PIVOTS):
        prices = inverse.sum(axis=0)
        best = _best_values(sizes, prices)
        if best[MILLI] <= 1 + _ROUNDING:
            break
        change = inverse @ _best_combination(sizes, prices, best)
        limits = np.where(change > _ROUNDING, inverse @ counts / np.maximum(change, _ROUNDING), np.inf)
        leaving = limits.argmin()
        row = inverse[leaving] / change[leaving]
        inverse -= np.outer(change, row)
        inverse[leaving] = row
    prices = inverse.sum(axis=0).clip(0)
    feasible: Numbers = prices / _best_values(sizes, prices)[MILLI]  # even if the pivots ran out
    return feasible


def _best_values(sizes: Counts, prices: Numbers) -> Numbers:
    """Returns, for each free share, the highest total price of sizes that fit into it together."""
    best = np.zeros(MILLI + 1)
    for size, price in zip(sizes.tolist(), prices.tolist(), strict=True):
        while size <= MILLI:
            np.maximum(best[size:], best[:-size] + price, out=best[size:])
            size, price = 2 * size, 2 * price
    return best


def _best_combination(sizes: Counts, prices: Numbers, best: Numbers) -> Numbers:
    """Returns how many of each size make up the most valuable filling of a whole GPU."""
    taken, left = np.zeros(len(sizes)), MILLI
    while best[left] > _ROUNDING:
        at = np.where(sizes <= left, prices + best[(left - sizes).clip(0)], -np.inf).argmax()
        taken[at] += 1
        left -= sizes[at]
    return taken
