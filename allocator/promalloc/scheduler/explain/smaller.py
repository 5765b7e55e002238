"""Guesses at a smaller or looser form of one group, from what is free."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.state import ClusterState
from promalloc.model.request import Group, Request
from promalloc.model.units import GIB, MIB, MILLI
from promalloc.scheduler.explain.obstacle import most_members
from promalloc.scheduler.filters import Filter, apply_filters
from promalloc.scheduler.scoring import best_rows
from promalloc.scheduler.search.candidates import Candidates, SchedulingContext

Asked = TypeVar("Asked", Request, Group)

_MAX_SIZES_TRIED = 3
_AMOUNT_STEPS = {
    *("too_few_cpus", "too_little_memory", "too_little_disk"),
    *("gpus_busy", "cpus_busy", "memory_busy", "disk_full"),
}


def loosened(cluster: ClusterState, asked: Asked) -> Iterator[Asked]:
    """Less of the same kind is closer than another kind, so the conditions go last."""
    yield asked
    if asked.min_gpu_memory:
        sizes = cluster.table.column("gpu.memory").numbers[cluster.table.is_gpu & (cluster.share > 0)]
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
        slices = np.flatnonzero(cluster.table.is_slice & cluster.idle)
        if len(slices):
            largest = cluster.table.gpus[slices[np.argmax(cluster.table.usable[slices])]]
            yield replace(any_gpu, gpus=min(asked.gpus, MILLI), gpu_model=(largest.model,))


def smaller(ground: SchedulingContext, asked: Asked, prospects: Candidates) -> Iterator[Asked]:
    part, fitting = prospects.part, most_members(prospects)
    if fitting >= part.members:
        yield asked
        if part.members > 1:  # another group, or the head, may need one of its nodes
            yield replace(asked, workers=part.members - 1)
        return
    request = replace(part.request, workers=part.members)
    if request.vram:
        part = part._replace(terms=replace(part.terms, request=replace(request, vram=1)))
    room = _room(
        ground.cluster, request, [step for step in ground.steps(part) if step.reason not in _AMOUNT_STEPS]
    )
    if not part.is_head:
        yield from _reshaped(asked, request, room)
    less, kept = _shrunk(asked, request, room)
    fewer: list[Asked] = [replace(asked, workers=fitting)] if fitting else []
    yield from fewer + less if fitting / request.workers >= kept else less + fewer


def _room(cluster: ClusterState, request: Request, steps: list[Filter]) -> dict[str, np.ndarray]:
    """How much of each requested amount is free on every node that suits in all other ways."""
    nodes, cards = apply_filters(cluster, steps, min(request.gpu_count, 1))
    room = {"cpus": cluster.cpus, "memory": cluster.memory}
    if request.disk:
        room["disk"] = np.nan_to_num(cluster.column("disk.free").numbers).astype(np.int64)
    if request.whole_gpus:
        room["gpus"] = cluster.table.count(cards & cluster.idle) * MILLI
    elif request.gpu_count:
        name, free = ("vram", cluster.vram) if request.vram else ("gpus", cluster.share)
        room[name] = cluster.table.per_node(np.maximum, free * cards).astype(np.int64)
    return {name: free[nodes] for name, free in room.items() if getattr(request, name)}


def _reshaped(asked: Asked, request: Request, room: dict[str, np.ndarray]) -> Iterator[Asked]:
    """The same GPUs in all, on more and smaller workers."""
    if request.whole_gpus < 2:
        return
    total = request.whole_gpus * request.workers
    for cards in range(min(request.whole_gpus - 1, int(room["gpus"].max(initial=0)) // MILLI), 0, -1):
        if total % cards == 0 and (room["gpus"] >= cards * MILLI).sum() >= total // cards:
            yield replace(asked, gpus=cards * MILLI, workers=total // cards)
            return


def _shrunk(asked: Asked, request: Request, room: dict[str, np.ndarray]) -> tuple[list[Asked], float]:
    """The request cut down to the roomiest nodes, and the part of it that is kept."""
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
    """Round figures are easier to read, and still fit after the next scrape's small changes."""
    steps = {"cpus": (MILLI, 100), "gpus": ()}.get(name, (GIB, MIB))
    return next((amount // step * step for step in steps if amount >= step), amount)
