"""Words and numbers for what one node lacks."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

import numpy as np
from msgspec.structs import astuple

from promalloc.cluster.columns import Column
from promalloc.cluster.gpu_states import CardState, FreeCard
from promalloc.cluster.state import Fleet
from promalloc.model.policy import Condition
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Numbers
from promalloc.model.snapshot import GpuSample
from promalloc.model.units import MIB, WHOLE, counted, exact_size, format_size

_MOST_LISTED = 4


def failed_condition(
    fleet: Fleet, row: int, condition: Condition, column: Column, keeps: Mask, suitable: Mask
) -> str:
    slots = fleet.catalog.slots(row)
    positions = np.flatnonzero(~keeps[slots] & suitable[slots]) + slots.start if column.per_gpu else [row]
    found = _listed(condition.selector.kind.show(column.value(position)) for position in positions)
    return f"{condition.field} is {found}, and must be {condition.selector.describe()}"


def installed(fleet: Fleet, row: int) -> str:
    gpus = fleet.catalog.specs[row].gpus
    models = Counter(
        "MIG " + gpu.model.rpartition("MIG ")[2] if gpu.parent else gpu.model for gpu in gpus if not gpu.split
    )
    text = "it has " + (_listed(f"{count} x {model}" for model, count in models.items()) or "no GPU")
    if any(gpu.parent for gpu in gpus):
        text += "; a worker gets one MIG slice at most, by naming its profile in gpu_model or through vram"
    if any(gpu.unified for gpu in gpus):
        text += "; a GPU with unified memory is granted only whole"
    sample = fleet.standings[row].sample
    return text + ("; its GPU driver does not answer" if sample and not sample.all_gpus_listed else "")


def card_too_small(sizes: Numbers, least: int) -> str:
    smaller = sizes[sizes < least]
    if not smaller.size:
        return "the size of its cards is unknown"
    size = int(smaller.max())
    both_ways = f"{size // MIB}MiB ({format_size(size)}, {size // 10**7 / 100:g}GB)"
    return f"its cards have up to {both_ways}; {exact_size(least)} is {-(-least // MIB)}MiB"


def cards_wanted(request: Request) -> str:
    if request.whole_cards:
        return f"fewer than {counted(request.whole_cards, 'GPU')} free"
    wanted = exact_size(request.vram) if request.vram else f"a share of {(request.gpus or 0) / WHOLE:g}"
    return f"no GPU with {wanted} free"


def cards_in_use(fleet: Fleet, row: int, request: Request, suitable: Mask) -> str:
    """Says what keeps a node's GPUs from the request. `suitable` marks those of them that it could use."""
    gpus, cards = (
        list(compress(fleet.catalog.specs[row].gpus, suitable)),
        list(compress(fleet.nodes[row].cards, suitable)),
    )
    parts = []
    if not request.whole_cards:
        share, vram = max(card.share for card in cards), max(card.vram for card in cards)
        parts.append(f"the most free on one card is {format_size(vram)}, a share of {share / WHOLE:g}")
    for state in sorted({card.state for card in cards} - {CardState.FREE, CardState.SPLIT}):
        found = [(gpu, card) for gpu, card in zip(gpus, cards, strict=True) if card.state is state]
        which = _listed((str(gpu.index) for gpu, _ in found), 8)
        readings = [fleet.reading(row, gpu.uuid) for gpu, _ in found]
        parts.append(f"{len(found)} {_story(state, [card for _, card in found], readings)} (GPU {which})")
    exclusive = [str(gpu.index) for gpu, card in zip(gpus, cards, strict=True) if card.exclusive]
    if exclusive and not request.whole_cards:
        parts.append(f"GPU {_listed(exclusive, 8)} can run only one process, in the exclusive compute mode")
    if any(gpu.memory_pool for gpu in gpus):
        parts.append("MIG slices of one GPU instance share its memory")
    if reasons := _listed(
        fleet.card_drains[gpu.uuid] or "no reason" for gpu in gpus if gpu.uuid in fleet.card_drains
    ):
        parts.append(f"cards are drained: {reasons}")
    return "; ".join(parts)


def cores(fleet: Fleet, row: int) -> str:
    reserve = fleet.catalog.machines[row].reserve_cpus
    return f"cores after a reserve of {reserve / WHOLE:g}" if reserve else "cores in all"


def ram(fleet: Fleet, row: int) -> str:
    reserve = fleet.catalog.machines[row].reserve_memory
    return f"of RAM after a reserve of {format_size(reserve)}" if reserve else "of RAM in all"


def cores_free(fleet: Fleet, row: int) -> str:
    foreign, held, _ = astuple(fleet.nodes[row].cpu_account)
    return f"cores free ({held / WHOLE:g} leased, {foreign / WHOLE:g} in unleased use)"


def ram_free(fleet: Fleet, row: int) -> str:
    foreign, held, _ = astuple(fleet.nodes[row].memory_account)
    return f"of RAM free ({format_size(held)} leased, {format_size(foreign)} in unleased use)"


def ports_free(fleet: Fleet, row: int, request: Request, open_to_user: int) -> str:
    held = fleet.nodes[row].ports_by_user.get(request.user.casefold(), 0)
    return (
        f"{counted(fleet.ports[row], 'port')} free, of which this user, who holds {held} there "
        f"and must leave as many as they hold, may take {open_to_user}"
    )


def _story(state: CardState, cards: list[FreeCard], readings: list[GpuSample]) -> str:
    if state is CardState.FOREIGN:
        users = _listed(use.user for reading in readings for use in reading.uses if use.user)
        memory = format_size(sum(card.memory.foreign for card in cards))
        return f"in unleased use, {memory}" + (f" by {users}" if users else "")
    if state is CardState.FAULTY:
        faults = _listed(fault for reading in readings for fault in reading.faults)
        return f"faulty, {faults}" if faults else "faulty"
    if state is CardState.SETTLING:
        return "settling until a scrape shows that the last job has gone"
    if state is CardState.DRAINED:
        return "drained"
    if state is CardState.UNAVAILABLE:
        return "closed to all programs by the prohibited compute mode"
    if state is CardState.HELD:
        return "held for a waiting job"
    if state is CardState.UNKNOWN:
        return "unknown, with no usable reading"
    leases = (hold.lease for card in cards for hold in card.holds if hold.lease.live)
    return f"{state} by " + _listed(f"{lease.id} of {lease.request.user}" for lease in leases)


def _listed(texts: Iterable[str], most: int = _MOST_LISTED) -> str:
    distinct = list(dict.fromkeys(texts))
    shown = ", ".join(text[:100] for text in distinct[:most])
    return f"{shown} and {len(distinct) - most} more" if len(distinct) > most else shown
