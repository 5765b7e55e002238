"""The part of "free" that is about a node's cards."""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from promalloc.cluster.accounting import Account, Claim, account, by_lease, ended_since, is_warm, still_holds
from promalloc.cluster.allocations import Holding
from promalloc.cluster.attribution import belongs_to_another, card_uses, gpu_memory_by_lease, host_uses, total
from promalloc.model.hardware import GpuSpec
from promalloc.model.lease import GpuGrant, Lease
from promalloc.model.node import Machine, Standing
from promalloc.model.snapshot import ComputeMode, GpuSample, NodeSample
from promalloc.model.units import WHOLE


class CardState(IntEnum):
    FREE = 0
    LEASED = 1
    SHARED = 2
    SETTLING = 3
    FOREIGN = 4
    FAULTY = 5
    UNKNOWN = 6
    UNAVAILABLE = 7  # idle, but on a node that gets no work, or in the prohibited compute mode
    SPLIT = 8
    DRAINED = 9
    HELD = 10  # idle, and kept for a waiting job; only the jobs behind it see this

    def __str__(self) -> str:
        return self.name.lower()


# A split card counts as its slices.
COUNTED_STATES = tuple(state for state in CardState if state not in (CardState.SPLIT, CardState.HELD))


class CardHold(Struct, frozen=True, gc=False):
    lease: Lease
    grant: GpuGrant


class FreeCard(Struct, frozen=True, gc=False):
    """Only a FREE card can be granted whole."""

    state: CardState
    share: int = 0  # the largest share that fits, in thousandths
    vram: int = 0  # the largest `vram` that fits
    memory: Account = Account(0, 0, 0)
    holds: Sequence[CardHold] = ()
    unleased: int = 0  # the share that no lease holds, whether or not its memory is free
    in_foreign_use: bool = False  # by a job that is no lease's
    exclusive: bool = False  # its compute mode lets only one process run


_Counted = tuple[Sequence[Holding], Sequence[FreeCard]]


def free_cards(
    machine: Machine, standing: Standing, holdings: Sequence[Holding], before: _Counted | None = None
) -> list[FreeCard]:
    on_card: dict[str, list[CardHold]] = {}
    for held in holdings:
        for grant in held.member.gpus:
            on_card.setdefault(grant.uuid, []).append(CardHold(held.lease, grant))
    gpus = machine.spec.gpus
    grantable = {gpu.uuid for gpu in gpus if not gpu.split} if on_card or before else set()
    if gone := on_card.keys() - grantable:
        cards = _each_card(machine, standing, on_card, {})
        _block_repartitioned(gpus, cards, [on_card[uuid] for uuid in sorted(gone)], standing.sample)
        return cards
    unchanged = {}
    if (
        before
        and not any(gpu.memory_pool for gpu in gpus)
        and (touched := _touched(before[0], holdings)) < grantable
    ):
        unchanged = {at: card for at, card in enumerate(before[1]) if gpus[at].uuid not in touched}
    return _each_card(machine, standing, on_card, unchanged)


