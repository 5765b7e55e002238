"""Defines what is free on a node. Anything that is unknown is not free."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from itertools import count

from msgspec import Struct

from promalloc.cluster.accounting import (
    Account,
    Claim,
    account,
    by_lease,
    ended_since,
    is_warm,
    relevant_allocations,
    still_holds,
)
from promalloc.cluster.allocations import Allocation
from promalloc.cluster.attribution import host_uses, may_be_holder, total
from promalloc.cluster.gpu_states import FreeGpu, drained, free_gpus
from promalloc.cluster.kept_gpus import kept_positions
from promalloc.model.lease import Lease
from promalloc.model.node import NodeConfig, NodeStatus
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import GIB, MILLI

# A process needs some RAM even if its request names none.
MIN_FREE_MEMORY = GIB


class FreeNode(Struct, frozen=True, gc=False):
    """What is free on one node, and the accounts behind it."""

    cpus: int
    memory: int
    cpu_account: Account
    memory_account: Account
    gpus: list[FreeGpu]
    ports_taken: set[int]
    allocations: Sequence[Allocation]
    ports_by_user: Mapping[str, int] = {}  # the names are in lower case
    first_unopened_gpu: int | None = None  # None where there is no sample
    in_reservations: tuple[int, int] = (0, 0)  # the cores and RAM that jobs in reservations hold
    kept_gpus: Collection[int] = ()  # the positions of the GPUs that are now kept for certain jobs


NOTHING_FREE = FreeNode(0, 0, Account(0, 0, 0), Account(0, 0, 0), [], set(), ())


def free(
    config: NodeConfig,
    status: NodeStatus,
    allocations: Sequence[Allocation],
    drained_gpus: Container[str],
    before: FreeNode | None = None,
) -> FreeNode:
    """Returns what is free on a node, given its last sample and its allocations.

    `before` only saves work. It is an earlier result for which everything but the allocations was the same.
    """
    sample = status.sample
    allocations = relevant_allocations(allocations, sample)
    gpus = free_gpus(config, status, allocations, (before.allocations, before.gpus) if before else None)
    for at, gpu in enumerate(config.spec.gpus if drained_gpus else ()):
        if (gpu.parent or gpu.uuid) in drained_gpus:
            gpus[at] = drained(gpus[at])
    holding = [held for held in allocations if still_holds(held.lease, sample)]
    ports, by_user = {port for held in holding for port in held.member.ports}, _count_ports(holding)
    if sample is None:
        return FreeNode(0, 0, Account(0, 0, 0), Account(0, 0, 0), gpus, ports, allocations, by_user)
    ports |= sample.listening
    cpus, memory = _host_accounts(config, sample, allocations)
    inside = [held.member for held in holding if held.lease.request.reservation and held.lease.live]
    return FreeNode(
        max(0, config.cpus - cpus.foreign - cpus.held),
        max(0, config.memory - memory.foreign - memory.held),
        cpus,
        memory,
        gpus,
        ports,
        allocations,
        by_user,
        before.first_unopened_gpu if before else _first_unopened_gpu(config, sample),
        (sum(each.cpus for each in inside), sum(each.memory for each in inside)) if inside else (0, 0),
        kept_positions(config.kept_gpus, gpus) if config.kept_gpus else (),
    )


def _count_ports(allocations: Iterable[Allocation]) -> Mapping[str, int]:
    """Counts the leased ports by user."""
    counts = Counter[str]()
    for held in allocations:
        counts[held.lease.request.user.casefold()] += len(held.member.ports)
    return counts


def _first_unopened_gpu(config: NodeConfig, sample: NodeSample) -> int:
    """Returns the lowest index at which no GPU can be opened, whether or not one is listed there."""
    opened = {gpu.index for gpu in config.spec.gpus if can_be_opened(sample.gpus.get(gpu.uuid))}
    return next(index for index in count() if index not in opened)


def can_be_opened(reading: GpuSample | None) -> bool:
    """Tells whether a GPU answers the driver, which a faulty one may still do."""
    return reading is not None and (
        bool(reading.healthy) or (reading.used, reading.processes) != (None, None)
    )


def _host_accounts(
    config: NodeConfig, sample: NodeSample, allocations: Sequence[Allocation]
) -> tuple[Account, Account]:
    """Returns the node's accounts of CPU and of RAM."""
    cpu_claims, memory_claims, cpus_granted = [], [], 0
    live, stopped, unattributed = [], [], []
    for held in allocations:
        if held.lease.live:
            live.append((held.lease, held.member))
        elif held.lease.stopped and ended_since(held.lease, sample):
            stopped.append((held.lease, held.member))
    for lease, members, holds in by_lease(live, stopped):
        warm, first, cpus, memory = is_warm(lease, config, sample), members[0], None, None
        if uses := host_uses(lease, sample):
            cpus, memory = total([use.cpus for use in uses]), total([use.memory for use in uses])
        else:
            unattributed.append(lease)
        cores = ram = 0
        for member in members:
            cores, ram = cores + member.cpus, ram + member.memory
        cpu_claims.append(Claim(cores, cpus, warm, first.foreign_cpus_at_grant, holds))
        memory_claims.append(Claim(ram, memory, warm, first.foreign_memory_at_grant, holds))
        cpus_granted += cores * holds
    own_cpus, own_memory = _untagged_use_of(unattributed, sample)
    cpu = account(sample.cpus_used, cpu_claims, own_cpus)
    # CPU is shared in time, so a lease counts only its grant, and less than a core of other use is noise.
    cpu = Account(cpu.foreign if cpu.foreign >= MILLI else 0, cpus_granted, cpu.surely_foreign)
    return cpu, account(sample.memory_used, memory_claims, own_memory)


def _untagged_use_of(leases: Sequence[Lease], sample: NodeSample) -> tuple[int | None, int | None]:
    """Returns the untagged CPU and RAM that may be these leases', or None where that is unknown."""
    if not leases or not sample.untagged:
        return None, None
    own = [use for user, use in sample.untagged.items() if any(may_be_holder(each, user) for each in leases)]
    return (total([use.cpus for use in own]), total([use.memory for use in own])) if own else (0, 0)
