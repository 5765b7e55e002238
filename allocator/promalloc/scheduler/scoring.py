"""Which of the nodes that fit are best: preferences, then what the request wishes, then the strategy."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.node_table import Counts, Positions
from promalloc.cluster.state import ClusterState
from promalloc.model.policy import Strategy
from promalloc.model.selectors import Mask, Numbers
from promalloc.model.units import GIB, MILLI
from promalloc.scheduler.capacity import Capacity
from promalloc.scheduler.filters import Feasible
from promalloc.scheduler.packing.costs import RequestShape, costs
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.resolve import ResolvedRequest

Keys = list[NDArray[Any]]  # each has a value per node; lower is better, and an earlier key counts first


class Ranking:
    def __init__(
        self,
        cluster: ClusterState,
        terms: ResolvedRequest,
        sifted: Feasible,
        indifferent: bool,
        packing: PackingModel | None,
    ) -> None:
        """`indifferent` is for a search that only asks whether there is a placement."""
        self.packs = terms.strategy is not Strategy.BALANCE
        self._cluster = cluster
        self._request = terms.request
        self._largest = terms.strategy is Strategy.LARGEST
        self._sifted = sifted
        self.indifferent = indifferent
        self.in_foreign_use = cluster.in_foreign_use
        self._taking = RequestShape.of(terms.request, self.packs, packing)
        self._preferences = [] if indifferent else terms.preferences

    @property
    def gpu_liking(self) -> Numbers | None:
        return self._likings[1] if self._preferences else None

    def last_resorts(self, stock: Capacity, cards: Mask) -> Keys:
        """Marks the nodes on which a worker would share a GPU with a hand-started job, or have no core."""
        keys: Keys = []
        if self.indifferent:
            return keys
        if (gpus := self.undisturbed_gpus(stock, cards)) is not None:
            keys.append(gpus == 0)
        return keys if self._request.cpus else [*keys, self._cluster.cpus < MILLI]

    def undisturbed_gpus(self, stock: Capacity, cards: Mask) -> Counts | None:
        """Counts each node's GPUs that fit a share and are not in foreign use. None means that none is."""
        if not self._shares_are_disturbed:
            return None
        return self._cluster.table.count(stock.can_serve(self._request) & cards & ~self.in_foreign_use)

    def wishes(self, cards: Mask, distances: Numbers | None) -> Keys:
        """What comes before the shape of the job and the filling of nodes."""
        table = self._cluster.table
        keys: Keys = []
        if self.indifferent:
            return keys
        if self._preferences and (liking := self._liking(cards)) is not None:
            keys.append(-liking.round(9))
        if model := self._request.resident:
            keys.append(np.ones(len(table)))
            keys[-1][self._cluster.rows_with_model.get(model.casefold(), [])] = 0
        if self._largest:
            # Equal machines differ by a few MiB, which must not count before distance.
            keys += [-table.cpus, -(table.memory / GIB).round()]
        return keys if distances is None else [*keys, distances]

    def filling(self, nodes: Mask, cards: Mask) -> Keys:
        cluster, table, request = self._cluster, self._cluster.table, self._request
        keys: Keys = []
        if self.indifferent:
            return keys
        if self._taking.worth or self._taking.is_share:
            known = costs(cluster, self._taking, nodes, self._first_choice(cards))
            keys += [known.loss] * bool(self._taking.worth) + [known.card] * self._taking.is_share
        if self.packs:
            # Fewest free GPUs first: that also keeps jobs with no GPU from stranding any.
            return [*keys, cluster.free_gpus, cluster.cpus, cluster.memory]
        if request.gpu_count:
            keys.append(-cluster.free_gpus / np.maximum(table.gpu_counts, 1))
        cpus = -cluster.cpus / np.maximum(table.cpus, 1)
        memory = -cluster.memory / np.maximum(table.memory, 1)
        return [*keys, memory, cpus] if request.memory and not request.cpus else [*keys, cpus, memory]

    def gpu_ranks(self, stock: Capacity, slots: list[int]) -> list[int]:
        """Of the GPUs that can take a share, the lowest is best."""
        ranks: list[int] = self._taking.gpu_ranks(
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
        table, undisturbed = self._cluster.table, cards & ~self.in_foreign_use
        has_no_other: Mask = (table.count(undisturbed) == 0)[table.row_of_slot]
        return undisturbed | (cards & has_no_other)

    @cached_property
    def _likings(self) -> tuple[Numbers | None, Numbers | None]:
        """The sums of the preferences for nodes, and of those for GPUs."""
        sums: list[Numbers | None] = [None, None]
        for preference in self._preferences:
            column = self._cluster.column(preference.field)
            if column.per_gpu and not self._request.gpu_count:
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
        return slots[self._sifted.nodes[self._cluster.table.row_of_slot[slots]]]

    def _liking(self, cards: Mask) -> Numbers | None:
        """A node is liked for itself, and for the mean of the best GPUs that a worker could get there."""
        of_nodes, of_gpus = self._likings
        if of_gpus is None:
            return of_nodes
        slots = self._candidate_slots[cards[self._candidate_slots]]
        rows, scores = self._cluster.table.row_of_slot[slots], of_gpus[slots]
        if self._request.gpu_count == 1:
            means = np.zeros(len(self._cluster.table))
            means[rows] = scores
            np.maximum.at(means, rows, scores)
        else:
            scores = scores[np.lexsort((-scores, rows))]
            taken = np.arange(len(rows)) - np.searchsorted(rows, rows) < self._request.gpu_count
            means = (
                np.bincount(rows[taken], scores[taken], len(self._cluster.table)) / self._request.gpu_count
            )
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
