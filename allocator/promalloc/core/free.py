"""The one definition of "free". Unknown is never free."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

from promalloc.core.accounting import Account, Claim, account
from promalloc.core.attribution import card_uses, host_uses, total
from promalloc.core.hardware import GpuSpec
from promalloc.core.holdings import Holding
from promalloc.core.lease import GpuGrant, Lease
from promalloc.core.node import Machine, Standing
from promalloc.core.snapshot import GpuSample, NodeSample
from promalloc.core.units import WHOLE

T = TypeVar("T")


class CardState(IntEnum):
    FREE = 0
    LEASED = 1
    SHARED = 2
    SETTLING = 3
    FOREIGN = 4
    FAULTY = 5
    UNKNOWN = 6
    UNAVAILABLE = 7  # idle, on a node that gets no work
    SPLIT = 8

    def __str__(self) -> str:
        return self.name.lower()


class CardHold(NamedTuple):
    lease: Lease
    grant: GpuGrant


class FreeCard(NamedTuple):
    """Only a FREE card can be granted whole."""

    state: CardState
    share: int = 0  # the largest share that fits, in thousandths
    vram: int = 0  # the largest `vram` that fits
    memory: Account = Account(0, 0, 0)
    holds: Sequence[CardHold] = ()
    unleased: int = 0  # the share that no lease holds, whether or not its memory is free


class FreeNode(NamedTuple):
    cpus: int
    memory: int
    cpu_account: Account
    memory_account: Account
    cards: list[FreeCard]
    ports_taken: set[int]
    holdings: Sequence[Holding]


def free(machine: Machine, standing: Standing, holdings: Sequence[Holding]) -> FreeNode:
    sample = standing.sample
    on_card: dict[str, list[CardHold]] = defaultdict(list)
    for lease, member in holdings:
        for grant in member.gpus:
            on_card[grant.uuid].append(CardHold(lease, grant))
    cards = [_free_card(gpu, machine, standing, on_card.get(gpu.uuid, ())) for gpu in machine.spec.gpus]
    if on_card:
        _block_repartitioned(machine.spec.gpus, cards, on_card, sample)
    ports = {port for lease, member in holdings if _still_holds(lease, sample) for port in member.ports}
    if sample is None:
        return FreeNode(0, 0, Account(0, 0, 0), Account(0, 0, 0), cards, ports, holdings)
    ports |= sample.listening
    cpus, memory = _host_accounts(machine, sample, holdings)
    return FreeNode(
        max(0, machine.cpus - cpus.foreign - cpus.held),
        max(0, machine.memory - memory.foreign - memory.held),
        cpus,
        memory,
        cards,
        ports,
        holdings,
    )


def ended_since(lease: Lease, sample: NodeSample | None) -> bool:
    """The lease has ended, and no sample shows what it left behind."""
    return lease.ended_at is not None and (sample is None or sample.taken_at <= lease.ended_at)


def _still_holds(lease: Lease, sample: NodeSample | None) -> bool:
    # Ending a lease stops no process, so its cards and ports stay held until a later sample has been taken.
    return lease.live or (ended_since(lease, sample) and not lease.stopped)


def _is_warm(lease: Lease, machine: Machine, sample: NodeSample) -> bool:
    return sample.taken_at >= lease.granted_at + machine.warm_up


def _by_lease(
    holding: Sequence[tuple[Lease, T]], stopped: Sequence[tuple[Lease, T]]
) -> Iterable[tuple[Lease, list[T], bool]]:
    """Use is measured per lease, so its members in one place make one claim. True if it still holds."""
    claims: dict[str, tuple[Lease, list[T], bool]] = {}
    for holds, pairs in ((True, holding), (False, stopped)):
        for lease, granted in pairs:
            _, grants, counted_as = claims.setdefault(lease.id, (lease, [], holds))
            if counted_as == holds:
                grants.append(granted)
    return claims.values()


def _host_accounts(
    machine: Machine, sample: NodeSample, holdings: Sequence[Holding]
) -> tuple[Account, Account]:
    cpu_claims, memory_claims, cpus_granted = [], [], 0
    live = [held for held in holdings if held.lease.live]
    stopped = [held for held in holdings if held.lease.stopped and ended_since(held.lease, sample)]
    for lease, members, holds in _by_lease(live, stopped):
        uses, warm, first = host_uses(lease, sample), _is_warm(lease, machine, sample), members[0]
        cpus, memory = total([use.cpus for use in uses]), total([use.memory for use in uses])
        cores, ram = sum(member.cpus for member in members), sum(member.memory for member in members)
        cpu_claims.append(Claim(cores, cpus, warm, first.foreign_cpus_at_grant, holds))
        memory_claims.append(Claim(ram, memory, warm, first.foreign_memory_at_grant, holds))
        cpus_granted += cores * holds
    cpu = account(sample.cpus_used, cpu_claims)
    # CPU is shared in time, so a lease counts only its grant, and less than a core of other use is noise.
    cpu = Account(cpu.foreign if cpu.foreign >= WHOLE else 0, cpus_granted, cpu.surely_foreign)
    return cpu, account(sample.memory_used, memory_claims)


def _free_card(gpu: GpuSpec, machine: Machine, standing: Standing, holds: Sequence[CardHold]) -> FreeCard:
    sample = standing.sample
    reading = sample.gpus.get(gpu.uuid) if sample else None
    holding = [hold for hold in holds if _still_holds(hold.lease, sample)]
    if gpu.split:
        return FreeCard(CardState.SPLIT)
    if reading and reading.healthy is False:
        return FreeCard(CardState.FAULTY, holds=holding)
    if sample is None or reading is None or not _is_known(gpu, reading) or gpu.uuid in standing.disputed_gpus:
        return FreeCard(_held_state(holding) or CardState.UNKNOWN, holds=holding)

    usable, used = gpu.usable or 0, reading.used or 0
    stopped = [hold for hold in holds if hold.lease.stopped and ended_since(hold.lease, sample)]
    claims = _by_lease(holding, stopped) if holds else ()
    memory = account(used, [_card_claim(*claim, machine, sample) for claim in claims])
    share_left = max(0, WHOLE - sum(hold.grant.share for hold in holding))
    memory_left = usable - memory.foreign - memory.held
    # A desktop's few MiB do not stop a whole card from being granted, so they do not stop two halves.
    noise = memory.foreign if memory.foreign < machine.idle_below else 0
    share = min(share_left, ((memory_left + noise + 1) * WHOLE - 1) // usable) if usable else 0
    vram = min(memory_left, share_left * usable // WHOLE)

    if holding:
        state = _held_state(holding) or CardState.SETTLING
    elif memory.foreign < machine.idle_below and not _other_processes(reading, stopped, machine, sample):
        state = CardState.FREE
    elif any(use.lease == hold.lease.id for hold in holds for use in reading.uses if hold not in stopped):
        state = CardState.SETTLING
    else:
        state = CardState.FOREIGN
    return FreeCard(state, max(0, share), max(0, vram), memory, holding, share_left)


def _is_known(gpu: GpuSpec, reading: GpuSample) -> bool:
    if gpu.unified:
        return bool(reading.healthy) and reading.processes is not None
    return bool(reading.healthy and gpu.usable) and reading.used is not None


def _held_state(holds: Sequence[CardHold]) -> CardState | None:
    shares = [hold.grant.share for hold in holds if hold.lease.live]
    if not shares:
        return None
    return CardState.LEASED if shares == [WHOLE] else CardState.SHARED


def _card_claim(
    lease: Lease, grants: list[GpuGrant], holds: bool, machine: Machine, sample: NodeSample
) -> Claim:
    if uses := card_uses(lease, grants[0], sample):
        measured = total([use.memory for use in uses])
    else:
        # Seen on the host but not on the card: whatever is on the card is someone else's.
        measured = 0 if host_uses(lease, sample) else None
    vram = sum(grant.vram for grant in grants)
    return Claim(vram, measured, _is_warm(lease, machine, sample), grants[0].foreign_at_grant, holds)


def _other_processes(
    reading: GpuSample, stopped: Sequence[CardHold], machine: Machine, sample: NodeSample
) -> bool:
    """Whether the card has a compute process that is not known to have stopped since the sample."""
    if reading.uses:
        gone = {use for lease, grant in stopped for use in card_uses(lease, grant, sample)}
        listed = sum(use.processes for use in reading.uses)
        return max(listed, reading.processes or 0) > sum(use.processes for use in gone)
    return bool(reading.processes) and not any(
        grant.share == WHOLE and _is_warm(lease, machine, sample) and not host_uses(lease, sample)
        for lease, grant in stopped
    )


def _block_repartitioned(
    gpus: Sequence[GpuSpec],
    cards: list[FreeCard],
    on_card: dict[str, list[CardHold]],
    sample: NodeSample | None,
) -> None:
    """After a card was split, joined or cut anew under a lease, none of it is free until that lease ends."""
    grantable = {gpu.uuid for gpu in gpus if not gpu.split}
    for uuid in on_card.keys() - grantable:
        holds = [hold for hold in on_card[uuid] if _still_holds(hold.lease, sample)]
        for position, gpu in enumerate(gpus):
            if holds and not gpu.split and (gpu.parent or gpu.uuid) == (holds[0].grant.parent or uuid):
                state = _held_state(holds) or CardState.SETTLING
                cards[position] = FreeCard(state, holds=[*cards[position].holds, *holds])
