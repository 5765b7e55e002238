"""Suggests a similar request that fits now."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
from msgspec.structs import asdict, replace

from promalloc.cluster.state import ClusterState
from promalloc.model.request import Group, Request
from promalloc.model.resources import Resources
from promalloc.model.units import GIB, MIB, MILLI
from promalloc.scheduler.explain.obstacle import Obstacle, most_members, most_of, with_smallest_workers
from promalloc.scheduler.filters import Filter, apply_filters
from promalloc.scheduler.job import ResolvedJob, WorkerGroup, jobs_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.budget import SEARCH_BUDGET, Budget, effort
from promalloc.scheduler.search.candidates import Candidates, SchedulingContext
from promalloc.scheduler.search.search import search

_MAX_GUESSES = 16
Asked = TypeVar("Asked", Request, Group)

_MAX_SIZES_TRIED = 3
_AMOUNT_FILTERS = {
    *("too_few_cpus", "too_little_memory", "too_little_disk"),
    *("gpus_busy", "cpus_busy", "memory_busy", "disk_full"),
}


def suggest(context: SchedulingContext, asked: Request, found: Obstacle) -> Request | None:
    """Returns the first guess that the rules allow and that a search can place, or None."""
    budget = Budget()
    for guess in islice((each for each in _guesses(context, asked, found) if each != asked), _MAX_GUESSES):
        if search(context, [job for job in _jobs(context, guess) if effort(job) <= SEARCH_BUDGET], budget):
            return guess
    return None


def _jobs(context: SchedulingContext, asked: Request) -> list[ResolvedJob]:
    table = context.cluster.table
    jobs = jobs_for(table.policy, asked, len(table))
    return [] if isinstance(jobs, Refusal) else jobs


def _guesses(context: SchedulingContext, asked: Request, found: Obstacle) -> Iterator[Request]:
    """Yields requests to try, closest first. Relaxing the job's shape comes before asking for less."""
    if found.reason:
        yield from _relaxed_shapes(asked)
    group = found.group
    if group.is_head and asked.head:
        yield from _cut_down(context, asked.head, group, lambda head: replace(asked, head=head))
        yield replace(asked, head=None)
    elif asked.total:
        yield from (
            guess for each in loosened(context.cluster, asked) for guess in _smaller_totals(context, each)
        )
    elif asked.groups:

        def with_group(changed: Group) -> Request:
            return replace(
                asked, groups=tuple(changed if each.name == group.name else each for each in asked.groups)
            )

        spec = next(each for each in asked.groups if each.name == group.name)
        yield from _cut_down(context, spec, group, with_group)
    else:
        yield from _cut_down(context, asked, group, lambda request: request)


def _relaxed_shapes(asked: Request) -> Iterator[Request]:
    """Yields the request with one constraint on its shape removed at a time."""
    if asked.total and asked.total.gpus:
        yield replace(asked, uneven=True)
    if asked.head:
        yield replace(asked, head=replace(asked.head, own_node=False))
    yield replace(asked, same=())
    yield replace(asked, spread=None)
    if asked.groups:
        yield replace(asked, colocate=True)
    yield replace(asked, mix_models=True)


def _cut_down(
    context: SchedulingContext, asked: Asked, group: WorkerGroup, whole: Callable[[Asked], Request]
) -> Iterator[Request]:
    """Yields smaller versions of one group. `whole` puts a changed group back into the request."""
    for looser in loosened(context.cluster, asked):
        for job in _jobs(context, whole(looser))[:1]:
            same_group = next(
                each for each in job.groups if (each.name, each.is_head) == (group.name, group.is_head)
            )
            yield from map(
                whole, smaller(context, looser, Candidates(context, context.capacity(job), job, same_group))
            )


