"""The one definition of "free". Unknown is never free."""

from collections.abc import Container, Sequence

from msgspec import Struct

from promalloc.core.accounting import Account, Claim, account
from promalloc.core.attribution import host_uses, total
from promalloc.core.cards import FreeCard, drained, free_cards
from promalloc.core.claims import by_lease, ended_since, is_warm, still_holds, that_matter
from promalloc.core.holdings import Holding
from promalloc.core.node import Machine, Standing
from promalloc.core.snapshot import NodeSample
from promalloc.core.units import WHOLE


class FreeNode(Struct, frozen=True, gc=False):
    cpus: int
    memory: int
    cpu_account: Account
    memory_account: Account
    cards: list[FreeCard]
    ports_taken: set[int]
    holdings: Sequence[Holding]


def free(
    machine: Machine,
    standing: Standing,
    holdings: Sequence[Holding],
    drained_cards: Container[str],
    before: FreeNode | None = None,
) -> FreeNode:
    """`before` is the node as counted when all but the holdings were as they are now. It only saves work."""
    sample = standing.sample
    holdings = that_matter(holdings, sample)
    cards = free_cards(machine, standing, holdings, (before.holdings, before.cards) if before else None)
    for at, gpu in enumerate(machine.spec.gpus if drained_cards else ()):
        if (gpu.parent or gpu.uuid) in drained_cards:
            cards[at] = drained(cards[at])
    ports = {port for held in holdings if still_holds(held.lease, sample) for port in held.member.ports}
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


def _host_accounts(
    machine: Machine, sample: NodeSample, holdings: Sequence[Holding]
) -> tuple[Account, Account]:
    cpu_claims, memory_claims, cpus_granted = [], [], 0
    live, stopped = [], []
    for held in holdings:
        if held.lease.live:
            live.append((held.lease, held.member))
        elif held.lease.stopped and ended_since(held.lease, sample):
            stopped.append((held.lease, held.member))
    for lease, members, holds in by_lease(live, stopped):
        warm, first, cpus, memory = is_warm(lease, machine, sample), members[0], None, None
        if uses := host_uses(lease, sample):
            cpus, memory = total([use.cpus for use in uses]), total([use.memory for use in uses])
        cores = ram = 0
        for member in members:
            cores, ram = cores + member.cpus, ram + member.memory
        cpu_claims.append(Claim(cores, cpus, warm, first.foreign_cpus_at_grant, holds))
        memory_claims.append(Claim(ram, memory, warm, first.foreign_memory_at_grant, holds))
        cpus_granted += cores * holds
    cpu = account(sample.cpus_used, cpu_claims)
    # CPU is shared in time, so a lease counts only its grant, and less than a core of other use is noise.
    cpu = Account(cpu.foreign if cpu.foreign >= WHOLE else 0, cpus_granted, cpu.surely_foreign)
    return cpu, account(sample.memory_used, memory_claims)
