"""How many nodes each step of the sieve removed, and which came nearest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from promalloc.cluster.node_table import Positions
from promalloc.cluster.state import ClusterState
from promalloc.model.node import NodeState
from promalloc.model.selectors import Mask
from promalloc.model.units import counted
from promalloc.scheduler.filters import NOT_READY, Filter
from promalloc.scheduler.outcome import NearMiss, Reason
from promalloc.scheduler.scoring import best_rows

MAX_NEAR_MISSES = 8


class _Removal(NamedTuple):
    step: Filter
    rows: Positions
    nearest: Positions
    have: NDArray[Any] | None
    need: int | None
    suitable: Mask  # the GPUs that passed the earlier steps


def removals(
    cluster: ClusterState, gpus_needed: int, steps: list[Filter], now: float
) -> tuple[tuple[Reason, ...], tuple[NearMiss, ...]]:
    found = list(_removals(cluster, gpus_needed, steps, now))
    reasons = (
        Reason(step.reason, len(rows), step.waiting_helps, step.lack(), step.rule) for step, rows, *_ in found
    )
    return tuple(reasons), _nearest(cluster, found)


def _removals(cluster: ClusterState, gpus_needed: int, steps: list[Filter], now: float) -> Iterator[_Removal]:
    """Each node is put down to the first step that removes it."""
    left = np.ones(len(cluster.table), dtype=np.bool_)
    cards = np.ones(len(cluster.table.gpus), dtype=np.bool_)
    for step in steps:
        keeps, have, need, suitable = step.keeps, step.have, step.need, cards
        if step.on_gpus:
            cards = cards & step.keeps
            have, need = cluster.table.count(cards), gpus_needed
            keeps = have >= need
        rows = np.flatnonzero(left & ~keeps)
        left &= keeps
        if not len(rows):
            continue
        if step.reason == NOT_READY:
            states = cluster.states(now)[rows]
            for code in np.unique(states):
                state = str(NodeState(code))
                alike = rows[states == code]
                yield _Removal(
                    replace(step, reason=state, lack=state.__str__), alike, alike, None, None, suitable
                )
        else:
            yield _Removal(
                step, rows, _nearest_rows(cluster, rows, have, step.room, suitable), have, need, suitable
            )


def _nearest_rows(
    cluster: ClusterState,
    rows: Positions,
    have: NDArray[Any] | None,
    room: NDArray[Any] | None,
    suitable: Mask,
) -> Positions:
    """Those that have most, and of these the ones with the roomiest GPU."""
    if have is None:
        return rows
    lack = -np.fmax(have, -1)
    nearest = best_rows([lack], rows, MAX_NEAR_MISSES)
    if room is None:
        return nearest
    rows = rows[lack[rows] <= lack[nearest[-1]]]
    slots, own = cluster.table.layout.grid(rows)
    roomiest = np.zeros(len(lack))
    roomiest[rows] = np.fmax.reduce(room[slots] * (suitable[slots] & own), initial=0)
    return best_rows([lack, -roomiest], rows, MAX_NEAR_MISSES)


def _nearest(cluster: ClusterState, removals: list[_Removal]) -> tuple[NearMiss, ...]:
    """Nodes that got furthest come first, and every reason gets one before any gets two."""
    spare, misses = max(0, MAX_NEAR_MISSES - len(removals)), []
    for removal in reversed(removals[-MAX_NEAR_MISSES:]):
        rows = removal.nearest[: spare + 1].tolist()
        spare -= len(rows) - 1
        misses += [_near_miss(cluster, removal, row) for row in rows]
    return tuple(misses)


def _near_miss(cluster: ClusterState, removal: _Removal, row: int) -> NearMiss:
    step, detail = removal.step, removal.step.why(row, removal.suitable)
    have = need = None
    if removal.have is not None and removal.need is not None:
        have, need = (_plain(amount / step.unit) for amount in (removal.have[row], removal.need))
        if step.on_gpus:
            detail = f"{have} of the {counted(removal.need, 'GPU')} needed: {detail}"
    return NearMiss(
        cluster.table.specs[row].name, step.reason, step.waiting_helps, detail, have, need, step.rule
    )


def _plain(amount: float) -> float | None:
    if np.isnan(amount):
        return None
    return int(amount) if float(amount).is_integer() else float(amount)
