"""Which of the nodes that fit are best: preferences, then what the request wishes, then the strategy."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.node_table import Counts, Positions
from promalloc.cluster.state import Fleet
from promalloc.model.policy import Strategy
from promalloc.model.selectors import Mask, Numbers
from promalloc.model.units import GIB, WHOLE
from promalloc.scheduler.capacity import Stock
from promalloc.scheduler.filters import Sifted
from promalloc.scheduler.packing.costs import Taking, costs
from promalloc.scheduler.resolve import Terms

Keys = list[NDArray[Any]]  # each has a value per node; lower is better, and an earlier key counts first


class Ranking:
    def __init__(self, fleet: Fleet, terms: Terms, sifted: Sifted, indifferent: bool) -> None:
        """`indifferent` is for a search that only asks whether there is a placement."""
        self.packs = terms.strategy is not Strategy.BALANCE
        self._fleet = fleet
        self._request = terms.request
        self._largest = terms.strategy is Strategy.LARGEST
        self._sifted = sifted
        self.indifferent = indifferent
        self.in_foreign_use = fleet.in_foreign_use
        self._taking = Taking.of(terms.request, self.packs, fleet.worth)
        self._preferences = [] if indifferent else terms.preferences

    @property
    def card_liking(self) -> Numbers | None:
        return self._likings[1] if self._preferences else None

    def last_resorts(self, stock: Stock, cards: Mask) -> Keys:
        """Marks the nodes on which a worker would share a GPU with a hand-started job, or have no core."""
        keys: Keys = []
        if self.indifferent:
            return keys
        if (gpus := self.undisturbed_gpus(stock, cards)) is not None:
            keys.append(gpus == 0)
        return keys if self._request.cpus else [*keys, self._fleet.cpus < WHOLE]

    def undisturbed_gpus(self, stock: Stock, cards: Mask) -> Counts | None:
        """Counts each node's GPUs that fit a share and are not in foreign use. None means that none is."""
        if not self._shares_are_disturbed:
            return None
        return self._fleet.catalog.count(stock.can_serve(self._request) & cards & ~self.in_foreign_use)

    def wishes(self, cards: Mask, distances: Numbers | None) -> Keys:
        """What comes before the shape of the job and the filling of nodes."""
        catalog = self._fleet.catalog
        keys: Keys = []
        if self.indifferent:
            return keys
        if self._preferences and (liking := self._liking(cards)) is not None:
            keys.append(-liking.round(9))
        if model := self._request.resident:
            keys.append(np.ones(len(catalog)))
            keys[-1][self._fleet.rows_with_model.get(model.casefold(), [])] = 0
        if self._largest:
            # Equal machines differ by a few MiB, which must not count before distance.
            keys += [-catalog.cpus, -(catalog.memory / GIB).round()]
        return keys if distances is None else [*keys, distances]

    def filling(self, nodes: Mask, cards: Mask) -> Keys:
        fleet, catalog, request = self._fleet, self._fleet.catalog, self._request
        keys: Keys = []
        if self.indifferent:
            return keys
        if self._taking.worth or self._taking.is_share:
            known = costs(fleet, self._taking, nodes, self._first_choice(cards))
            keys += [known.loss] * bool(self._taking.worth) + [known.card] * self._taking.is_share
        if self.packs:
            # Fewest free cards first: that also keeps jobs with no GPU from stranding any.
            return [*keys, fleet.free_cards, fleet.cpus, fleet.memory]
        if request.cards:
            keys.append(-fleet.free_cards / np.maximum(catalog.card_counts, 1))
        cpus = -fleet.cpus / np.maximum(catalog.cpus, 1)
        memory = -fleet.memory / np.maximum(catalog.memory, 1)
        return [*keys, memory, cpus] if request.memory and not request.cpus else [*keys, cpus, memory]

    def card_ranks(self, stock: Stock, slots: list[int]) -> list[int]:
        """Of the cards that can take a share, the lowest is best."""
        ranks: list[int] = self._taking.card_ranks(
            (stock.vram if self._request.vram else stock.share)[slots]
        ).tolist()
        return ranks

    @cached_property
    def _shares_are_disturbed(self) -> bool:
        return self._taking.is_share and bool((self._sifted.cards & self.in_foreign_use).any())

    def _first_choice(self, cards: Mask) -> Mask:
        """Leaves out the GPUs in foreign use on each node that has another."""
        if not self._shares_are_disturbed:
            return cards
        catalog, undisturbed = self._fleet.catalog, cards & ~self.in_foreign_use
        has_no_other: Mask = (catalog.count(undisturbed) == 0)[catalog.row_of_slot]
        return undisturbed | (cards & has_no_other)

    @cached_property
    def _likings(self) -> tuple[Numbers | None, Numbers | None]:
        """The sums of the preferences for nodes, and of those for cards."""
        sums: list[Numbers | None] = [None, None]
        for preference in self._preferences:
            column = self._fleet.column(preference.field)
            if column.per_gpu and not self._request.cards:
                continue
            among = self._candidate_slots if column.per_gpu else self._candidate_rows
            if preference.selector:
                score = column.test(preference.selector)[among].astype(np.float64)
            else:
                score = _scaled(-column.numbers[among] if preference.low else column.numbers[among])
            if (liking := sums[column.per_gpu]) is None:
                size = len(self._sifted.cards if column.per_gpu else self._sifted.nodes)
                liking = sums[column.per_gpu] = np.zeros(size)
            liking[among] += score * preference.weight
        return sums[0], sums[1]

    @cached_property
    def _candidate_rows(self) -> Positions:
        return self._sifted.nodes.nonzero()[0]

    @cached_property
    def _candidate_slots(self) -> Positions:
        slots = self._sifted.cards.nonzero()[0]
        return slots[self._sifted.nodes[self._fleet.catalog.row_of_slot[slots]]]

    def _liking(self, cards: Mask) -> Numbers | None:
        """A node is liked for itself, and for the mean of the best cards that a worker could get there."""
        of_nodes, of_cards = self._likings
        if of_cards is None:
            return of_nodes
        slots = self._candidate_slots[cards[self._candidate_slots]]
        rows, scores = self._fleet.catalog.row_of_slot[slots], of_cards[slots]
        if self._request.cards == 1:
            means = np.zeros(len(self._fleet.catalog))
            means[rows] = scores
            np.maximum.at(means, rows, scores)
        else:
            scores = scores[np.lexsort((-scores, rows))]
            taken = np.arange(len(rows)) - np.searchsorted(rows, rows) < self._request.cards
            means = np.bincount(rows[taken], scores[taken], len(self._fleet.catalog)) / self._request.cards
        return means if of_nodes is None else means + of_nodes


