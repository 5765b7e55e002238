"""Works out the state of each of a node's GPUs, and how much of it is free."""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct
from msgspec.structs import replace

from promalloc.cluster.accounting import Account, Claim, account, by_lease, ended_since, is_warm, still_holds
from promalloc.cluster.allocations import Allocation
from promalloc.cluster.attribution import belongs_to_another, gpu_memory_by_lease, gpu_uses, host_uses, total
from promalloc.model.hardware import GpuSpec
from promalloc.model.lease import GpuGrant, Lease
from promalloc.model.node import NodeConfig, NodeStatus
from promalloc.model.snapshot import ComputeMode, GpuSample, NodeSample
from promalloc.model.units import MILLI


class GpuState(IntEnum):
    FREE = 0
    LEASED = 1
    SHARED = 2
    SETTLING = 3  # its lease has ended, but no scrape shows yet that the job has gone
    FOREIGN = 4  # used by a job that has no lease
    FAULTY = 5
    UNKNOWN = 6
    UNAVAILABLE = 7  # unused, but on a node that gets no work, or in the prohibited compute mode
    SPLIT = 8  # in MIG mode
    DRAINED = 9
    HELD = 10  # unused, and held for a waiting job; in placement, only the jobs behind it see this
    # Placement finds these two on the timeline, so they are only ever shown.
    RESERVED = 11  # unused, and its reservation has begun
    KEPT = 12  # unused, and kept for the jobs that its node's `reserve` names

    def __str__(self) -> str:
        return self.name.lower()


# A split GPU counts as its slices.
COUNTED_STATES = tuple(state for state in GpuState if state is not GpuState.SPLIT)


class GpuAllocation(Struct, frozen=True, gc=False):
    lease: Lease
    grant: GpuGrant


class FreeGpu(Struct, frozen=True, gc=False):
    """What is free of one GPU. Only a GPU whose state is FREE can be granted whole."""

    state: GpuState
    share: int = 0  # the largest share that fits, in thousandths
    vram: int = 0  # the largest `vram` that fits
    memory: Account = Account(0, 0, 0)
    allocations: Sequence[GpuAllocation] = ()
    unleased: int = 0  # the share that no lease holds, whether or not its memory is free
    in_foreign_use: bool = False  # by a job that is no lease's
    exclusive: bool = False  # its compute mode lets only one process run


_Counted = tuple[Sequence[Allocation], Sequence[FreeGpu]]


def free_gpus(
    config: NodeConfig, status: NodeStatus, allocations: Sequence[Allocation], before: _Counted | None = None
) -> list[FreeGpu]:
    """Returns what is free of each of a node's GPUs.

    `before` has earlier allocations and the result for them, so that only the GPUs that changed are worked
    out again.
    """
    on_gpu: dict[str, list[GpuAllocation]] = {}
    for held in allocations:
        for grant in held.member.gpus:
            on_gpu.setdefault(grant.uuid, []).append(GpuAllocation(held.lease, grant))
    gpus = config.spec.gpus
    grantable = {gpu.uuid for gpu in gpus if not gpu.split} if on_gpu or before else set()
    if gone := on_gpu.keys() - grantable:
        counted = _each_gpu(config, status, on_gpu, {})
        _block_repartitioned(gpus, counted, [on_gpu[uuid] for uuid in sorted(gone)], status.sample)
        return counted
    unchanged = {}
    if (
        before
        and not any(gpu.memory_pool for gpu in gpus)
        and (touched := _touched(before[0], allocations)) < grantable
    ):
        unchanged = {at: free_gpu for at, free_gpu in enumerate(before[1]) if gpus[at].uuid not in touched}
    return _each_gpu(config, status, on_gpu, unchanged)


