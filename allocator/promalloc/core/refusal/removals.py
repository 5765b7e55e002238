"""How many nodes each step of the sieve removed, and which came nearest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from promalloc.core.catalog import Positions
from promalloc.core.fleet import Fleet
from promalloc.core.node import NodeState
from promalloc.core.outcome import NearMiss, Reason
from promalloc.core.search.ranking import best_rows
from promalloc.core.sieve import NOT_READY, Step
from promalloc.core.units import counted

MOST_NEAR_MISSES = 8


class _Removal(NamedTuple):
    step: Step
    rows: Positions
    nearest: Positions
    have: NDArray[Any] | None
    need: int | None


def removals(
    fleet: Fleet, cards_needed: int, steps: list[Step], now: float
) -> tuple[tuple[Reason, ...], tuple[NearMiss, ...]]:
    found = list(_removals(fleet, cards_needed, steps, now))
    reasons = (
        Reason(step.reason, len(rows), step.waiting_helps, step.lack(), step.rule) for step, rows, *_ in found
    )
    return tuple(reasons), _nearest(fleet, found)


def _removals(fleet: Fleet, cards_needed: int, steps: list[Step], now: float) -> Iterator[_Removal]:
    """Each node is put down to the first step that removes it."""
    left = np.ones(len(fleet.catalog), dtype=np.bool_)
    cards = np.ones(len(fleet.catalog.gpus), dtype=np.bool_)
    for step in steps:
        keeps, have, need, suitable = step.keeps, step.have, step.need, cards
        if step.on_cards:
            cards = cards & step.keeps
            have, need = fleet.catalog.count(cards), cards_needed
            keeps = have >= need
        rows = np.flatnonzero(left & ~keeps)
        left &= keeps
        if not len(rows):
            continue
        if step.reason == NOT_READY:
            states = fleet.states(now)[rows]
            for code in np.unique(states):
                state = str(NodeState(code))
                alike = rows[states == code]
                yield _Removal(replace(step, reason=state, lack=state.__str__), alike, alike, None, None)
        else:
            keys = [] if have is None else [-np.fmax(have, -1)]
            if step.room is not None:
                keys.append(-fleet.catalog.per_node(np.maximum, np.fmax(step.room, 0) * suitable))
            yield _Removal(step, rows, best_rows(keys, rows, MOST_NEAR_MISSES), have, need)


def _nearest(fleet: Fleet, removals: list[_Removal]) -> tuple[NearMiss, ...]:
    """Nodes that got furthest come first, and every reason gets one before any gets two."""
    spare, misses = max(0, MOST_NEAR_MISSES - len(removals)), []
    for removal in reversed(removals[-MOST_NEAR_MISSES:]):
        rows = removal.nearest[: spare + 1].tolist()
        spare -= len(rows) - 1
        misses += [_near_miss(fleet, removal, row) for row in rows]
    return tuple(misses)


def _near_miss(fleet: Fleet, removal: _Removal, row: int) -> NearMiss:
    step, detail = removal.step, removal.step.why(row)
    have = need = None
    if removal.have is not None and removal.need is not None:
        have, need = (_plain(amount / step.unit) for amount in (removal.have[row], removal.need))
        if step.on_cards:
            detail = f"{have} of the {counted(removal.need, 'GPU')} needed: {detail}"
    return NearMiss(
        fleet.catalog.specs[row].name, step.reason, step.waiting_helps, detail, have, need, step.rule
    )


def _plain(amount: float) -> float | None:
    if np.isnan(amount):
        return None
    return int(amount) if float(amount).is_integer() else float(amount)