def _scaled(values: Numbers) -> Numbers:
    """From 0 to 1 over the candidates, so that a weight means the same for bytes as for load."""
    known = np.isfinite(values)
    if not len(readings := values[known]):
        return np.zeros(len(values))
    low, high = readings.min(), readings.max()
    scaled = (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else np.ones(len(values))
    scaled[~known] = -1e-6  # an unknown value comes after the worst known one
    return scaled


def best_rows(keys: Sequence[NDArray[Any]], rows: Positions, count: int) -> Positions:
    """The first `count` of `rows` in the order of `keys`, then of name, without sorting them all."""
    tied, taken = rows, []
    for key in keys:
        if len(tied) <= count:
            break
        values = key if len(tied) == len(key) else key[tied]
        cut = values[values.argmin()]
        if np.count_nonzero(at_cut := values == cut) < count:
            cut = np.partition(values, count - 1)[count - 1]
            taken.append(tied[values < cut])
            at_cut, count = values == cut, count - len(taken[-1])
        tied = tied[at_cut]
    return in_order(keys, np.sort(np.concatenate([*taken, tied[:count]])) if taken else tied[:count])


def in_order(keys: Sequence[NDArray[Any]], rows: Positions) -> Positions:
    """`rows` rise, as they do for `best_rows`."""
    if len(rows) < 2:
        return rows
    telling = [values for key in reversed(keys) if ((values := key[rows]) != values[0]).any()]
    return rows[np.lexsort(telling)] if telling else rows
