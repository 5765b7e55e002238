"""What one worker would cost on each node. A cost is kept until its node changes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
    """By row, and right only for the rows that were asked about. Never changed, so fleets can share it."""

    outlines: NDArray[np.int64]  # of what was free when the cost was worked out
    loss: NDArray[np.int32]  # of worth
    card: NDArray[np.int64]  # for a share: lower where the GPU that it would get is fuller


class RequestShape(NamedTuple):
    """All that a cost depends on, but for the node."""

    gpus: int
    by_vram: bool
    cpus: int
    memory: int
    packs: bool
    worth: PackingModel | None

    @classmethod
    def of(cls, request: Request, packs: bool, worth: PackingModel | None) -> "RequestShape":
        """What `vram` comes to depends on the GPU, so it goes by the tightest fit alone."""
        if request.vram or not packs or worth is None:
            return cls(
                MILLI if request.whole_gpus else request.gpu_count, bool(request.vram), 0, 0, packs, None
            )
        return cls(request.gpus or 0, False, request.cpus or 0, request.memory or 0, packs, worth)

    @property
    def is_share(self) -> bool:
        return 0 < self.gpus < MILLI

    def gpu_ranks(self, free: NDArray[Any]) -> NDArray[np.int64]:
        """For GPUs with this much share or `vram` free. The lowest is best: least loss, then the fullest."""
        ranks = free.astype(np.int64)
        if self.worth:
            lost = self.worth.of_share[ranks] - self.worth.of_share[ranks - self.gpus]
            ranks += (lost * GRAIN).astype(np.int64) << _SHARE_BITS
        return ranks if self.packs else -ranks


def costs(cluster: ClusterState, taking: RequestShape, nodes: Mask, cards: Mask) -> Costs:
    """On `nodes`, with `cards` to choose from."""
    outlines = cluster.outlines
    if taking.is_share:
        outlines = outlines ^ cluster.table.layout.pattern(cards)
    kept, key = cluster.costs, (*taking[:-1], taking.worth and taking.worth.number)
    known = kept.pop(key, None) or _unknown(len(nodes))
    rows = ((known.outlines != outlines) & nodes).nonzero()[0]
    if len(rows):
        card = known.card.copy() if taking.is_share else known.card  # else it is all zeros, and stays so
        known = Costs(known.outlines.copy(), known.loss.copy(), card)
        known.outlines[rows] = outlines[rows]
        if len(rows) == 1:
            row = rows.item()
            case = key, outlines.item(row), taking.worth and taking.worth.sorts.item(row)
            known.loss[row], known.card[row] = _of_one_node(cluster, taking, rows, cards, case)
        else:
            distinct, which = _distinct(rows, outlines, taking.worth)
            loss, ranks = _worked_out(cluster, taking, distinct, cards)
            known.loss[rows], known.card[rows] = loss[which], ranks[which]
    kept[key] = known
    if len(kept) > min(_MAX_SHAPES_KEPT, _MAX_ROWS_KEPT // len(nodes) + 1):
        kept.pop(next(iter(kept.copy())), None)  # the longest unused
    return known


def _of_one_node(
    cluster: ClusterState, taking: RequestShape, row: Positions, cards: Mask, case: Hashable
) -> tuple[int, int]:
    """Like jobs fill one node after another, and take each through the same states."""
    cases = taking.worth.cases if taking.worth else {}
    if (cost := cases.get(case)) is None:
        if len(cases) >= _MAX_CASES_KEPT:
            cases.clear()
        loss, card = _worked_out(cluster, taking, row, cards)
        cost = cases[case] = int(loss[0]), int(card[0])
    return cost


def _unknown(rows: int) -> Costs:
    return Costs(np.zeros(rows, np.int64), np.zeros(rows, np.int32), np.zeros(rows, np.int64))


def _distinct(
    rows: Positions, outlines: NDArray[np.int64], worth: PackingModel | None
) -> tuple[Positions, Positions | slice]:
    """One row for each set of like nodes, and which of these stands for each row."""
    if len(rows) <= _FEW_ROWS:
        return rows, slice(None)
    cases = outlines[rows] + (worth.sorts[rows] if worth else 0)
    in_order = np.sort(cases)  # several times as fast as np.unique's inverse
    distinct = in_order[np.append(True, in_order[1:] != in_order[:-1])]
    which, examples = distinct.searchsorted(cases), np.empty(len(distinct), dtype=np.intp)
    examples[which] = rows
    return examples, which


def _worked_out(
    cluster: ClusterState, taking: RequestShape, rows: Positions, cards: Mask
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    slots, own = cluster.table.layout.grid(rows)
    shares = np.where(cluster.idle[slots], MILLI, cluster.share[slots]) * own
    best = np.zeros(len(rows), dtype=np.int64)
    if taking.is_share:
        ranks = taking.gpu_ranks(cluster.vram[slots] if taking.by_vram else shares)
        best = np.minimum.reduce(np.where(cards[slots] & own, ranks, _NEVER))
    if not (worth := taking.worth):
        return np.zeros(len(rows)), best

    cpus, memory = (
        cluster.cpus[rows] // CPU_STEP * CPU_STEP,
        cluster.memory[rows] // MEMORY_STEP * MEMORY_STEP,
    )
    summed, whole = np.add.reduce(worth.of_share[shares]), cluster.free_gpus[rows]
    if taking.is_share:
        best &= 2**_SHARE_BITS - 1
        lost, broken = worth.of_share[best] - worth.of_share[best - taking.gpus], best == MILLI
    else:
        broken = taking.gpus // MILLI
        lost = broken * worth.of_share[MILLI]
    left = np.empty((4, 2, len(rows)), dtype=np.float32)
    left[:, 0] = summed, whole, cpus, memory
    left[:, 1] = summed - lost, whole - broken, cpus - taking.cpus, memory - taking.memory
    before, after = worth.of(rows, np.maximum(left, 0, out=left))
    return np.rint((before - after) * _STEPS_PER_GPU), best
