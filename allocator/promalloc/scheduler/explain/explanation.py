"""Builds a refusal: whether waiting can help, what is in the way, and what would fit instead."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.node_table import Positions
from promalloc.cluster.state import USUAL_INTERVAL, ClusterState
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.selectors import Mask
from promalloc.model.units import counted
from promalloc.scheduler.explain.obstacle import Obstacle, obstacle
from promalloc.scheduler.explain.suggestion import suggest
from promalloc.scheduler.filters import NOT_READY, Filter, apply_filters
from promalloc.scheduler.job import ResolvedJob, WorkerGroup
from promalloc.scheduler.outcome import NearMiss, Reason, Refusal
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.budget import Budget
from promalloc.scheduler.search.candidates import SchedulingContext
from promalloc.scheduler.search.search import search

_GAVE_UP = "the search ran out of its budget, so a placement may exist: ask for a simpler shape"
MAX_NEAR_MISSES = 8


def explain(context: SchedulingContext, asked: Request, jobs: list[ResolvedJob], exhausted: bool) -> Refusal:
    """Returns the refusal for a request whose search failed. `exhausted` says that it ran out of budget.

    The code is `never_fits` only if a second search, of everything that is installed, finishes and finds
    nothing.
    """
    context = context._replace(feasibility_only=True)
    installed, budget = context._replace(ignore_usage=True), Budget()
    never = not exhausted and not search(installed, jobs, budget) and not budget.exhausted
    found = obstacle(installed if never else context, jobs)
    if exhausted:
        found = Obstacle(found.group, "search_exhausted", _GAVE_UP)
    filters = context.filters(found.group)
    reasons, nearest = removals(context.cluster, found.group.least_gpus, filters, context.now)
    counts = "; ".join(f"{counted(each.nodes, 'node')}: {each.detail}" for each in reasons[:10])
    detail = f"{'Waiting will not help' if never else 'Not now'}: {found.detail}." + (
        f" {counts}." if counts else ""
    )
    if found.reason:
        left = len(context.cluster.table) - sum(each.nodes for each in reasons)
        reasons += (Reason(found.reason, left, not never, found.detail),)
    return Refusal(
        "never_fits" if never else "busy",
        detail if never else detail + _gpu_notes(context, found, filters),
        reasons=reasons,
        nearest=nearest,
        suggestion=suggest(context, asked, found),
        retry_after=None if never else _retry_after(context, nearest),
        search_exhausted=exhausted or budget.exhausted,
    )


def _gpu_notes(context: SchedulingContext, found: Obstacle, filters: list[Filter]) -> str:
    """Returns a sentence that counts the suitable GPUs of the whole cluster by state."""
    cluster = context.cluster
    if not found.group.request.gpu_count:
        return ""
    nodes, gpus = apply_filters(cluster, [filter_ for filter_ in filters if not filter_.waiting_helps], 0)
    suitable = gpus & (nodes & cluster.ready(context.now)).take(cluster.table.row_of_slot)
    by_rules = apply_filters(
        cluster, [filter_ for filter_ in filters if filter_.rule and filter_.on_gpus], 0
    ).gpus
    kept_out = np.count_nonzero(suitable & cluster.is_free & ~by_rules)
    suitable &= by_rules | ~cluster.is_free
    counts = [np.count_nonzero(suitable & (cluster.gpu_state == state.value)) for state in GpuState]
    words = {GpuState.FOREIGN: "in unleased use"}
    parts = [f"{counts[state]} {words.get(state, state)}" for state in GpuState if counts[state]]
    parts += [f"{kept_out} unused but kept out by a rule"] if kept_out else []
    notes = f" Suitable GPUs on ready nodes: {', '.join(parts)}." if parts else ""
    if _is_fragmented(found.group, cluster.table.count(suitable & cluster.is_free)):
        notes += " That is fragmentation: enough are free, but not in this shape."
    return notes


def _is_fragmented(group: WorkerGroup, free_per_node: np.ndarray) -> bool:
    """Tells whether enough GPUs are free in total, but too few of them on the same nodes."""
    gpus = group.request.whole_gpus
    if not gpus or free_per_node.sum() < gpus * group.members:
        return False
    room = free_per_node // gpus if group.request.colocate else free_per_node >= gpus
    return bool(room.sum() < group.members)


def _retry_after(context: SchedulingContext, nearest: tuple[NearMiss, ...]) -> float:
    """Returns one scrape interval, since measured use cannot change sooner."""
    cluster = context.cluster
    intervals = (cluster.statuses[cluster.table.row_of[miss.node]].interval for miss in nearest)
    return next(filter(None, intervals), USUAL_INTERVAL)


class _Removal(NamedTuple):
    """The nodes that one filter removed."""

    filter_: Filter
    rows: Positions
    nearest: Positions
    have: NDArray[Any] | None
    need: int | None
    suitable: Mask  # the GPUs that passed the earlier filters


def removals(
    cluster: ClusterState, gpus_needed: int, filters: list[Filter], now: float
) -> tuple[tuple[Reason, ...], tuple[NearMiss, ...]]:
    """Returns how many nodes each filter removed, and the nodes that came closest to passing."""
    found = list(_removals(cluster, gpus_needed, filters, now))
    reasons = (
        Reason(filter_.reason, len(rows), filter_.waiting_helps, filter_.summary(), filter_.rule)
        for filter_, rows, *_ in found
    )
    return tuple(reasons), _nearest(cluster, found)


def _removals(
    cluster: ClusterState, gpus_needed: int, filters: list[Filter], now: float
) -> Iterator[_Removal]:
    """Yields the nodes that each filter removes. A node counts only for the first filter that it fails."""
    left = np.ones(len(cluster.table), dtype=np.bool_)
    gpus = np.ones(len(cluster.table.gpus), dtype=np.bool_)
    for filter_ in filters:
        keeps, have, need, suitable = filter_.keeps, filter_.have, filter_.need, gpus
        if filter_.on_gpus:
            gpus = gpus & filter_.keeps
            have, need = cluster.table.count(gpus), gpus_needed
            keeps = have >= need
        rows = np.flatnonzero(left & ~keeps)
        left &= keeps
        if not len(rows):
            continue
        if filter_.reason == NOT_READY:
            states = cluster.states(now)[rows]
            for code in np.unique(states):
                state = str(NodeState(code))
                alike = rows[states == code]
                yield _Removal(
                    replace(filter_, reason=state, summary=state.__str__), alike, alike, None, None, suitable
                )
        else:
            yield _Removal(
                filter_,
                rows,
                _nearest_rows(cluster, rows, have, filter_.room, suitable),
                have,
                need,
                suitable,
            )


def _nearest_rows(
    cluster: ClusterState,
    rows: Positions,
    have: NDArray[Any] | None,
    room: NDArray[Any] | None,
    suitable: Mask,
) -> Positions:
    """Returns the rows that have most of what is needed, and among equals those with the roomiest GPU."""
    if have is None:
        return rows
    shortfall = -np.fmax(have, -1)
    nearest = best_rows([shortfall], rows, MAX_NEAR_MISSES)
    if room is None:
        return nearest
    rows = rows[shortfall[rows] <= shortfall[nearest[-1]]]
    slots, own = cluster.table.layout.grid(rows)
    roomiest = np.zeros(len(shortfall))
    roomiest[rows] = np.fmax.reduce(room[slots] * (suitable[slots] & own), initial=0)
    return best_rows([shortfall, -roomiest], rows, MAX_NEAR_MISSES)


def _nearest(cluster: ClusterState, removals: list[_Removal]) -> tuple[NearMiss, ...]:
    """Picks the near misses. Later filters come first, and every filter gets one before any gets two."""
    spare, misses = max(0, MAX_NEAR_MISSES - len(removals)), []
    for removal in reversed(removals[-MAX_NEAR_MISSES:]):
        rows = removal.nearest[: spare + 1].tolist()
        spare -= len(rows) - 1
        misses += [_near_miss(cluster, removal, row) for row in rows]
    return tuple(misses)


def _near_miss(cluster: ClusterState, removal: _Removal, row: int) -> NearMiss:
    filter_, detail = removal.filter_, removal.filter_.why(row, removal.suitable)
    have = need = None
    if removal.have is not None and removal.need is not None:
        have, need = (_plain(amount / filter_.unit) for amount in (removal.have[row], removal.need))
        if filter_.on_gpus:
            detail = f"{have} of the {counted(removal.need, 'GPU')} needed: {detail}"
    return NearMiss(
        cluster.table.specs[row].name, filter_.reason, filter_.waiting_helps, detail, have, need, filter_.rule
    )


def _plain(amount: float) -> float | None:
    """Converts a NumPy number for JSON: NaN becomes None, and a whole number an int."""
    if np.isnan(amount):
        return None
    return int(amount) if float(amount).is_integer() else float(amount)
