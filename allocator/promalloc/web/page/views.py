"""Renders the JSON that the page's script draws. It is no public API, and holds one page of nodes."""

from collections.abc import Iterable
from typing import Any

from promalloc.cluster.attribution import gpu_uses
from promalloc.cluster.gpu_states import FreeGpu
from promalloc.model.lease import Lease, LeaseState
from promalloc.model.node import NodeState
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import MILLI
from promalloc.service.views.status_page import GPU_STATES, PageView

MAX_NAMED = 4  # leases or users listed for one GPU, or for one node's CPUs; the rest are only counted


def page_view(view: PageView) -> dict[str, Any]:
    shown_leases: dict[str, Lease] = {}
    return {
        "gpu_states": view.gpu_counts(),
        "simulated": view.simulated,
        "matching": view.matching,
        "page": view.page,
        "pages": view.pages,
        "nodes": [_node(view, row, shown_leases) for row in view.rows],
        "leases": {lease.id: _lease(view, lease) for lease in shown_leases.values()},
    }


def _node(view: PageView, row: int, shown_leases: dict[str, Lease]) -> dict[str, Any]:
    cluster, state = view.cluster, NodeState(view.node_states[row])
    config, free = cluster.table.configs[row], cluster.nodes[row]
    sample = cluster.statuses[row].sample if state > NodeState.STALE else None
    gpus = enumerate(free.gpus, cluster.table.slots(row).start)
    cpu_only = (held.lease for held in free.allocations if held.lease.live and not held.member.gpus)
    return _without_empty(
        name=config.spec.name,
        state=str(state),
        reason=cluster.reason(row, state, view.now),
        # If the node is worse than draining, `reason` explains that instead of the drain.
        drain=cluster.drains.get(row) if state < NodeState.DRAINING else None,
        address=config.spec.address,
        cpus=config.cpus / MILLI,
        free_cpus=free.cpus / MILLI if state is NodeState.READY else 0,
        memory=config.memory,
        free_memory=free.memory if state is NodeState.READY else 0,
        gpus=[_gpu(view, slot, free_gpu, sample, shown_leases) for slot, free_gpu in gpus],
        **_holders(cpu_only, shown_leases),
    )


def _gpu(
    view: PageView, slot: int, free_gpu: FreeGpu, sample: NodeSample | None, shown_leases: dict[str, Lease]
) -> dict[str, Any]:
    gpu, drains = view.cluster.table.gpus[slot], view.cluster.gpu_drains
    reading = (sample and sample.gpus.get(gpu.uuid)) or GpuSample()
    return _without_empty(
        uuid=gpu.uuid,
        index=gpu.index,
        model=gpu.model,
        state=GPU_STATES[view.gpu_states[slot]],
        slice=gpu.parent is not None,
        filtered_out=not view.gpu_matches[slot],
        memory=gpu.memory,
        used=reading.used,
        utilization=reading.utilization,
        temperature=reading.temperature,
        faults=", ".join(reading.faults) or None,
        drain=drains.get(gpu.uuid, drains.get(gpu.parent or "")),
        foreign_users=_foreign_users(free_gpu, reading, sample) if sample and not gpu.split else None,
        **_holders((hold.lease for hold in free_gpu.allocations), shown_leases),
    )


def _holders(leases: Iterable[Lease], shown_leases: dict[str, Lease]) -> dict[str, Any]:
    """Lists the first few leases by id, and adds them to `shown_leases`."""
    distinct = list({lease.id: lease for lease in leases}.values())
    for lease in distinct[:MAX_NAMED]:
        # A released member looks like an ended lease, so prefer a live copy of the same lease.
        if lease.live or lease.id not in shown_leases:
            shown_leases[lease.id] = lease
    return {
        "leases": [lease.id for lease in distinct[:MAX_NAMED]] or None,
        "more_leases": len(distinct[MAX_NAMED:]) or None,
    }


def _foreign_users(free_gpu: FreeGpu, reading: GpuSample, sample: NodeSample) -> str | None:
    """Names the users whose processes on this GPU belong to none of its leases."""
    if not reading.uses:
        return None
    credited = {use for hold in free_gpu.allocations for use in gpu_uses(hold.lease, hold.grant, sample)}
    users = sorted({use.user for use in reading.uses if use not in credited} - {""})
    rest = [f"{len(users) - MAX_NAMED} more"] if len(users) > MAX_NAMED else []
    return ", ".join(users[:MAX_NAMED] + rest) or None


def _lease(view: PageView, lease: Lease) -> dict[str, Any]:
    return _without_empty(
        user=lease.request.user,
        job=lease.request.job,
        state=None if lease.state is LeaseState.ACTIVE else str(lease.state),
        idle_for=view.idle_for.get(lease.id),
    )


def _without_empty(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None and value is not False}
