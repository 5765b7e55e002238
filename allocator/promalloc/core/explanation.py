"""Why a request does not fit, in a size that does not grow with the fleet."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promalloc.core.catalog import Positions
from promalloc.core.fleet import Fleet
from promalloc.core.free import CardState
from promalloc.core.node import NodeState
from promalloc.core.outcome import NearMiss, Reason, Refusal
from promalloc.core.request import Request
from promalloc.core.sieve import NOT_READY, Step
from promalloc.core.units import counted

MOST_NEAR_MISSES = 8
_USUAL_INTERVAL = 15.0


class _Removal(NamedTuple):
    step: Step
    rows: Positions  # nearest first
    have: NDArray[Any] | None
    need: int | None


def explain(fleet: Fleet, request: Request, steps: list[Step], now: float) -> Refusal:
    removals = list(_removals(fleet, request, steps, now))
    total = len(fleet.catalog)
    fitting = total - sum(len(each.rows) for each in removals)
    possible = total - sum(len(each.rows) for each in removals if not each.step.waiting_helps)
    reasons = tuple(
        Reason(step.reason, len(rows), step.waiting_helps, step.lack(), step.rule)
        for step, rows, *_ in removals
    )
    nearest = _nearest(fleet, removals)
    needed = f"{counted(request.workers, 'node')} needed"
    tally = "; ".join(f"{counted(each.nodes, 'node')}: {each.detail}" for each in reasons[:10])
    tally = f" {tally}." if tally else ""
    if possible < request.workers:
        detail = f"Waiting will not help: {needed}, and {possible} of {total} could ever fit.{tally}"
        return Refusal("never_fits", detail, reasons=reasons, nearest=nearest)
    detail = f"Not now: {needed}, and {fitting} of {total} can take a worker.{tally}"
    detail += _card_notes(fleet, request, steps, now)
    return Refusal("busy", detail, reasons=reasons, nearest=nearest, retry_after=_next_news(fleet, nearest))


def _removals(fleet: Fleet, request: Request, steps: list[Step], now: float) -> Iterator[_Removal]:
    """Each node is put down to the first step that removes it."""
    left = np.ones(len(fleet.catalog), dtype=np.bool_)
    cards = np.ones(len(fleet.catalog.gpus), dtype=np.bool_)
    for step in steps:
        keeps, have, need = step.keeps, step.have, step.need
        nearness = have
        if step.on_cards:
            suitable, cards = cards, cards & step.keeps
            have, need = fleet.catalog.count(cards), request.cards
            keeps, nearness = have >= need, have
            if step.room is not None:
                room = fleet.catalog.per_node(np.maximum, np.nan_to_num(step.room) * suitable)
                nearness = have + room / (room.max(initial=0) + 1)
        rows = np.flatnonzero(left & ~keeps)
        left &= keeps
        if not len(rows):
            continue
        if step.reason == NOT_READY:
            states = fleet.states(now)[rows]
            for code in np.unique(states):
                state = str(NodeState(code))
                yield _Removal(
                    step._replace(reason=state, lack=state.__str__), rows[states == code], None, None
                )
        else:
            order = slice(None) if nearness is None else np.argsort(-nearness[rows], kind="stable")
            yield _Removal(step, rows[order], have, need)


def _nearest(fleet: Fleet, removals: list[_Removal]) -> tuple[NearMiss, ...]:
    """Nodes that got furthest come first, and every reason gets one before any gets two."""
    spare, misses = max(0, MOST_NEAR_MISSES - len(removals)), []
    for removal in reversed(removals[-MOST_NEAR_MISSES:]):
        rows = removal.rows[: spare + 1].tolist()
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


def _card_notes(fleet: Fleet, request: Request, steps: list[Step], now: float) -> str:
    """Names what keeps the suitable cards from this request, over the whole fleet."""
    if not request.cards:
        return ""
    suitable = (fleet.states(now) == NodeState.READY)[fleet.catalog.row_of_slot]
    for step in steps:
        if not step.waiting_helps:
            suitable &= step.keeps if step.on_cards else step.keeps[fleet.catalog.row_of_slot]
    counts = np.bincount(fleet.card_state[suitable], minlength=len(CardState))
    words = {CardState.FOREIGN: "in unleased use"}
    parts = [f"{counts[state]} {words.get(state, state)}" for state in CardState if counts[state]]
    notes = f" Suitable GPUs on ready nodes: {', '.join(parts)}." if parts else ""
    if request.whole_cards and counts[CardState.FREE] >= request.whole_cards * request.workers:
        per_node = fleet.catalog.count(suitable & (fleet.card_state == CardState.FREE))
        if (per_node >= request.whole_cards).sum() < request.workers:
            notes += " That is fragmentation: enough are free, but not in this shape."
    return notes


def _next_news(fleet: Fleet, nearest: tuple[NearMiss, ...]) -> float:
    """One scrape interval: measured use cannot change sooner."""
    intervals = (fleet.standings[fleet.catalog.row_of[miss.node]].interval for miss in nearest)
    return next(filter(None, intervals), _USUAL_INTERVAL)
