"""A node as it would be once some leases have ended, or with a hold set aside.

The first is only for planning, and the second only ever takes away, so neither can cause a grant that
`free` would not allow.
"""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from promalloc.cluster.free import MIN_FREE_MEMORY, FreeNode, count_ports
from promalloc.cluster.gpu_states import FreeGpu, GpuState, within_compute_mode
from promalloc.model.hardware import GpuSpec
from promalloc.model.lease import Member
from promalloc.model.node import NodeConfig, NodeStatus
from promalloc.model.units import MILLI

_HELD_BY_LEASES = (GpuState.LEASED, GpuState.SHARED, GpuState.SETTLING)


def vacated(config: NodeConfig, status: NodeStatus, node: FreeNode, leaving: Container[str]) -> FreeNode:
    """Leases that have ended count as settled. Use that is surely someone else's stays."""
    allocations = [held for held in node.allocations if held.lease.live and held.lease.id not in leaving]
    staying, readings = [held.member for held in allocations], status.sample.gpus if status.sample else {}
    cpus, memory = node.cpus, node.memory
    if len(staying) < sum(held.lease.live for held in node.allocations):
        foreign_cpus = min(node.cpu_account.foreign, node.cpu_account.surely_foreign)
        cpus = max(cpus, config.cpus - foreign_cpus - sum(member.cpus for member in staying))
        taken = node.memory_account.surely_foreign + sum(member.memory for member in staying)
        memory = max(memory, config.memory - taken)
    given_up = {port for held in node.allocations for port in held.member.ports}
    given_up -= {port for member in staying for port in member.ports}
    free_gpus = [
        within_compute_mode(
            _vacated_gpu(gpu, free_gpu, leaving, config.idle_below), readings[gpu.uuid].compute_mode
        )
        if _is_usable(gpu, free_gpu, status)
        else free_gpu
        for gpu, free_gpu in zip(config.spec.gpus, node.gpus, strict=True)
    ]
    ports, by_user = node.ports_taken - given_up, count_ports(allocations)
    return replace(node, cpus=cpus, memory=memory, gpus=free_gpus, ports_taken=ports, ports_by_user=by_user)


def withheld(
    config: NodeConfig, status: NodeStatus, node: FreeNode, members: Sequence[Member], starts_by: float | None
) -> FreeNode:
    """Others get what is free now and will still be spare when the members start."""
    whole = {gpu.uuid for member in members for gpu in member.gpus if gpu.share == MILLI}
    leaving = {
        held.lease.id
        for held in node.allocations
        if held.lease.runs_until <= (starts_by or 0) or any(gpu.uuid in whole for gpu in held.member.gpus)
    }
    later, free_gpus = vacated(config, status, node, leaving), list(node.gpus)
    pool_of = {gpu.uuid: gpu.memory_pool or gpu.uuid for gpu in config.spec.gpus}
    for at, gpu in enumerate(config.spec.gpus):
        pool = pool_of[gpu.uuid]
        if grants := [each for member in members for each in member.gpus if pool_of.get(each.uuid) == pool]:
            free_gpu, then = free_gpus[at], later.gpus[at]
            share = MILLI if free_gpu.exclusive else sum(each.share for each in grants)
            free_gpus[at] = replace(
                free_gpu,
                state=GpuState.HELD if free_gpu.state is GpuState.FREE else free_gpu.state,
                share=_spare(free_gpu.share, then.share, share),
                vram=_spare(free_gpu.vram, then.vram, sum(each.vram for each in grants)),
                unleased=_spare(free_gpu.unleased, then.unleased, share),
            )
    return replace(
        node,
        cpus=_spare(node.cpus, later.cpus, sum(member.cpus for member in members)),
        memory=_spare(
            node.memory, later.memory, max(MIN_FREE_MEMORY, sum(member.memory for member in members))
        ),
        gpus=free_gpus,
        ports_taken=node.ports_taken.union(*(member.ports for member in members)),
    )


def _spare(now: int, later: int, needed: int) -> int:
    return max(0, min(now, later - needed))


def _is_usable(gpu: GpuSpec, free_gpu: FreeGpu, status: NodeStatus) -> bool:
    """A leased GPU hides that it is unknown or disputed too."""
    reading = status.sample.gpus.get(gpu.uuid) if status.sample else None
    known = reading is not None and bool(reading.healthy) and gpu.uuid not in status.disputed_gpus
    return known and free_gpu.state in _HELD_BY_LEASES


def _vacated_gpu(gpu: GpuSpec, free_gpu: FreeGpu, leaving: Container[str], idle_below: int) -> FreeGpu:
    staying = [hold for hold in free_gpu.holds if hold.lease.live and hold.lease.id not in leaving]
    if len(staying) == len(free_gpu.holds):
        return free_gpu
    usable, foreign = gpu.usable or 0, free_gpu.memory.surely_foreign
    unleased = MILLI - sum(hold.grant.share for hold in staying)
    vram = max(0, usable - foreign - sum(hold.grant.vram for hold in staying))
    clean = foreign < idle_below
    share = unleased if clean else min(unleased, vram * MILLI // max(1, usable))
    state = GpuState.SHARED if staying else GpuState.FREE if clean else GpuState.FOREIGN
    return FreeGpu(
        state, share, min(vram, unleased * usable // MILLI), free_gpu.memory, staying, unleased, not clean
    )
