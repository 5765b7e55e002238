"""Filters out the nodes and GPUs that a worker cannot use, both for a decision and for its explanation."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from promalloc.cluster.attributes import is_fixed
from promalloc.cluster.free import MIN_FREE_MEMORY
from promalloc.cluster.memo import Memo
from promalloc.cluster.state import ClusterState
from promalloc.model.node import LABEL_PREFIX, NodeState
from promalloc.model.policy import Condition
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Selector, ValueKind
from promalloc.model.units import MILLI, counted, exact_size
from promalloc.scheduler import shortfalls
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.closures import Closure, closures, unreserved_amounts
from promalloc.scheduler.job import WorkerGroup

NOT_READY = "not_ready"
_MAX_CONSTRAINTS_KEPT = 32


class Filter(Struct, frozen=True, gc=False):
    """One test of all nodes or all GPUs, with the words that explain a failure."""

    reason: str
    keeps: Mask
    summary: Callable[[], str]  # says what the removed nodes have in common; called only for a refusal
    # Says why one row fails, with its numbers. The mask has the GPUs that passed the earlier filters.
    why: Callable[[int, Mask], str]
    waiting_helps: bool = False
    on_gpus: bool = False
    rule: str | None = None
    have: NDArray[Any] | None = None  # per node, if the filter is about an amount
    need: int | None = None
    unit: int = 1
    room: NDArray[Any] | None = None  # per GPU: breaks ties between near misses


class Feasible(NamedTuple):
    """Marks the nodes and GPUs that pass the filters. Callers must not change the masks."""

    nodes: Mask
    gpus: Mask


_suitable = Memo[Feasible]()


def filters_for(
    cluster: ClusterState, group: WorkerGroup, now: float, when_empty: bool = False
) -> list[Filter]:
    """Returns all filters for a group. The fixed ones come first, to tell "never" apart from "not now".

    With `when_empty`, the GPUs that are kept for other jobs are those that would be if nothing were running.
    """
    by_timeline = list(_timeline_filters(cluster, group, now, when_empty))
    filters = [
        _provisioning_filter(cluster, now),
        *_kind_filters(cluster, group),
        *_host_size_filters(cluster, group),
        *_rule_filters(cluster, group, fixed=True),
        *(each for each in by_timeline if not each.waiting_helps),
        *_live_filters(cluster, group, now),
        *(each for each in by_timeline if each.waiting_helps),
    ]
    return filters if group.request.gpu_count else [filter_ for filter_ in filters if not filter_.on_gpus]


def feasible_for(cluster: ClusterState, group: WorkerGroup, now: float, ignore_usage: bool) -> Feasible:
    """Returns what passes the filters. `ignore_usage` skips those that waiting would help."""
    checkpoint()
    request, filters = group.request, []
    if ignore_usage:
        filters.append(_provisioning_filter(cluster, now))
    # The filters on free cores and RAM imply those on installed ones, so these are often needless.
    if ignore_usage or request.disk:
        filters += _host_size_filters(cluster, group)
    if not ignore_usage:
        filters += _live_filters(cluster, group, now)
    if cluster.allowances or not cluster.timeline.is_empty:
        by_timeline = _timeline_filters(cluster, group, now, ignore_usage)
        filters += [each for each in by_timeline if not (ignore_usage and each.waiting_helps)]
    return _counted(cluster, _narrowed(suitable(cluster, group), filters, request), group.least_gpus)


def apply_filters(cluster: ClusterState, filters: Iterable[Filter], gpus_needed: int) -> Feasible:
    """Returns the GPUs that pass these filters, and the nodes that pass them and have enough such GPUs."""
    return _counted(cluster, _narrowed(_everything(cluster), filters), gpus_needed)


def _everything(cluster: ClusterState) -> Feasible:
    return Feasible(np.ones(len(cluster.table), np.bool_), np.ones(len(cluster.table.gpus), np.bool_))


def _narrowed(start: Feasible, filters: Iterable[Filter], request: Request | None = None) -> Feasible:
    (nodes, gpus), wants_gpus = start, request is None or request.gpu_count
    for filter_ in filters:
        if not filter_.on_gpus:
            nodes = nodes & filter_.keeps
        elif wants_gpus:
            gpus = gpus & filter_.keeps
    return Feasible(nodes, gpus)


def _counted(cluster: ClusterState, left: Feasible, gpus_needed: int) -> Feasible:
    if not gpus_needed:
        return left
    return Feasible(left.nodes & (cluster.table.count(left.gpus) >= gpus_needed), left.gpus)


def constraints_of(group: WorkerGroup) -> Hashable:
    """Returns a key that is equal for groups that suit the same nodes and GPUs, apart from their amounts."""
    request = group.request
    return (
        (
            request.select,
            group.is_head,
            group.labels_needed,
            min(request.gpu_count, 2),
            bool(request.whole_gpus),
        ),
        (request.gpu_model, request.min_gpu_memory, request.vram),
        *[rule.require for rule in group.resolved.rules if rule.require],
    )


def suitable(cluster: ClusterState, group: WorkerGroup) -> Feasible:
    """Returns the nodes and GPUs of the kind that a group needs, whatever their size and use.

    Few requests differ in this, so the result is memoized.
    """
    known, constraints = _suitable.results_of(cluster.table, _MAX_CONSTRAINTS_KEPT), constraints_of(group)
    if (found := known.get(constraints)) is None:
        filters = (*_kind_filters(cluster, group), *_rule_filters(cluster, group, fixed=True))
        found = known[constraints] = _narrowed(_everything(cluster), filters, group.request)
    return found


def open_in_time(cluster: ClusterState, group: WorkerGroup, now: float) -> Feasible:
    """Returns the suitable nodes and GPUs that the timeline leaves open, apart from cores and RAM."""
    filters = map(_closure_filter, closures(cluster, group, now))
    return _narrowed(suitable(cluster, group), filters, group.request)


def _timeline_filters(
    cluster: ClusterState, group: WorkerGroup, now: float, when_empty: bool
) -> Iterator[Filter]:
    request = group.request
    for closure in closures(cluster, group, now):
        if when_empty and closure.when_empty is not None:
            closure = closure._replace(keeps=closure.when_empty, waiting_helps=False)
        yield _closure_filter(closure)
    if cluster.timeline.reservations:
        cpus, memory = unreserved_amounts(cluster, request, now)
        if request.cpus:
            yield _amount_filter(
                "cpus_reserved", cpus, request.cpus, MILLI, True, lambda _: "cores unreserved"
            )
        yield _memory_filter("memory_reserved", cluster, group, memory, True, lambda *_: "of RAM unreserved")


def _closure_filter(closure: Closure) -> Filter:
    reason, keeps, summary, why, waiting_helps, on_gpus, _ = closure
    return Filter(reason, keeps, lambda: summary, lambda row, _: why(row), waiting_helps, on_gpus)


def _provisioning_filter(cluster: ClusterState, now: float) -> Filter:
    seen = cluster.states(now) != NodeState.PROVISIONING.value
    return Filter(
        "provisioning",
        seen,
        lambda: "no complete scrape yet",
        lambda row, _: _why_not_ready(cluster, row, now),
    )


def _why_not_ready(cluster: ClusterState, row: int, now: float) -> str:
    return cluster.reason(row, NodeState(cluster.states(now)[row]), now) or ""


def _kind_filters(cluster: ClusterState, group: WorkerGroup) -> Iterator[Filter]:
    """Yields the filters on labels, role and kind of GPU. Whatever they read must be in `constraints_of`."""
    for key, values in group.request.select:
        yield _label_filter(cluster, key, values)
    yield from _role_filters(cluster, group)
    if group.request.gpu_count:
        yield from _gpu_filters(cluster, group.request)


def _live_filters(cluster: ClusterState, group: WorkerGroup, now: float) -> list[Filter]:
    """Returns the filters whose results change with telemetry and leases."""
    ready = cluster.ready(now)
    return [
        Filter(NOT_READY, ready, lambda: "not ready", lambda row, _: _why_not_ready(cluster, row, now), True),
        *_free_filters(cluster, group),
        *_rule_filters(cluster, group, fixed=False),
    ]


def _rule_filters(cluster: ClusterState, group: WorkerGroup, fixed: bool) -> Iterator[Filter]:
    for rule in group.resolved.rules:
        for condition in rule.require:
            if is_fixed(condition.field) == fixed:
                yield _condition_filter(cluster, "rule", condition, rule.name)


def _label_filter(cluster: ClusterState, key: str, values: tuple[str, ...]) -> Filter:
    condition = Condition(LABEL_PREFIX + key, Selector(ValueKind.LITERAL, values))
    return _condition_filter(cluster, "select", condition)


def _role_filters(cluster: ClusterState, group: WorkerGroup) -> Iterator[Filter]:
    if group.is_head:
        why = "the rules give it head_eligible: false"
        yield Filter(
            "not_head_eligible", cluster.table.head_eligible, lambda: "not head-eligible", lambda *_: why
        )
    for key in group.labels_needed:
        yield _condition_filter(
            cluster, "missing_label", Condition(LABEL_PREFIX + key, Selector(ValueKind.TEXT))
        )


def _condition_filter(
    cluster: ClusterState, reason: str, condition: Condition, rule: str | None = None
) -> Filter:
    column = cluster.column(condition.field)
    keeps = column.test(condition.selector)
    by = f" (rule {rule})" if rule else ""
    return Filter(
        reason,
        keeps,
        lambda: f"{condition.field} must be {condition.selector.describe()}{by}",
        lambda row, left: shortfalls.failed_condition(cluster, row, condition, column, keeps, left) + by,
        waiting_helps=not is_fixed(condition.field),
        on_gpus=column.per_gpu,
        rule=rule,
    )


def _host_size_filters(cluster: ClusterState, group: WorkerGroup) -> Iterator[Filter]:
    """Yields the filters on the cores, RAM and disk that a node has installed."""
    table, request = cluster.table, group.request
    if cpus := request.cpus:
        yield _amount_filter(
            "too_few_cpus", table.cpus, cpus, MILLI, False, lambda row: shortfalls.cores(cluster, row)
        )
    yield _memory_filter("too_little_memory", cluster, group, table.memory, False, shortfalls.ram)
    if disk := request.disk:
        filter_ = _amount_filter("too_little_disk", table.disk, disk, 1, False, lambda row: "disk in all")
        yield replace(filter_, keeps=filter_.keeps | np.isnan(table.disk))


def _memory_filter(
    reason: str,
    cluster: ClusterState,
    group: WorkerGroup,
    have: NDArray[Any],
    waiting_helps: bool,
    what: Callable[[ClusterState, int], str],
) -> Filter:
    """Keeps the nodes with enough RAM, which may be more than the request reserves."""
    spared = ""
    if group.resolved.spares_memory and group.request.memory:
        have = (have - cluster.table.memory_for_gpus).clip(min=0)
        spared = f", less the {exact_size(MIN_FREE_MEMORY)} that a node with GPUs keeps for others"
    need = max(group.request.memory or 0, MIN_FREE_MEMORY)
    return _amount_filter(reason, have, need, 1, waiting_helps, lambda row: what(cluster, row) + spared)


def _gpu_filters(cluster: ClusterState, request: Request) -> Iterator[Filter]:
    """Yields the filters on the kind, model and size of GPUs."""
    table = cluster.table
    model = Selector(ValueKind.MODEL, request.gpu_model or ())
    # `gpus` means GPUs. A slice serves a worker that names its profile, or that asks only for memory.
    grantable = ~table.is_split if request.vram else table.is_gpu
    if request.gpu_model and request.gpu_count == 1:
        grantable = grantable | (table.is_slice & ~table.parent_models.test(model))
    if not request.whole_gpus:
        grantable = grantable & ~table.is_unified
    yield Filter(
        "too_few_gpus",
        grantable,
        lambda: f"fewer than {counted(request.gpu_count, 'GPU')} installed",
        lambda row, _: shortfalls.installed(cluster, row),
        on_gpus=True,
    )
    if request.gpu_model:
        yield _condition_filter(cluster, "gpu_model", Condition("gpu.model", model))
    for least, sizes in (
        (request.min_gpu_memory, table.column("gpu.memory").numbers()),
        (request.vram, table.usable),
    ):
        if least:
            yield _size_filter(cluster, least, sizes)


def _size_filter(cluster: ClusterState, least: int, sizes: NDArray[np.float64]) -> Filter:
    return Filter(
        "gpu_too_small",
        sizes >= least,
        lambda: f"GPUs smaller than {exact_size(least)}",
        lambda row, left: shortfalls.gpu_too_small(sizes[_slots_left(cluster, row, left)], least),
        on_gpus=True,
        room=sizes,
    )


def _slots_left(cluster: ClusterState, row: int, left: Mask) -> NDArray[np.intp]:
    slots = cluster.table.slots(row)
    found: NDArray[np.intp] = np.flatnonzero(left[slots]) + slots.start
    return found


def _free_filters(cluster: ClusterState, group: WorkerGroup) -> Iterator[Filter]:
    """Yields the filters on the GPUs, cores, RAM, disk and ports that are free."""
    request = group.request
    if request.gpu_count:
        room = cluster.vram if request.vram else cluster.share
        fits = cluster.is_free if request.whole_gpus else room >= (request.vram or request.gpus or 0)
        yield Filter(
            "gpus_busy",
            fits,
            lambda: shortfalls.gpus_wanted(request),
            lambda row, left: shortfalls.gpus_in_use(cluster, row, request, left[cluster.table.slots(row)]),
            waiting_helps=True,
            on_gpus=True,
            room=room,
        )
    if cpus := request.cpus:
        yield _amount_filter(
            "cpus_busy", cluster.cpus, cpus, MILLI, True, lambda row: shortfalls.cores_free(cluster, row)
        )
    yield _memory_filter("memory_busy", cluster, group, cluster.memory, True, shortfalls.ram_free)
    if disk := request.disk:
        yield _amount_filter(
            "disk_full", cluster.column("disk.free").numbers(), disk, 1, True, lambda row: "disk free"
        )
    ports, open_to_user = max(1, request.ports), cluster.ports_open_to(request)
    yield Filter(
        "ports_busy",
        open_to_user >= ports,
        lambda: f"fewer than {counted(ports, 'port')} free for this user",
        lambda row, _: f"{shortfalls.ports_free(cluster, row, request, open_to_user[row])}; {ports} needed",
        waiting_helps=True,
        have=open_to_user,
        need=ports,
    )


_AMOUNTS = {
    "too_few_cpus": "fewer than {} cores",
    "too_little_memory": "less than {} of RAM",
    "too_little_disk": "a disk smaller than {}",
    "cpus_busy": "fewer than {} cores free",
    "memory_busy": "less than {} of RAM free",
    "cpus_reserved": "fewer than {} cores beside the reservations",
    "memory_reserved": "less than {} of RAM beside the reservations",
    "disk_full": "less than {} of disk free",
}


def _amount_filter(
    reason: str, have: NDArray[Any], need: int, unit: int, waiting_helps: bool, what: Callable[[int], str]
) -> Filter:
    """Returns a filter that keeps the nodes that have at least `need`."""

    def needed() -> str:
        return f"{need / MILLI:g}" if unit == MILLI else exact_size(need)

    def why(row: int, _: Mask) -> str:
        had = (
            ValueKind.NUMBER.show(have[row] / MILLI)
            if unit == MILLI
            else ValueKind.SIZE.show(float(have[row]))
        )
        return f"{had} {what(row)}; {needed()} needed"

    return Filter(
        reason,
        have >= need,
        lambda: _AMOUNTS[reason].format(needed()),
        why,
        waiting_helps,
        have=have,
        need=need,
        unit=unit,
    )