def _smaller_totals(context: SchedulingContext, asked: Request) -> Iterator[Request]:
    """Yields the request with its total cut to what is free, and then to half of that."""
    for job in map(with_smallest_workers, _jobs(context, asked)[-1:]):
        candidates = Candidates(context, context.capacity(job), job, job.workers[0])
        most = {
            each.resource: min(each.total, most_of(each, candidates, job, candidates.by_model())[0])
            for each in job.portions
        }
        yield asked
        wanted = asdict(asked.total or Resources())
        for divisor in (1, 2) if all(most.values()) else ():
            cut = {
                name: max(1, amount // divisor) * (MILLI if name == "gpus" else 1)
                for name, amount in most.items()
            }
            total = Resources(
                **{
                    name: have if have == wanted[name] else rounded_down(name, have)
                    for name, have in cut.items()
                }
            )
            yield replace(asked, total=total)
            if total.gpus:
                yield replace(asked, total=total, uneven=True)


def loosened(cluster: ClusterState, asked: Asked) -> Iterator[Asked]:
    """Yields the request as it is, and then with fewer and fewer conditions on the kind of node and GPU."""
    yield asked
    if asked.min_gpu_memory:
        sizes = cluster.table.column("gpu.memory").numbers()[cluster.table.is_gpu & (cluster.share > 0)]
        for size in np.unique(sizes[sizes < asked.min_gpu_memory])[::-1][:_MAX_SIZES_TRIED]:
            yield replace(asked, min_gpu_memory=rounded_down("min_gpu_memory", int(size)))
    any_gpu = replace(asked, gpu_model=None, min_gpu_memory=None)
    if any_gpu != asked:
        yield any_gpu
    if asked.select:
        yield replace(asked, select=())
        if any_gpu != asked:
            yield replace(any_gpu, select=())
    if asked.gpus:
        slices = np.flatnonzero(cluster.table.is_slice & cluster.is_free)
        if len(slices):
            largest = cluster.table.gpus[slices[np.argmax(cluster.table.usable[slices])]]
            yield replace(any_gpu, gpus=min(asked.gpus, MILLI), gpu_model=(largest.model,))


def smaller(context: SchedulingContext, asked: Asked, candidates: Candidates) -> Iterator[Asked]:
    """Yields the request with fewer or smaller workers, starting with the version that keeps the most."""
    group, fitting = candidates.group, most_members(candidates)
    if fitting >= group.members:
        yield asked
        if group.members > 1:  # another group, or the head, may need one of its nodes
            yield replace(asked, workers=group.members - 1)
        return
    request = replace(group.request, workers=group.members)
    if request.vram:
        group = group._replace(resolved=replace(group.resolved, request=replace(request, vram=1)))
    room = _room(
        context.cluster,
        request,
        [filter_ for filter_ in context.filters(group) if filter_.reason not in _AMOUNT_FILTERS],
    )
    if not group.is_head:
        yield from _reshaped(asked, request, room)
    less, kept = _shrunk(asked, request, room)
    fewer: list[Asked] = [replace(asked, workers=fitting)] if fitting else []
    yield from fewer + less if fitting / request.workers >= kept else less + fewer


def _room(cluster: ClusterState, request: Request, filters: list[Filter]) -> dict[str, np.ndarray]:
    """Returns how much of each requested amount is free on each node that passes the filters."""
    nodes, gpus = apply_filters(cluster, filters, min(request.gpu_count, 1))
    room = {"cpus": cluster.cpus, "memory": cluster.memory}
    if request.disk:
        room["disk"] = np.nan_to_num(cluster.column("disk.free").numbers()).astype(np.int64)
    if request.whole_gpus:
        room["gpus"] = cluster.table.count(gpus & cluster.is_free) * MILLI
    elif request.gpu_count:
        name, free = ("vram", cluster.vram) if request.vram else ("gpus", cluster.share)
        room[name] = cluster.table.per_node(np.maximum, free * gpus).astype(np.int64)
    return {name: free[nodes] for name, free in room.items() if getattr(request, name)}


def _reshaped(asked: Asked, request: Request, room: dict[str, np.ndarray]) -> Iterator[Asked]:
    """Yields the request with the same number of GPUs in total, on more and smaller workers."""
    if request.whole_gpus < 2:
        return
    total = request.whole_gpus * request.workers
    for gpus in range(min(request.whole_gpus - 1, int(room["gpus"].max(initial=0)) // MILLI), 0, -1):
        if total % gpus == 0 and (room["gpus"] >= gpus * MILLI).sum() >= total // gpus:
            yield replace(asked, gpus=gpus * MILLI, workers=total // gpus)
            return


def _shrunk(asked: Asked, request: Request, room: dict[str, np.ndarray]) -> tuple[list[Asked], float]:
    """Returns the request cut down to fit the roomiest nodes, and the fraction of it that is kept."""
    if not room:
        return [], 0
    kept = np.prod([np.minimum(free / getattr(request, name), 1) for name, free in room.items()], axis=0)
    rows = best_rows([-kept], np.arange(len(kept)), request.workers)
    rows = rows[kept[rows] > 0]
    if not len(rows):
        return [], 0
    cuts = {
        name: rounded_down(name, least)
        for name, free in room.items()
        if (least := int(free[rows].min())) < getattr(request, name)
    }
    return [replace(asked, workers=len(rows), **cuts)], float(kept[rows].min()) * len(rows) / request.workers


def rounded_down(name: str, amount: int) -> int:
    """Rounds an amount down, so that it is easy to read and still fits after small changes in use."""
    steps = {"cpus": (MILLI, 100), "gpus": ()}.get(name, (GIB, MIB))
    return next((amount // step * step for step in steps if amount >= step), amount)
