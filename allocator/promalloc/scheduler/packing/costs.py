"""Computes how much value one worker would take from each node. A cost is memoized until its node changes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.memo import Memo
from promalloc.cluster.node_table import Positions
from promalloc.cluster.state import CPU_STEP, MEMORY_STEP, ClusterState
from promalloc.model.request import Request
from promalloc.model.selectors import Mask
from promalloc.model.units import MILLI
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.packing.share_prices import GRAIN

_MAX_ROWS_KEPT = 2**18  # over all shapes, at 20 bytes each
_MAX_SHAPES_KEPT = 512
_STEPS_PER_GPU = 300  # losses closer than this are equal, and the fuller node gets the job
_MAX_CASES_KEPT = 1024
_FEW_ROWS = 32
_NEVER = 2**62
_SHARE_BITS = 10  # the low bits of a GPU's rank are its free share


class Costs(NamedTuple):
    """The cost of one worker by row. It is immutable, and valid only for the rows that were asked about."""

    fingerprints: NDArray[np.int64]  # of what was free when the cost was worked out
    loss: NDArray[np.int32]  # of value, in steps of 1 / _STEPS_PER_GPU
    gpu_rank: NDArray[np.int64]  # for a share: lower where the GPU that it would get is fuller


# All states of one node table share these. A cost is used only while its node's fingerprint is the same.
_costs_by_shape = Memo[Costs]()
_costs_by_case = Memo[tuple[int, int]]()


class RequestShape(NamedTuple):
    """Everything about a request that its cost depends on."""

    gpus: int
    by_vram: bool
    cpus: int
    memory: int
    packs: bool
    model: PackingModel | None

    @classmethod
    def of(cls, request: Request, packs: bool, model: PackingModel | None) -> "RequestShape":
        """Returns a request's shape. `vram` uses no model, since its share depends on the GPU."""
        if request.vram or not packs or model is None:
            return cls(
                MILLI if request.whole_gpus else request.gpu_count, bool(request.vram), 0, 0, packs, None
            )
        return cls(request.gpus or 0, False, request.cpus or 0, request.memory or 0, packs, model)

    @property
    def is_share(self) -> bool:
        return 0 < self.gpus < MILLI

    def gpu_ranks(self, free: NDArray[Any]) -> NDArray[np.int64]:
        """Ranks GPUs with this much share or `vram` free. Lowest is best: least loss, then fullest."""
        ranks = free.astype(np.int64)
        if self.model:
            lost = self.model.share_values[ranks] - self.model.share_values[ranks - self.gpus]
            ranks += (lost * GRAIN).astype(np.int64) << _SHARE_BITS
        return ranks if self.packs else -ranks


def costs(cluster: ClusterState, shape: RequestShape, nodes: Mask, gpus: Mask) -> Costs:
    """Returns the cost of one worker on each of `nodes`, if it may choose among `gpus`."""
    fingerprints = cluster.fingerprints
    if shape.is_share:
        fingerprints = fingerprints ^ cluster.table.layout.pattern(gpus)
    kept = _costs_by_shape.results_of(cluster.table, min(_MAX_SHAPES_KEPT, _MAX_ROWS_KEPT // len(nodes)))
    key = (*shape[:-1], shape.model and shape.model.number)
    known = kept.get(key) or _unknown(len(nodes))
    rows = ((known.fingerprints != fingerprints) & nodes).nonzero()[0]
    if len(rows):
        gpu_rank = known.gpu_rank.copy() if shape.is_share else known.gpu_rank  # only shares have ranks
        known = Costs(known.fingerprints.copy(), known.loss.copy(), gpu_rank)
        known.fingerprints[rows] = fingerprints[rows]
        if len(rows) == 1:
            row = rows.item()
            case = key, fingerprints.item(row), shape.model and shape.model.node_classes.item(row)
            known.loss[row], known.gpu_rank[row] = _of_one_node(cluster, shape, rows, gpus, case)
        else:
            distinct, which = _distinct(rows, fingerprints, shape.model)
            loss, ranks = _compute(cluster, shape, distinct, gpus)
            known.loss[rows], known.gpu_rank[rows] = loss[which], ranks[which]
        kept[key] = known
    return known


def _of_one_node(
    cluster: ClusterState, shape: RequestShape, row: Positions, gpus: Mask, case: Hashable
) -> tuple[int, int]:
    """Returns one node's cost. It is memoized, since similar jobs take many nodes through the same states."""
    cases = _costs_by_case.results_of(cluster.table, _MAX_CASES_KEPT)
    if (cost := cases.get(case)) is None:
        loss, gpu_rank = _compute(cluster, shape, row, gpus)
        cost = cases[case] = int(loss[0]), int(gpu_rank[0])
    return cost


def _unknown(rows: int) -> Costs:
    return Costs(np.zeros(rows, np.int64), np.zeros(rows, np.int32), np.zeros(rows, np.int64))


def _distinct(
    rows: Positions, fingerprints: NDArray[np.int64], model: PackingModel | None
) -> tuple[Positions, Positions | slice]:
    """Returns one row for each set of identical nodes, and which of these stands for each of `rows`."""
    if len(rows) <= _FEW_ROWS:
        return rows, slice(None)
    cases = fingerprints[rows] + (model.node_classes[rows] if model else 0)
    in_order = np.sort(cases)  # several times as fast as np.unique's inverse
    distinct = in_order[np.append(True, in_order[1:] != in_order[:-1])]
    which, examples = distinct.searchsorted(cases), np.empty(len(distinct), dtype=np.intp)
    examples[which] = rows
    return examples, which


def _compute(
    cluster: ClusterState, shape: RequestShape, rows: Positions, gpus: Mask
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Returns, by row, the value that one worker would take and the rank of the GPU that it would get."""
    slots, own = cluster.table.layout.grid(rows)
    shares = np.where(cluster.is_free[slots], MILLI, cluster.share[slots]) * own
    best = np.zeros(len(rows), dtype=np.int64)
    if shape.is_share:
        ranks = shape.gpu_ranks(cluster.vram[slots] if shape.by_vram else shares)
        best = np.minimum.reduce(np.where(gpus[slots] & own, ranks, _NEVER))
    if not (model := shape.model):
        return np.zeros(len(rows)), best

    cpus, memory = (
        cluster.cpus[rows] // CPU_STEP * CPU_STEP,
        cluster.memory[rows] // MEMORY_STEP * MEMORY_STEP,
    )
    summed, whole = np.add.reduce(model.share_values[shares]), cluster.free_gpus[rows]
    if shape.is_share:
        best &= 2**_SHARE_BITS - 1
        lost, broken = model.share_values[best] - model.share_values[best - shape.gpus], best == MILLI
    else:
        broken = shape.gpus // MILLI
        lost = broken * model.share_values[MILLI]
    left = np.empty((4, 2, len(rows)), dtype=np.float32)
    left[:, 0] = summed, whole, cpus, memory
    left[:, 1] = summed - lost, whole - broken, cpus - shape.cpus, memory - shape.memory
    before, after = model.value(rows, np.maximum(left, 0, out=left))
    return np.rint((before - after) * _STEPS_PER_GPU), best
