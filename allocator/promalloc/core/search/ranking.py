"""Which of the nodes that fit are best: preferences, then what the request wishes, then the strategy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promalloc.core.catalog import Positions
from promalloc.core.fleet import Fleet
from promalloc.core.policy import Preference, Strategy
from promalloc.core.selectors import Mask, Numbers
from promalloc.core.sieve import Sifted
from promalloc.core.terms import Terms
from promalloc.core.units import GIB

Keys = list[NDArray[Any]]  # each has a value per node; lower is better, and an earlier key counts first


class Ranking:
    def __init__(self, fleet: Fleet, terms: Terms, sifted: Sifted) -> None:
        self.packs = terms.strategy is not Strategy.BALANCE
        self.card_liking: Numbers | None = None
        self._fleet = fleet
        self._request = terms.request
        self._largest = terms.strategy is Strategy.LARGEST
        self._sifted = sifted
        self._node_liking: Numbers | None = None
        for preference in terms.preferences:
            self._add(preference)

    def wishes(self, cards: Mask, distances: Numbers | None) -> Keys:
        """What comes before the shape of the job and the filling of nodes."""
        catalog = self._fleet.catalog
        keys: Keys = []
        if (liking := self._liking(cards)) is not None:
            keys.append(-liking.round(9))
        if model := self._request.resident:
            keys.append(np.ones(len(catalog)))
            keys[-1][self._fleet.rows_with_model.get(model.casefold(), [])] = 0
        if self._largest:
            # Equal machines differ by a few MiB, which must not count before distance.
            keys += [-catalog.cpus, -(catalog.memory / GIB).round()]
        return keys if distances is None else [*keys, distances]

    def filling(self, cards: Mask) -> Keys:
        fleet, catalog, request = self._fleet, self._fleet.catalog, self._request
        keys: Keys = []
        if request.cards and not request.whole_cards:
            room = fleet.vram if request.vram else fleet.share
            fitting = np.where(cards, room if self.packs else -room, np.iinfo(np.int64).max)
            keys.append(catalog.per_node(np.minimum, fitting))
        if self.packs:
            # Fewest free cards first: that also keeps jobs with no GPU from stranding any.
            return [*keys, fleet.free_cards, fleet.cpus, fleet.memory]
        if request.cards:
            keys.append(-fleet.free_cards / np.maximum(catalog.card_counts, 1))
        cpus = -fleet.cpus / np.maximum(catalog.cpus, 1)
        memory = -fleet.memory / np.maximum(catalog.memory, 1)
        return [*keys, memory, cpus] if request.memory and not request.cpus else [*keys, cpus, memory]

    def _add(self, preference: Preference) -> None:
        column = self._fleet.column(preference.field)
        if column.per_gpu and not self._request.cards:
            return
        if preference.selector:
            score = column.test(preference.selector).astype(np.float64)
        else:
            among = self._on_candidates(self._sifted.cards) if column.per_gpu else self._sifted.nodes
            score = _scaled(-column.numbers if preference.low else column.numbers, among)
        score *= preference.weight
        if column.per_gpu:
            self.card_liking = score if self.card_liking is None else self.card_liking + score
        else:
            self._node_liking = score if self._node_liking is None else self._node_liking + score

    def _on_candidates(self, cards: Mask) -> Mask:
        return cards & self._sifted.nodes[self._fleet.catalog.row_of_slot]

    def _liking(self, cards: Mask) -> Numbers | None:
        """A node is liked for itself, and for the mean of the best cards that a worker could get there."""
        if self.card_liking is None:
            return self._node_liking
        slots = np.flatnonzero(self._on_candidates(cards))
        rows, scores = self._fleet.catalog.row_of_slot[slots], self.card_liking[slots]
        scores = scores[np.lexsort((-scores, rows))]
        taken = np.arange(len(rows)) - np.searchsorted(rows, rows) < self._request.cards
        sums = np.bincount(rows[taken], scores[taken], len(self._fleet.catalog)).astype(np.float64)
        return sums / self._request.cards + (0 if self._node_liking is None else self._node_liking)


def _scaled(values: Numbers, among: Mask) -> Numbers:
    """From 0 to 1 over the candidates, so that a weight means the same for bytes as for load."""
    known = among & np.isfinite(values)
    scaled = np.zeros(len(values))
    if known.any():
        low, high = values[known].min(), values[known].max()
        scaled[known] = (values[known] / 2 - low / 2) / (high / 2 - low / 2) if high > low else 1
        # An unknown value comes after the worst known one.
        scaled[~known] = -1e-6
    return scaled


def best_rows(keys: Sequence[NDArray[Any]], rows: Positions, count: int) -> Positions:
    """The first `count` of `rows` in the order of `keys`, then of name, without sorting them all."""
    tied, taken = rows, []
    for key in keys:
        if len(tied) <= count:
            break
        values = key[tied]
        cut = values.min() if count == 1 else np.partition(values, count - 1)[count - 1]
        taken.append(tied[values < cut])
        tied, count = tied[values == cut], count - len(taken[-1])
    chosen = np.sort(np.concatenate([*taken, tied[:count]]))
    return chosen[np.lexsort([key[chosen] for key in reversed(keys)])] if len(chosen) > 1 else chosen