def job_memory(gpu: GpuSpec, reading: GpuSample) -> int:
    """Returns the GPU's used memory, less what helper programs such as a compositor hold.

    Helpers that hold more than a quarter of the GPU would leave a job too little, so the rest counts.
    """
    return max(0, (reading.used or 0) - min(reading.helper_memory, (gpu.usable or 0) // 4))


def pairs(holds: Sequence[CardHold]) -> list[tuple[Lease, GpuGrant]]:
    return [(hold.lease, hold.grant) for hold in holds] if holds else []


def drained(card: FreeCard) -> FreeCard:
    state = CardState.DRAINED if card.state in (CardState.FREE, CardState.FOREIGN) else card.state
    return replace(card, state=state, share=0, vram=0, unleased=0)


def _touched(before: Sequence[Holding], now: Sequence[Holding]) -> set[str]:
    """The cards of the holdings that came, went or changed."""
    differing = {id(held): held for held in before}
    for held in now:
        if differing.pop(id(held), None) is None:
            differing[id(held)] = held
    return {grant.uuid for held in differing.values() for grant in held.member.gpus}


def _each_card(
    machine: Machine, standing: Standing, on_card: dict[str, list[CardHold]], unchanged: dict[int, FreeCard]
) -> list[FreeCard]:
    """A node's cards are mostly alike and held alike, so each case is worked out once."""
    readings = standing.sample.gpus if standing.sample else {}
    cards: list[FreeCard] = []
    cases: dict[object, FreeCard] = {}
    for at, gpu in enumerate(machine.spec.gpus):
        if at in unchanged:
            cards.append(unchanged[at])
            continue
        if gpu.memory_pool:
            cards.append(_free_in_pool(gpu, machine, standing, on_card))
            continue
        holds, reading = on_card.get(gpu.uuid, ()), readings.get(gpu.uuid)
        if reading is None or reading.uses or standing.disputed_gpus:
            cards.append(_free_card(gpu, reading, machine, standing, holds))
            continue
        case: object = gpu.usable, gpu.split, gpu.unified, reading.healthy, reading.used, reading.processes
        case = case, reading.helper_memory, reading.compute_mode
        for hold in holds:
            case = case, id(hold.lease), hold.grant.share, hold.grant.vram, hold.grant.foreign_at_grant
        card = cases.get(case)
        if card is None:
            card = cases[case] = _free_card(gpu, reading, machine, standing, holds)
        elif card.holds:
            own = holds if len(holds) == len(card.holds) else _holding(holds, standing.sample)
            card = replace(card, holds=own)
        cards.append(card)
    return cards


def _holding(holds: Sequence[CardHold], sample: NodeSample | None) -> Sequence[CardHold]:
    return [hold for hold in holds if still_holds(hold.lease, sample)] if holds else ()


def _free_in_pool(
    gpu: GpuSpec, machine: Machine, standing: Standing, on_card: dict[str, list[CardHold]]
) -> FreeCard:
    """Counts MIG slices that share one GPU instance's memory as one GPU, with the leases on all of them."""
    pool = [each.uuid for each in machine.spec.gpus if each.memory_pool == gpu.memory_pool]
    holds = [hold for uuid in pool for hold in on_card.get(uuid, ())]
    known = standing.sample.gpus if standing.sample else {}
    readings = [known.get(uuid, GpuSample()) for uuid in pool]
    used = [each.used for each in readings if each.used is not None]
    reading = replace(
        known.get(gpu.uuid, GpuSample()),
        used=max(used) if len(used) == len(pool) else None,
        processes=total([each.processes for each in readings]),
        uses=tuple(use for each in readings for use in each.uses),
    )
    return _free_card(gpu, reading, machine, standing, holds)


def _free_card(
    gpu: GpuSpec, reading: GpuSample | None, machine: Machine, standing: Standing, holds: Sequence[CardHold]
) -> FreeCard:
    sample = standing.sample
    holding = _holding(holds, sample)
    if gpu.split:
        return FreeCard(CardState.SPLIT)
    if reading and reading.healthy is False:
        return FreeCard(CardState.FAULTY, holds=holding)
    if sample is None or reading is None or not _is_known(gpu, reading) or gpu.uuid in standing.disputed_gpus:
        return FreeCard(_held_state(holding) or CardState.UNKNOWN, holds=holding)

    stopped = []
    if len(holding) < len(holds):
        stopped = [hold for hold in holds if hold.lease.stopped and ended_since(hold.lease, sample)]
    usable, by_jobs = gpu.usable or 0, job_memory(gpu, reading)
    memory = _memory_account(by_jobs, reading, holding, stopped, machine, sample)
    share_left = max(0, WHOLE - sum(hold.grant.share for hold in holding))
    # A desktop's memory does not stop a whole GPU from being granted, so it does not stop two halves.
    for_shares = usable - memory.held - (memory.foreign if memory.foreign >= machine.idle_below else 0)
    share = min(share_left, ((for_shares + 1) * WHOLE - 1) // usable) if usable else 0
    memory_left = usable - memory.held - memory.foreign - ((reading.used or 0) - by_jobs)
    vram = min(memory_left, share_left * usable // WHOLE)

    if holding:
        state = _held_state(holding) or CardState.SETTLING
    elif memory.foreign < machine.idle_below and not _other_processes(reading, stopped, machine, sample):
        state = CardState.FREE
    elif any(use.lease == hold.lease.id for hold in holds for use in reading.uses if hold not in stopped):
        state = CardState.SETTLING
    else:
        state = CardState.FOREIGN
    foreign = _has_foreign_job(reading, memory, holds, machine) if holding else state is not CardState.FREE
    card = FreeCard(state, max(0, share), max(0, vram), memory, holding, share_left, foreign)
    return within_compute_mode(card, reading.compute_mode)


def within_compute_mode(card: FreeCard, mode: ComputeMode) -> FreeCard:
    """Takes away whatever the driver would not let a new process use."""
    if mode is ComputeMode.SHARED:
        return card
    if card.state is not CardState.FREE:
        return replace(card, share=0, vram=0, unleased=0, exclusive=True)
    if mode is ComputeMode.EXCLUSIVE:
        return replace(card, exclusive=True)
    return FreeCard(CardState.UNAVAILABLE, memory=card.memory)


def _has_foreign_job(
    reading: GpuSample, memory: Account, holds: Sequence[CardHold], machine: Machine
) -> bool:
    """Tells whether a leased GPU has use that is surely no lease's."""
    return memory.surely_foreign >= machine.idle_below or any(
        all(belongs_to_another(hold.lease, use) for hold in holds) for use in reading.uses
    )


def _is_known(gpu: GpuSpec, reading: GpuSample) -> bool:
    if gpu.unified:
        return bool(reading.healthy) and reading.processes is not None
    return bool(reading.healthy and gpu.usable) and reading.used is not None


def _held_state(holds: Sequence[CardHold]) -> CardState | None:
    shares = [hold.grant.share for hold in holds if hold.lease.live]
    if not shares:
        return None
    return CardState.LEASED if shares == [WHOLE] else CardState.SHARED


def _memory_account(
    used: int,
    reading: GpuSample,
    holding: Sequence[CardHold],
    stopped: Sequence[CardHold],
    machine: Machine,
    sample: NodeSample,
) -> Account:
    if not holding and not stopped:
        return account(used, ())
    credited = gpu_memory_by_lease(pairs((*holding, *stopped)), sample) if reading.uses else {}
    claims, unattributed = [], []
    for lease, grants, holds in by_lease(pairs(holding), pairs(stopped)):
        # Seen on the host but not on the GPU: whatever is on the GPU is someone else's.
        measured = credited.get(lease.id, 0 if host_uses(lease, sample) else None)
        vram, warm = sum(grant.vram for grant in grants), is_warm(lease, machine, sample)
        claims.append(Claim(vram, measured, warm, grants[0].foreign_at_grant, holds))
        unattributed += [lease] if measured is None else []
    others = (use for use in reading.uses if all(belongs_to_another(lease, use) for lease in unattributed))
    return account(used, claims, max(0, used - sum(use.memory or 0 for use in others)))


def _other_processes(
    reading: GpuSample, stopped: Sequence[CardHold], machine: Machine, sample: NodeSample
) -> bool:
    """Whether the card has a compute process that is not known to have stopped since the sample."""
    if reading.uses:
        gone = {use for lease, grant in pairs(stopped) for use in card_uses(lease, grant, sample)}
        listed = sum(use.processes for use in reading.uses)
        return max(listed, reading.processes or 0) > sum(use.processes for use in gone)
    return bool(reading.processes) and not any(
        grant.share == WHOLE and is_warm(lease, machine, sample) and not host_uses(lease, sample)
        for lease, grant in pairs(stopped)
    )


def _block_repartitioned(
    gpus: Sequence[GpuSpec],
    cards: list[FreeCard],
    on_gone_cards: Sequence[Sequence[CardHold]],
    sample: NodeSample | None,
) -> None:
    """After a card was split, joined or cut anew under a lease, none of it is free until that lease ends."""
    for on_card in on_gone_cards:
        holds, uuid = _holding(on_card, sample), on_card[0].grant.uuid
        for position, gpu in enumerate(gpus):
            if holds and not gpu.split and (gpu.parent or gpu.uuid) == (holds[0].grant.parent or uuid):
                state = _held_state(holds) or CardState.SETTLING
                cards[position] = FreeCard(state, holds=[*cards[position].holds, *holds])
