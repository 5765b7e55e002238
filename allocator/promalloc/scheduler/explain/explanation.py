"""Puts a refusal together: never or not now, what stands in the way, and what would fit."""

import numpy as np

from promalloc.cluster.gpu_states import GpuState
from promalloc.model.request import Request
from promalloc.model.units import counted
from promalloc.scheduler.explain.obstacle import Obstacle, obstacle
from promalloc.scheduler.explain.removals import removals
from promalloc.scheduler.explain.suggestion import suggest
from promalloc.scheduler.filters import Filter, apply_filters
from promalloc.scheduler.job import Job, WorkerGroup
from promalloc.scheduler.outcome import NearMiss, Reason, Refusal
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import SchedulingContext
from promalloc.scheduler.search.search import search

_USUAL_INTERVAL = 15.0
_GAVE_UP = "the search ran out of its budget, so a placement may exist: ask for a simpler shape"


def explain(ground: SchedulingContext, asked: Request, jobs: list[Job], exhausted: bool) -> Refusal:
    """`never_fits` needs a finished search of the whole inventory."""
    ground = ground._replace(any_will_do=True)
    installed, budget = ground._replace(ignore_usage=True), Budget()
    never = not exhausted and not search(installed, jobs, budget) and not budget.exhausted
    found = obstacle(installed if never else ground, jobs)
    if exhausted:
        found = Obstacle(found.part, "search_exhausted", _GAVE_UP)
    steps = ground.steps(found.part)
    reasons, nearest = removals(ground.cluster, found.part.least_gpus, steps, ground.now)
    quota_usage = "; ".join(f"{counted(each.nodes, 'node')}: {each.detail}" for each in reasons[:10])
    detail = f"{'Waiting will not help' if never else 'Not now'}: {found.detail}." + (
        f" {quota_usage}." if quota_usage else ""
    )
    if found.reason:
        left = len(ground.cluster.table) - sum(each.nodes for each in reasons)
        reasons += (Reason(found.reason, left, not never, found.detail),)
    return Refusal(
        "never_fits" if never else "busy",
        detail if never else detail + _gpu_notes(ground, found, steps),
        reasons=reasons,
        nearest=nearest,
        suggestion=suggest(ground, asked, found),
        retry_after=None if never else _next_news(ground, nearest),
        search_exhausted=exhausted or budget.exhausted,
    )


def _gpu_notes(ground: SchedulingContext, found: Obstacle, steps: list[Filter]) -> str:
    """Names what keeps the suitable GPUs from this request, over the whole fleet."""
    cluster = ground.cluster
    if not found.part.request.gpu_count:
        return ""
    nodes, cards = apply_filters(cluster, [step for step in steps if not step.waiting_helps], 0)
    suitable = cards & (nodes & cluster.readiness(ground.now).ready).take(cluster.table.row_of_slot)
    by_rules = apply_filters(cluster, [step for step in steps if step.rule and step.on_gpus], 0).cards
    kept_out = np.count_nonzero(suitable & cluster.idle & ~by_rules)
    suitable &= by_rules | ~cluster.idle
    counts = [np.count_nonzero(suitable & (cluster.gpu_state == state.value)) for state in GpuState]
    words = {GpuState.FOREIGN: "in unleased use"}
    parts = [f"{counts[state]} {words.get(state, state)}" for state in GpuState if counts[state]]
    parts += [f"{kept_out} unused but kept out by a rule"] if kept_out else []
    notes = f" Suitable GPUs on ready nodes: {', '.join(parts)}." if parts else ""
    if _is_fragmented(found.part, cluster.table.count(suitable & cluster.idle)):
        notes += " That is fragmentation: enough are free, but not in this shape."
    return notes


def _is_fragmented(part: WorkerGroup, free_per_node: np.ndarray) -> bool:
    cards = part.request.whole_gpus
    if not cards or free_per_node.sum() < cards * part.members:
        return False
    room = free_per_node // cards if part.request.colocate else free_per_node >= cards
    return bool(room.sum() < part.members)


def _next_news(ground: SchedulingContext, nearest: tuple[NearMiss, ...]) -> float:
    """One scrape interval: measured use cannot change sooner."""
    cluster = ground.cluster
    intervals = (cluster.statuses[cluster.table.row_of[miss.node]].interval for miss in nearest)
    return next(filter(None, intervals), _USUAL_INTERVAL)
