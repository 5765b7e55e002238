"""The closest request that fits now. Each guess goes through the rules and the sieve before it is offered."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from promalloc.core.fleet import Fleet
from promalloc.core.free import CardState
from promalloc.core.outcome import Refusal
from promalloc.core.policy import Policy
from promalloc.core.request import Request
from promalloc.core.sieve import Step, sift, steps_for
from promalloc.core.terms import Terms, terms_for
from promalloc.core.units import GIB, MIB, WHOLE

_MOST_SIZES_TRIED = 3
_AMOUNT_STEPS = {
    *("too_few_cpus", "too_little_memory", "too_little_disk"),
    *("gpus_busy", "cpus_busy", "memory_busy", "disk_full"),
}


def suggest(fleet: Fleet, policy: Policy, asked: Request, now: float) -> Request | None:
    for loosened in _loosened(fleet, asked):
        terms = terms_for(policy, loosened)
        if isinstance(terms, Refusal):
            continue
        for guess in _guesses(fleet, loosened, terms, now):
            if guess != asked and _fits(fleet, policy, guess, now):
                return guess
    return None


def _fits(fleet: Fleet, policy: Policy, request: Request, now: float) -> bool:
    terms = terms_for(policy, request)
    if isinstance(terms, Refusal):
        return False
    nodes = sift(fleet, steps_for(fleet, terms, now), terms.request.cards).nodes
    return int(nodes.sum()) >= request.workers


def _loosened(fleet: Fleet, asked: Request) -> Iterator[Request]:
    """Less of the same kind is closer than another kind, so the conditions go last."""
    yield asked
    if asked.min_gpu_memory:
        sizes = fleet.catalog.column("gpu.memory").numbers[fleet.catalog.is_card & (fleet.share > 0)]
        for size in np.unique(sizes[sizes < asked.min_gpu_memory])[::-1][:_MOST_SIZES_TRIED]:
            yield replace(asked, min_gpu_memory=_rounded_down("min_gpu_memory", int(size)))
    any_card = replace(asked, gpu_model=None, min_gpu_memory=None)
    if any_card != asked:
        yield any_card
    if asked.select:
        yield replace(asked, select=())
        if any_card != asked:
            yield replace(any_card, select=())
    if asked.gpus:
        slices = np.flatnonzero(fleet.catalog.is_slice & (fleet.card_state == CardState.FREE))
        if len(slices):
            largest = fleet.catalog.gpus[slices[np.argmax(fleet.catalog.usable[slices])]]
            yield replace(any_card, gpus=min(asked.gpus, WHOLE), gpu_model=(largest.model,))


def _guesses(fleet: Fleet, asked: Request, terms: Terms, now: float) -> Iterator[Request]:
    request = terms.request
    steps = steps_for(fleet, terms, now)
    fitting = int(sift(fleet, steps, request.cards).nodes.sum())
    if fitting >= request.workers:
        yield asked
        return
    if request.vram:
        steps = steps_for(fleet, replace(terms, request=replace(request, vram=1)), now)
    room = _room(fleet, request, [step for step in steps if step.reason not in _AMOUNT_STEPS])
    yield from _reshaped(asked, request, room)
    smaller, kept = _shrunk(asked, request, room)
    fewer = [replace(asked, workers=fitting)] if fitting else []
    yield from [*fewer, *smaller] if fitting / request.workers >= kept else [*smaller, *fewer]


def _room(fleet: Fleet, request: Request, steps: list[Step]) -> dict[str, np.ndarray]:
    """How much of each requested amount is free on every node that suits in all other ways."""
    nodes, cards = sift(fleet, steps, min(request.cards, 1))
    room = {"cpus": fleet.cpus, "memory": fleet.memory}
    if request.disk:
        room["disk"] = np.nan_to_num(fleet.column("disk.free").numbers).astype(np.int64)
    if request.whole_cards:
        room["gpus"] = fleet.catalog.count(cards & (fleet.card_state == CardState.FREE)) * WHOLE
    elif request.cards:
        name, free = ("vram", fleet.vram) if request.vram else ("gpus", fleet.share)
        room[name] = fleet.catalog.per_node(np.maximum, free * cards)
    return {name: free[nodes] for name, free in room.items() if getattr(request, name)}


def _reshaped(asked: Request, request: Request, room: dict[str, np.ndarray]) -> Iterator[Request]:
    """The same GPUs in all, on more and smaller workers."""
    if request.whole_cards < 2:
        return
    total = request.whole_cards * request.workers
    for cards in range(min(request.whole_cards - 1, int(room["gpus"].max(initial=0)) // WHOLE), 0, -1):
        if total % cards == 0 and (room["gpus"] >= cards * WHOLE).sum() >= total // cards:
            yield replace(asked, gpus=cards * WHOLE, workers=total // cards)
            return


def _shrunk(asked: Request, request: Request, room: dict[str, np.ndarray]) -> tuple[list[Request], float]:
    """The request cut down to the roomiest nodes, and the part of it that is kept."""
    if not room:
        return [], 0
    kept = np.prod([np.minimum(free / getattr(request, name), 1) for name, free in room.items()], axis=0)
    rows = np.argsort(-kept, kind="stable")[: request.workers]
    rows = rows[kept[rows] > 0]
    if not len(rows):
        return [], 0
    cuts = {
        name: _rounded_down(name, least)
        for name, free in room.items()
        if (least := int(free[rows].min())) < getattr(request, name)
    }
    return [replace(asked, workers=len(rows), **cuts)], float(kept[rows].min()) * len(rows) / request.workers


def _rounded_down(name: str, amount: int) -> int:
    """Round figures are easier to read, and still fit after the next scrape's small changes."""
    steps = {"cpus": (WHOLE, 100), "gpus": ()}.get(name, (GIB, MIB))
    return next((amount // step * step for step in steps if amount >= step), amount)
