"""The JSON that the page's script draws. It is private, and its size does not grow with the fleet's."""

from collections.abc import Iterable
from typing import Any

from promalloc.cluster.attribution import gpu_uses
from promalloc.cluster.gpu_states import FreeGpu
from promalloc.model.lease import Lease, LeaseState
from promalloc.model.node import NodeState
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import MILLI
from promalloc.service.views.status_page import GPU_STATES, PageView

Json = dict[str, Any]
MAX_NAMED = 4  # holders of one GPU, or of one node's CPUs; the rest are counted


def board_view(view: PageView) -> Json:
    named: dict[str, Lease] = {}
    return {
        "card_states": view.gpu_counts(),
        "simulated": view.simulated,
        "matching": view.matching,
        "page": view.page,
        "pages": view.pages,
        "nodes": [_node(view, row, named) for row in view.rows],
        "leases": {lease.id: _lease(view, lease) for lease in named.values()},
    }


def _node(view: PageView, row: int, named: dict[str, Lease]) -> Json:
    cluster, state = view.cluster, NodeState(view.node_states[row])
    config, free = cluster.table.configs[row], cluster.nodes[row]
    sample = cluster.statuses[row].sample if state > NodeState.STALE else None
    cards = enumerate(free.gpus, cluster.table.slots(row).start)
    cardless = (held.lease for held in free.allocations if held.lease.live and not held.member.gpus)
    return _present(
        name=config.spec.name,
        state=str(state),
        reason=cluster.reason(row, state, view.now),
        # Its state may have a weightier reason, which would hide this one.
        drain=cluster.drains.get(row) if state < NodeState.DRAINING else None,
        address=config.spec.address,
        cpus=config.cpus / MILLI,
        free_cpus=free.cpus / MILLI if state is NodeState.READY else 0,
        memory=config.memory,
        free_memory=free.memory if state is NodeState.READY else 0,
        cards=[_card(view, slot, card, sample, named) for slot, card in cards],
        **_holders(cardless, named),
    )


def _card(
    view: PageView, slot: int, card: FreeGpu, sample: NodeSample | None, named: dict[str, Lease]
) -> Json:
    gpu, drains = view.cluster.table.gpus[slot], view.cluster.gpu_drains
    reading = (sample and sample.gpus.get(gpu.uuid)) or GpuSample()
    return _present(
        uuid=gpu.uuid,
        index=gpu.index,
        model=gpu.model,
        state=GPU_STATES[view.gpu_states[slot]],
        slice=gpu.parent is not None,
        passed_over=not view.gpu_matches[slot],
        memory=gpu.memory,
        used=reading.used,
        utilization=reading.utilization,
        temperature=reading.temperature,
        faults=", ".join(reading.faults) or None,
        drain=drains.get(gpu.uuid, drains.get(gpu.parent or "")),
        foreign_users=_foreign_users(card, reading, sample) if sample and not gpu.split else None,
        **_holders((hold.lease for hold in card.holds), named),
    )


def _holders(leases: Iterable[Lease], named: dict[str, Lease]) -> Json:
    distinct = list({lease.id: lease for lease in leases}.values())
    for lease in distinct[:MAX_NAMED]:
        # A member that was given back looks like an ended lease, while the lease lives on elsewhere.
        if lease.live or lease.id not in named:
            named[lease.id] = lease
    return {
        "leases": [lease.id for lease in distinct[:MAX_NAMED]] or None,
        "more_leases": len(distinct[MAX_NAMED:]) or None,
    }


def _foreign_users(card: FreeGpu, reading: GpuSample, sample: NodeSample) -> str | None:
    if not reading.uses:
        return None
    credited = {use for hold in card.holds for use in gpu_uses(hold.lease, hold.grant, sample)}
    users = sorted({use.user for use in reading.uses if use not in credited} - {""})
    rest = [f"{len(users) - MAX_NAMED} more"] if len(users) > MAX_NAMED else []
    return ", ".join(users[:MAX_NAMED] + rest) or None


def _lease(view: PageView, lease: Lease) -> Json:
    return _present(
        user=lease.request.user,
        job=lease.request.job,
        state=None if lease.state is LeaseState.ACTIVE else str(lease.state),
        idle_for=view.idle_for.get(lease.id),
    )


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None and value is not False}
