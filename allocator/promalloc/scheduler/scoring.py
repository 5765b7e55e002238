"""Ranks the feasible nodes: by the rules' preferences, then by the request's own, then by the strategy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.memo import lazy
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


class Scorer:
    """Computes the sort keys of nodes and GPUs for one group of workers."""

    def __init__(
        self,
        cluster: ClusterState,
        resolved: ResolvedRequest,
        feasible: Feasible,
        feasibility_only: bool,
        packing: PackingModel | None,
    ) -> None:
        """Skips all scoring if `feasibility_only` is set, since any placement will then do."""
        self.packs = resolved.strategy is not Strategy.BALANCE
        self._cluster = cluster
        self._request = resolved.request
        self._largest = resolved.strategy is Strategy.LARGEST
        self._feasible = feasible
        self.feasibility_only = feasibility_only
        self.in_foreign_use = cluster.in_foreign_use
        self._shape = RequestShape.of(resolved.request, self.packs, packing)
        self._preferences = [] if feasibility_only else resolved.preferences

    @property
    def gpu_scores(self) -> Numbers | None:
        """Returns each GPU's preference score, or None if no preference is about GPUs."""
        return self._scores[1] if self._preferences else None

    def last_resort_keys(self, capacity: Capacity, gpus: Mask) -> Keys:
        """Marks the nodes on which a worker would share a GPU with a hand-started job, or have no core."""
        keys: Keys = []
        if self.feasibility_only:
            return keys
        if (counts := self.undisturbed_gpus(capacity, gpus)) is not None:
            keys.append(counts == 0)
        return keys if self._request.cpus else [*keys, self._cluster.cpus < MILLI]

    def undisturbed_gpus(self, capacity: Capacity, gpus: Mask) -> Counts | None:
        """Counts each node's GPUs that fit the share and have no hand-started job.

        Returns None if that makes no difference, because the request is not for a share or no GPU has such a
        job.
        """
        if not self._shares_are_disturbed:
            return None
        return self._cluster.table.count(capacity.can_serve(self._request) & gpus & ~self.in_foreign_use)

    def leading_keys(self, gpus: Mask, distances: Numbers | None) -> Keys:
        """Returns the preference keys, which count before the job's shape and the bin-packing keys."""
        table = self._cluster.table
        keys: Keys = []
        if self.feasibility_only:
            return keys
        if self._preferences and (score := self._node_scores(gpus)) is not None:
            keys.append(-score.round(9))
        if model := self._request.resident:
            keys.append(np.ones(len(table)))
            keys[-1][self._cluster.rows_with_model.get(model.casefold(), [])] = 0
        if self._largest:
            # Equal machines differ by a few MiB, which must not count before distance.
            keys += [-table.cpus, -(table.memory / GIB).round()]
        return keys if distances is None else [*keys, distances]

    def packing_keys(self, nodes: Mask, gpus: Mask) -> Keys:
        """Returns the bin-packing keys, which put the fullest node first or, for `balance`, the emptiest."""
        cluster, table, request = self._cluster, self._cluster.table, self._request
        keys: Keys = []
        if self.feasibility_only:
            return keys
        if self._shape.model or self._shape.is_share:
            known = costs(cluster, self._shape, nodes, self._first_choice(gpus))
            keys += [known.loss] * bool(self._shape.model) + [known.gpu_rank] * self._shape.is_share
        if self.packs:
            # Fewest free GPUs first: that also keeps jobs with no GPU from stranding any.
            return [*keys, cluster.free_gpus, cluster.cpus, cluster.memory]
        if request.gpu_count:
            keys.append(-cluster.free_gpus / np.maximum(table.gpu_counts, 1))
        cpus = -cluster.cpus / np.maximum(table.cpus, 1)
        memory = -cluster.memory / np.maximum(table.memory, 1)
        return [*keys, memory, cpus] if request.memory and not request.cpus else [*keys, cpus, memory]

    def gpu_ranks(self, capacity: Capacity, slots: list[int]) -> list[int]:
        """Ranks the GPUs that can take a share. The lowest rank is best."""
        ranks: list[int] = self._shape.gpu_ranks(
            (capacity.vram if self._request.vram else capacity.share)[slots]
        ).tolist()
        return ranks

    @lazy
    def _shares_are_disturbed(self) -> bool:
        return self._shape.is_share and bool((self._feasible.gpus & self.in_foreign_use).any())

    def _first_choice(self, gpus: Mask) -> Mask:
        """Leaves out the GPUs in foreign use on each node that has another."""
        if not self._shares_are_disturbed:
            return gpus
        table, undisturbed = self._cluster.table, gpus & ~self.in_foreign_use
        has_no_other: Mask = (table.count(undisturbed) == 0)[table.row_of_slot]
        return undisturbed | (gpus & has_no_other)

    @lazy
    def _scores(self) -> tuple[Numbers | None, Numbers | None]:
        """Returns the weighted sums of the preferences, for nodes and for GPUs."""
        sums: list[Numbers | None] = [None, None]
        for preference in self._preferences:
            column = self._cluster.column(preference.field)
            if column.per_gpu and not self._request.gpu_count:
                continue
            among = self._candidate_slots if column.per_gpu else self._candidate_rows
            if preference.selector:
                score = column.test(preference.selector)[among].astype(np.float64)
            else:
                score = _scaled(-column.numbers()[among] if preference.low else column.numbers()[among])
            if (total := sums[column.per_gpu]) is None:
                size = len(self._feasible.gpus if column.per_gpu else self._feasible.nodes)
                total = sums[column.per_gpu] = np.zeros(size)
            total[among] += score * preference.weight
        return sums[0], sums[1]

    @lazy
    def _candidate_rows(self) -> Positions:
        return self._feasible.nodes.nonzero()[0]

    @lazy
    def _candidate_slots(self) -> Positions:
        slots = self._feasible.gpus.nonzero()[0]
        return slots[self._feasible.nodes[self._cluster.table.row_of_slot[slots]]]

    def _node_scores(self, gpus: Mask) -> Numbers | None:
        """Returns each node's own score plus the mean score of the best GPUs for a worker there."""
        of_nodes, of_gpus = self._scores
        if of_gpus is None:
            return of_nodes
        slots = self._candidate_slots[gpus[self._candidate_slots]]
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
    """Scales values to the range 0 to 1, so that a weight means the same for bytes as for load."""
    known = np.isfinite(values)
    if not len(readings := values[known]):
        return np.zeros(len(values))
    low, high = readings.min(), readings.max()
    scaled = (values / 2 - low / 2) / (high / 2 - low / 2) if high > low else np.ones(len(values))
    scaled[~known] = -1e-6  # an unknown value comes after the worst known one
    return scaled


def best_rows(keys: Sequence[NDArray[Any]], rows: Positions, count: int) -> Positions:
    """Returns the best `count` of `rows`, by `keys` and then by name, without sorting them all.

    `rows` must be in ascending order.
    """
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
    """Sorts `rows`, which must be in ascending order, by `keys` and then by name."""
    if len(rows) < 2:
        return rows
    telling = [values for key in reversed(keys) if ((values := key[rows]) != values[0]).any()]
    return rows[np.lexsort(telling)] if telling else rows