def job_memory(gpu: GpuSpec, reading: GpuSample) -> int:
    """Returns the GPU's used memory, less what helper programs such as a compositor hold.

    Helpers that hold more than a quarter of the GPU would leave a job too little, so the rest counts.
    """
    return max(0, (reading.used or 0) - min(reading.helper_memory, (gpu.usable or 0) // 4))


def pairs(allocations: Sequence[GpuAllocation]) -> list[tuple[Lease, GpuGrant]]:
    """Returns each allocation as a pair of its lease and its grant."""
    return [(allocation.lease, allocation.grant) for allocation in allocations] if allocations else []


def drained(free_gpu: FreeGpu) -> FreeGpu:
    """Returns the GPU with nothing free. One that is leased or faulty keeps that state."""
    state = GpuState.DRAINED if free_gpu.state in (GpuState.FREE, GpuState.FOREIGN) else free_gpu.state
    return replace(free_gpu, state=state, share=0, vram=0, unleased=0)


def _touched(before: Sequence[Allocation], now: Sequence[Allocation]) -> set[str]:
    """Returns the UUIDs of the GPUs whose allocations were added, removed or changed."""
    differing = {id(held): held for held in before}
    for held in now:
        if differing.pop(id(held), None) is None:
            differing[id(held)] = held
    return {grant.uuid for held in differing.values() for grant in held.member.gpus}


def _each_gpu(
    config: NodeConfig,
    status: NodeStatus,
    on_gpu: dict[str, list[GpuAllocation]],
    unchanged: dict[int, FreeGpu],
) -> list[FreeGpu]:
    """Works out each GPU but the `unchanged` ones. GPUs with equal readings and leases share the work."""
    readings = status.sample.gpus if status.sample else {}
    counted: list[FreeGpu] = []
    cases: dict[object, FreeGpu] = {}
    for at, gpu in enumerate(config.spec.gpus):
        if at in unchanged:
            counted.append(unchanged[at])
            continue
        if gpu.memory_pool:
            counted.append(_free_in_pool(gpu, config, status, on_gpu))
            continue
        allocations, reading = on_gpu.get(gpu.uuid, ()), readings.get(gpu.uuid)
        if reading is None or reading.uses or status.disputed_gpus:
            counted.append(_free_gpu(gpu, reading, config, status, allocations))
            continue
        case: object = gpu.usable, gpu.split, gpu.unified, reading.healthy, reading.used, reading.processes
        case = case, reading.helper_memory, reading.compute_mode
        for allocation in allocations:
            case = (
                case,
                id(allocation.lease),
                allocation.grant.share,
                allocation.grant.vram,
                allocation.grant.foreign_at_grant,
            )
        free_gpu = cases.get(case)
        if free_gpu is None:
            free_gpu = cases[case] = _free_gpu(gpu, reading, config, status, allocations)
        elif free_gpu.allocations:
            own = (
                allocations
                if len(allocations) == len(free_gpu.allocations)
                else _holding(allocations, status.sample)
            )
            free_gpu = replace(free_gpu, allocations=own)
        counted.append(free_gpu)
    return counted


def _holding(allocations: Sequence[GpuAllocation], sample: NodeSample | None) -> Sequence[GpuAllocation]:
    return (
        [allocation for allocation in allocations if still_holds(allocation.lease, sample)]
        if allocations
        else ()
    )


def _free_in_pool(
    gpu: GpuSpec, config: NodeConfig, status: NodeStatus, on_gpu: dict[str, list[GpuAllocation]]
) -> FreeGpu:
    """Counts MIG slices that share one GPU instance's memory as one GPU, with the leases on all of them."""
    pool = [each.uuid for each in config.spec.gpus if each.memory_pool == gpu.memory_pool]
    allocations = [allocation for uuid in pool for allocation in on_gpu.get(uuid, ())]
    known = status.sample.gpus if status.sample else {}
    readings = [known.get(uuid, GpuSample()) for uuid in pool]
    used = [each.used for each in readings if each.used is not None]
    reading = replace(
        known.get(gpu.uuid, GpuSample()),
        used=max(used) if len(used) == len(pool) else None,
        processes=total([each.processes for each in readings]),
        uses=tuple(use for each in readings for use in each.uses),
    )
    return _free_gpu(gpu, reading, config, status, allocations)


def _free_gpu(
    gpu: GpuSpec,
    reading: GpuSample | None,
    config: NodeConfig,
    status: NodeStatus,
    allocations: Sequence[GpuAllocation],
) -> FreeGpu:
    """Returns what is free of one GPU, given its reading and its allocations."""
    sample = status.sample
    holding = _holding(allocations, sample)
    if gpu.split:
        return FreeGpu(GpuState.SPLIT)
    if reading and reading.healthy is False:
        return FreeGpu(GpuState.FAULTY, allocations=holding)
    if sample is None or reading is None or not _is_known(gpu, reading) or gpu.uuid in status.disputed_gpus:
        return FreeGpu(_held_state(holding) or GpuState.UNKNOWN, allocations=holding)

    stopped = []
    if len(holding) < len(allocations):
        stopped = [
            allocation
            for allocation in allocations
            if allocation.lease.stopped and ended_since(allocation.lease, sample)
        ]
    usable, by_jobs = gpu.usable or 0, job_memory(gpu, reading)
    memory = _memory_account(by_jobs, reading, holding, stopped, config, sample)
    share_left = max(0, MILLI - sum(allocation.grant.share for allocation in holding))
    # A desktop's memory does not stop a whole GPU from being granted, so it does not stop two halves.
    for_shares = usable - memory.held - (memory.foreign if memory.foreign >= config.idle_below else 0)
    share = min(share_left, ((for_shares + 1) * MILLI - 1) // usable) if usable else 0
    memory_left = usable - memory.held - memory.foreign - ((reading.used or 0) - by_jobs)
    vram = min(memory_left, share_left * usable // MILLI)

    if holding:
        state = _held_state(holding) or GpuState.SETTLING
    elif memory.foreign < config.idle_below and not _other_processes(reading, stopped, config, sample):
        state = GpuState.FREE
    elif any(
        use.lease == allocation.lease.id
        for allocation in allocations
        for use in reading.uses
        if allocation not in stopped
    ):
        state = GpuState.SETTLING
    else:
        state = GpuState.FOREIGN
    foreign = (
        _has_foreign_job(reading, memory, allocations, config) if holding else state is not GpuState.FREE
    )
    free_gpu = FreeGpu(state, max(0, share), max(0, vram), memory, holding, share_left, foreign)
    return _within_compute_mode(free_gpu, reading.compute_mode)


def _within_compute_mode(free_gpu: FreeGpu, mode: ComputeMode) -> FreeGpu:
    """Takes away whatever the driver would not let a new process use."""
    if mode is ComputeMode.SHARED:
        return free_gpu
    if free_gpu.state is not GpuState.FREE:
        return replace(free_gpu, share=0, vram=0, unleased=0, exclusive=True)
    if mode is ComputeMode.EXCLUSIVE:
        return replace(free_gpu, exclusive=True)
    return FreeGpu(GpuState.UNAVAILABLE, memory=free_gpu.memory)


def _has_foreign_job(
    reading: GpuSample, memory: Account, allocations: Sequence[GpuAllocation], config: NodeConfig
) -> bool:
    """Tells whether a leased GPU has use that is surely no lease's."""
    return memory.surely_foreign >= config.idle_below or any(
        all(belongs_to_another(allocation.lease, use) for allocation in allocations) for use in reading.uses
    )


def _is_known(gpu: GpuSpec, reading: GpuSample) -> bool:
    if gpu.unified:
        return bool(reading.healthy) and reading.processes is not None
    return bool(reading.healthy and gpu.usable) and reading.used is not None


def _held_state(allocations: Sequence[GpuAllocation]) -> GpuState | None:
    shares = [allocation.grant.share for allocation in allocations if allocation.lease.live]
    if not shares:
        return None
    return GpuState.LEASED if shares == [MILLI] else GpuState.SHARED


def _memory_account(
    used: int,
    reading: GpuSample,
    holding: Sequence[GpuAllocation],
    stopped: Sequence[GpuAllocation],
    config: NodeConfig,
    sample: NodeSample,
) -> Account:
    """Splits a GPU's used memory between its leases and foreign use."""
    if not holding and not stopped:
        return account(used, ())
    credited = gpu_memory_by_lease(pairs((*holding, *stopped)), sample) if reading.uses else {}
    claims, unattributed = [], []
    for lease, grants, is_held in by_lease(pairs(holding), pairs(stopped)):
        # Seen on the host but not on the GPU: whatever is on the GPU is someone else's.
        measured = credited.get(lease.id, 0 if host_uses(lease, sample) else None)
        vram, warm = sum(grant.vram for grant in grants), is_warm(lease, config, sample)
        claims.append(Claim(vram, measured, warm, grants[0].foreign_at_grant, is_held))
        unattributed += [lease] if measured is None else []
    others = (use for use in reading.uses if all(belongs_to_another(lease, use) for lease in unattributed))
    return account(used, claims, max(0, used - sum(use.memory or 0 for use in others)))


def _other_processes(
    reading: GpuSample, stopped: Sequence[GpuAllocation], config: NodeConfig, sample: NodeSample
) -> bool:
    """Tells whether the GPU has a compute process that is not known to have stopped since the sample."""
    if reading.uses:
        gone = {use for lease, grant in pairs(stopped) for use in gpu_uses(lease, grant, sample)}
        listed = sum(use.processes for use in reading.uses)
        return max(listed, reading.processes or 0) > sum(use.processes for use in gone)
    return bool(reading.processes) and not any(
        grant.share == MILLI and is_warm(lease, config, sample) and not host_uses(lease, sample)
        for lease, grant in pairs(stopped)
    )


def _block_repartitioned(
    gpus: Sequence[GpuSpec],
    counted: list[FreeGpu],
    on_gone_gpus: Sequence[Sequence[GpuAllocation]],
    sample: NodeSample | None,
) -> None:
    """Marks as taken every GPU whose MIG layout changed under a lease, until that lease ends."""
    for on_gpu in on_gone_gpus:
        allocations, uuid = _holding(on_gpu, sample), on_gpu[0].grant.uuid
        for position, gpu in enumerate(gpus):
            if (
                allocations
                and not gpu.split
                and (gpu.parent or gpu.uuid) == (allocations[0].grant.parent or uuid)
            ):
                state = _held_state(allocations) or GpuState.SETTLING
                counted[position] = FreeGpu(state, allocations=[*counted[position].allocations, *allocations])
