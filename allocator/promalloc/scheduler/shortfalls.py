"""Writes the phrases with which a refusal says what one node lacks."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

import numpy as np
from msgspec.structs import astuple

from promalloc.cluster.columns import Column
from promalloc.cluster.gpu_states import FreeGpu, GpuState
from promalloc.cluster.state import ClusterState
from promalloc.model.policy import Condition
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Numbers
from promalloc.model.snapshot import GpuSample
from promalloc.model.units import MIB, MILLI, counted, exact_size, format_size

_MAX_LISTED = 4


def failed_condition(
    cluster: ClusterState, row: int, condition: Condition, column: Column, keeps: Mask, suitable: Mask
) -> str:
    """Says which values of a node, or of its GPUs, fail a condition."""
    slots = cluster.table.slots(row)
    positions = np.flatnonzero(~keeps[slots] & suitable[slots]) + slots.start if column.per_gpu else [row]
    found = _listed(condition.selector.kind.show(column.value(position)) for position in positions)
    return f"{condition.field} is {found}, and must be {condition.selector.describe()}"


def installed(cluster: ClusterState, row: int) -> str:
    """Says which GPUs a node has, and why a request may not be able to use them."""
    gpus = cluster.table.specs[row].gpus
    models = Counter(
        "MIG " + gpu.model.rpartition("MIG ")[2] if gpu.parent else gpu.model for gpu in gpus if not gpu.split
    )
    text = "it has " + (_listed(f"{count} x {model}" for model, count in models.items()) or "no GPU")
    if any(gpu.parent for gpu in gpus):
        text += "; a worker gets one MIG slice at most, by naming its profile in gpu_model or through vram"
    if any(gpu.unified for gpu in gpus):
        text += "; a GPU with unified memory is granted only whole"
    sample = cluster.statuses[row].sample
    return text + ("; its GPU driver does not answer" if sample and not sample.all_gpus_listed else "")


def gpu_too_small(sizes: Numbers, least: int) -> str:
    """Gives the size of a node's largest GPU in both MiB and GB, which people often mix up."""
    smaller = sizes[sizes < least]
    if not smaller.size:
        return "the size of its GPUs is unknown"
    size = int(smaller.max())
    both_ways = f"{size // MIB}MiB ({format_size(size)}, {size // 10**7 / 100:g}GB)"
    return f"its GPUs have up to {both_ways}; {exact_size(least)} is {-(-least // MIB)}MiB"


def gpus_wanted(request: Request) -> str:
    if request.whole_gpus:
        return f"fewer than {counted(request.whole_gpus, 'GPU')} free"
    wanted = exact_size(request.vram) if request.vram else f"a share of {(request.gpus or 0) / MILLI:g}"
    return f"no GPU with {wanted} free"


def gpus_in_use(cluster: ClusterState, row: int, request: Request, suitable: Mask) -> str:
    """Says what keeps a node's GPUs from the request. `suitable` marks those of them that it could use."""
    gpus, free_gpus = (
        list(compress(cluster.table.specs[row].gpus, suitable)),
        list(compress(cluster.nodes[row].gpus, suitable)),
    )
    parts = []
    if not request.whole_gpus:
        share, vram = (
            max(free_gpu.share for free_gpu in free_gpus),
            max(free_gpu.vram for free_gpu in free_gpus),
        )
        parts.append(f"the most free on one GPU is {format_size(vram)}, a share of {share / MILLI:g}")
    for state in sorted({free_gpu.state for free_gpu in free_gpus} - {GpuState.FREE, GpuState.SPLIT}):
        found = [
            (gpu, free_gpu) for gpu, free_gpu in zip(gpus, free_gpus, strict=True) if free_gpu.state is state
        ]
        which = _listed((str(gpu.index) for gpu, _ in found), 8)
        readings = [cluster.reading(row, gpu.uuid) for gpu, _ in found]
        described = _describe_state(state, [free_gpu for _, free_gpu in found], readings)
        parts.append(f"{len(found)} {described} (GPU {which})")
    exclusive = [str(gpu.index) for gpu, free_gpu in zip(gpus, free_gpus, strict=True) if free_gpu.exclusive]
    if exclusive and not request.whole_gpus:
        parts.append(f"GPU {_listed(exclusive, 8)} can run only one process, in the exclusive compute mode")
    if any(gpu.memory_pool for gpu in gpus):
        parts.append("MIG slices of one GPU instance share its memory")
    if reasons := _listed(
        cluster.gpu_drains[gpu.uuid] or "no reason" for gpu in gpus if gpu.uuid in cluster.gpu_drains
    ):
        parts.append(f"GPUs are drained: {reasons}")
    return "; ".join(parts)


def cores(cluster: ClusterState, row: int) -> str:
    reserve = cluster.table.configs[row].reserve_cpus
    return f"cores after a reserve of {reserve / MILLI:g}" if reserve else "cores in all"


def ram(cluster: ClusterState, row: int) -> str:
    reserve = cluster.table.configs[row].reserve_memory
    return f"of RAM after a reserve of {format_size(reserve)}" if reserve else "of RAM in all"


def cores_free(cluster: ClusterState, row: int) -> str:
    foreign, held, _ = astuple(cluster.nodes[row].cpu_account)
    return f"cores free ({held / MILLI:g} leased, {foreign / MILLI:g} in unleased use)"


def ram_free(cluster: ClusterState, row: int) -> str:
    foreign, held, _ = astuple(cluster.nodes[row].memory_account)
    return f"of RAM free ({format_size(held)} leased, {format_size(foreign)} in unleased use)"


def ports_free(cluster: ClusterState, row: int, request: Request, open_to_user: int) -> str:
    held = cluster.nodes[row].ports_by_user.get(request.user.casefold(), 0)
    return (
        f"{counted(cluster.ports[row], 'port')} free, of which this user, who holds {held} there "
        f"and must leave as many as they hold, may take {open_to_user}"
    )


def _describe_state(state: GpuState, free_gpus: list[FreeGpu], readings: list[GpuSample]) -> str:
    """Says why GPUs in this state are not free, and who uses them."""
    if state is GpuState.FOREIGN:
        users = _listed(use.user for reading in readings for use in reading.uses if use.user)
        memory = format_size(sum(free_gpu.memory.foreign for free_gpu in free_gpus))
        return f"in unleased use, {memory}" + (f" by {users}" if users else "")
    if state is GpuState.FAULTY:
        faults = _listed(fault for reading in readings for fault in reading.faults)
        return f"faulty, {faults}" if faults else "faulty"
    if state is GpuState.SETTLING:
        return "settling until a scrape shows that the last job has gone"
    if state is GpuState.DRAINED:
        return "drained"
    if state is GpuState.UNAVAILABLE:
        return "closed to all programs by the prohibited compute mode"
    if state is GpuState.HELD:
        return "held for a waiting job"
    if state is GpuState.UNKNOWN:
        return "unknown, with no usable reading"
    leases = (
        allocation.lease
        for free_gpu in free_gpus
        for allocation in free_gpu.allocations
        if allocation.lease.live
    )
    return f"{state} by " + _listed(f"{lease.id} of {lease.request.user}" for lease in leases)


def _listed(texts: Iterable[str], most: int = _MAX_LISTED) -> str:
    """Joins the first few distinct texts, and says how many more there are."""
    distinct = list(dict.fromkeys(texts))
    shown = ", ".join(text[:100] for text in distinct[:most])
    return f"{shown} and {len(distinct) - most} more" if len(distinct) > most else shown
