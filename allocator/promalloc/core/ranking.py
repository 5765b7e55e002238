"""Which of the nodes and cards that fit are best: preferences first, then the strategy, then the name."""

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


class Ranking:
    def __init__(self, fleet: Fleet, terms: Terms, sifted: Sifted) -> None:
        self._fleet = fleet
        self._request = terms.request
        self._packs = terms.strategy is Strategy.PACK
        self._sifted = sifted
        self._node_liking: Numbers | None = None
        self._card_liking: Numbers | None = None
        for preference in terms.preferences:
            self._add(preference)

    def best_rows(self, count: int) -> list[int]:
        rows = np.flatnonzero(self._sifted.nodes)
        keys = self._strategy_keys(rows)
        if (liking := self._liking()) is not None:
            keys.insert(0, -liking[rows].round(9))
        best: list[int] = rows[_smallest(keys, count)].tolist()
        return best

    def best_slots(self, row: int) -> list[int]:
        slots = self._fleet.catalog.slots(row)
        fitting = (np.flatnonzero(self._sifted.cards[slots]) + slots.start).tolist()
        liking, room = self._card_liking, self._room()

        def order(slot: int) -> tuple[float, int]:
            spare = 0 if self._request.whole_cards else int(room[slot])
            return 0 if liking is None else -liking[slot], spare if self._packs else -spare

        return sorted(sorted(fitting, key=order)[: self._request.cards])

    def _room(self) -> NDArray[np.int64]:
        return self._fleet.vram if self._request.vram else self._fleet.share

    def _strategy_keys(self, rows: Positions) -> list[NDArray[Any]]:
        fleet, catalog, request = self._fleet, self._fleet.catalog, self._request
        keys: list[NDArray[Any]] = []
        if request.cards and not request.whole_cards:
            room = self._room() if self._packs else -self._room()
            fitting = np.where(self._sifted.cards, room, np.iinfo(np.int64).max)
            keys.append(catalog.per_node(np.minimum, fitting)[rows])
        if self._packs:
            # Fewest free cards first: that also keeps jobs with no GPU from stranding any.
            return [*keys, fleet.free_cards[rows], fleet.cpus[rows], fleet.memory[rows]]
        if request.cards:
            keys.append(-fleet.free_cards[rows] / catalog.card_counts[rows])
        cpus = -fleet.cpus[rows] / np.maximum(catalog.cpus[rows], 1)
        memory = -fleet.memory[rows] / np.maximum(catalog.memory[rows], 1)
        return [*keys, memory, cpus] if request.memory and not request.cpus else [*keys, cpus, memory]

    def _add(self, preference: Preference) -> None:
        column = self._fleet.column(preference.field)
        if column.per_gpu and not self._request.cards:
            return
        if preference.selector:
            score = column.test(preference.selector).astype(np.float64)
        else:
            among = self._candidate_cards() if column.per_gpu else self._sifted.nodes
            score = _scaled(-column.numbers if preference.low else column.numbers, among)
        score *= preference.weight
        if column.per_gpu:
            self._card_liking = score if self._card_liking is None else self._card_liking + score
        else:
            self._node_liking = score if self._node_liking is None else self._node_liking + score

    def _candidate_cards(self) -> Mask:
        return self._sifted.cards & self._sifted.nodes[self._fleet.catalog.row_of_slot]

    def _liking(self) -> Numbers | None:
        """A node is liked for itself, and for the mean of the cards that the worker would get there."""
        if self._card_liking is None:
            return self._node_liking
        slots = np.flatnonzero(self._candidate_cards())
        rows, scores = self._fleet.catalog.row_of_slot[slots], self._card_liking[slots]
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


def _smallest(keys: Sequence[NDArray[Any]], count: int) -> Positions:
    """The first `count` positions in the order of `keys`, then of position, without sorting them all."""
    tied, taken = np.arange(len(keys[0])), []
    for key in keys:
        if len(tied) <= count:
            break
        values = key[tied]
        cut = values.min() if count == 1 else np.partition(values, count - 1)[count - 1]
        taken.append(tied[values < cut])
        tied, count = tied[values == cut], count - len(taken[-1])
    chosen = np.sort(np.concatenate([*taken, tied[:count]]))
    return chosen[np.lexsort([key[chosen] for key in reversed(keys)])] if len(chosen) > 1 else chosen
