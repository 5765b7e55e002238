"""Puts a refusal together: never or not now, what stands in the way, and what would fit."""

import numpy as np

from promalloc.cluster.gpu_states import CardState
from promalloc.model.request import Request
from promalloc.model.units import counted
from promalloc.scheduler.explain.obstacle import Obstacle, obstacle
from promalloc.scheduler.explain.removals import removals
from promalloc.scheduler.explain.suggestion import suggest
from promalloc.scheduler.filters import Step, sift
from promalloc.scheduler.job import Job, Part
from promalloc.scheduler.outcome import NearMiss, Reason, Refusal
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import Ground
from promalloc.scheduler.search.search import search

_USUAL_INTERVAL = 15.0
_GAVE_UP = "the search ran out of its budget, so a placement may exist: ask for a simpler shape"


def explain(ground: Ground, asked: Request, jobs: list[Job], exhausted: bool) -> Refusal:
    """`never_fits` needs a finished search of the whole inventory."""
    ground = ground._replace(any_will_do=True)
    installed, budget = ground._replace(ever=True), Budget()
    never = not exhausted and not search(installed, jobs, budget) and not budget.exhausted
    found = obstacle(installed if never else ground, jobs)
    if exhausted:
        found = Obstacle(found.part, "search_exhausted", _GAVE_UP)
    steps = ground.steps(found.part)
    reasons, nearest = removals(ground.fleet, found.part.least_cards, steps, ground.now)
    tally = "; ".join(f"{counted(each.nodes, 'node')}: {each.detail}" for each in reasons[:10])
    detail = f"{'Waiting will not help' if never else 'Not now'}: {found.detail}." + (
        f" {tally}." if tally else ""
    )
    if found.reason:
        left = len(ground.fleet.catalog) - sum(each.nodes for each in reasons)
        reasons += (Reason(found.reason, left, not never, found.detail),)
    return Refusal(
        "never_fits" if never else "busy",
        detail if never else detail + _card_notes(ground, found, steps),
        reasons=reasons,
        nearest=nearest,
        suggestion=suggest(ground, asked, found),
        retry_after=None if never else _next_news(ground, nearest),
        search_exhausted=exhausted or budget.exhausted,
    )


def _card_notes(ground: Ground, found: Obstacle, steps: list[Step]) -> str:
    """Names what keeps the suitable cards from this request, over the whole fleet."""
    fleet = ground.fleet
    if not found.part.request.cards:
        return ""
    nodes, cards = sift(fleet, [step for step in steps if not step.waiting_helps], 0)
    suitable = cards & (nodes & fleet.readiness(ground.now).ready).take(fleet.catalog.row_of_slot)
    by_rules = sift(fleet, [step for step in steps if step.rule and step.on_cards], 0).cards
    kept_out = np.count_nonzero(suitable & fleet.idle & ~by_rules)
    suitable &= by_rules | ~fleet.idle
    counts = [np.count_nonzero(suitable & (fleet.card_state == state.value)) for state in CardState]
    words = {CardState.FOREIGN: "in unleased use"}
    parts = [f"{counts[state]} {words.get(state, state)}" for state in CardState if counts[state]]
    parts += [f"{kept_out} unused but kept out by a rule"] if kept_out else []
    notes = f" Suitable GPUs on ready nodes: {', '.join(parts)}." if parts else ""
    if _is_fragmented(found.part, fleet.catalog.count(suitable & fleet.idle)):
        notes += " That is fragmentation: enough are free, but not in this shape."
    return notes


def _is_fragmented(part: Part, free_per_node: np.ndarray) -> bool:
    cards = part.request.whole_cards
    if not cards or free_per_node.sum() < cards * part.members:
        return False
    room = free_per_node // cards if part.request.colocate else free_per_node >= cards
    return bool(room.sum() < part.members)


def _next_news(ground: Ground, nearest: tuple[NearMiss, ...]) -> float:
    """One scrape interval: measured use cannot change sooner."""
    fleet = ground.fleet
    intervals = (fleet.standings[fleet.catalog.row_of[miss.node]].interval for miss in nearest)
    return next(filter(None, intervals), _USUAL_INTERVAL)
