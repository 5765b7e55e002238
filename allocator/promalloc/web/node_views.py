"""Nodes and the cluster as JSON. Only a ready node has anything free."""

from promalloc.cluster.gpu_states import FreeGpu, GpuState
from promalloc.cluster.usage.misuse import intrusions_on_gpu
from promalloc.model.hardware import GpuSpec
from promalloc.model.node import NodeState
from promalloc.model.snapshot import GpuSample
from promalloc.model.units import from_thousandths
from promalloc.service.nodes.events import Event
from promalloc.service.views.status import ClusterTotals, NodeView
from promalloc.web.lease_views import intruder_views, timestamp
from promalloc.web.shapes import ClusterReply, EventReply, NodeGpu, NodeReply


def node_view(node: NodeView, last_seen: float | None) -> NodeReply:
    spec, ready = node.config.spec, node.state is NodeState.READY
    readings = node.sample.gpus if node.sample else {}
    cards = zip(spec.gpus, node.free.gpus, node.gpu_states, strict=True)
    return {
        "name": spec.name,
        "state": str(node.state),
        "drained": node.drained,
        "withdrawn": node.withdrawn,
        "reason": node.reason,
        "last_seen": None if last_seen is None else timestamp(last_seen),
        "address": spec.address,
        "arch": spec.arch,
        "labels": dict(node.config.labels),
        "head_eligible": node.config.head_eligible,
        "resident": sorted(node.sample.resident) if node.sample else [],
        "cpus": from_thousandths(node.config.cpus),
        "free_cpus": from_thousandths(node.free.cpus) if ready else 0,
        "memory_bytes": node.config.memory,
        "free_memory_bytes": node.free.memory if ready else 0,
        "free_disk_bytes": node.sample.disk_free if node.sample else None,
        "free_gpus": node.gpu_states.count(GpuState.FREE),
        "gpus": [
            _gpu_view(gpu, readings.get(gpu.uuid, GpuSample()), card, state, node)
            for gpu, card, state in cards
        ],
        "leases": list(dict.fromkeys(held.lease.id for held in node.free.allocations if held.lease.live)),
    }


def _gpu_view(gpu: GpuSpec, reading: GpuSample, card: FreeGpu, state: GpuState, node: NodeView) -> NodeGpu:
    ready = node.state is NodeState.READY
    intrusions = intrusions_on_gpu(node.config.spec.name, gpu, card, node.sample) if node.sample else []
    return {
        "uuid": gpu.uuid,
        "index": gpu.index,
        "model": gpu.model,
        "parent": gpu.parent,
        "numa": gpu.numa,
        "nvlink_peers": list(gpu.links),
        "state": str(state),
        "healthy": reading.healthy,
        "faults": list(reading.faults),
        "drain_reason": node.gpu_drains.get(gpu.parent or gpu.uuid),
        "leases": [hold.lease.id for hold in card.holds if hold.lease.live],
        "intruders": intruder_views(intrusions),
        "compute_mode": reading.compute_mode.name.lower(),
        "memory_bytes": gpu.memory,
        "used_bytes": reading.used,
        "foreign_bytes": card.memory.foreign if reading.healthy and reading.used is not None else None,
        "free_vram_bytes": card.vram if ready else 0,
        "free_share": from_thousandths(card.share) if ready else 0,
        "utilization": reading.utilization,
        "temperature": reading.temperature,
    }


def event_view(event: Event) -> EventReply:
    return {
        "id": event.id,
        "time": timestamp(event.time),
        "kind": event.kind,
        "node": event.node,
        "gpu": event.gpu,
        "before": event.before,
        "after": event.after,
        "reason": event.reason,
    }


def cluster_view(totals: ClusterTotals) -> ClusterReply:
    return {
        "nodes": sum(totals.nodes.values()),
        "ready_nodes": totals.nodes[NodeState.READY],
        "gpus": sum(totals.gpus.values()),
        "free_gpus": totals.gpus[GpuState.FREE],
        "cpus": from_thousandths(totals.cpus),
        "free_cpus": from_thousandths(totals.free_cpus),
        "memory_bytes": totals.memory,
        "free_memory_bytes": totals.free_memory,
        "leases": sum(totals.leases.values()),
        "queued": totals.queued,
        "node_states": {str(state): count for state, count in totals.nodes.items()},
        "gpu_states": {str(state): count for state, count in totals.gpus.items()},
        "telemetry_age_seconds": None if totals.telemetry_age is None else round(totals.telemetry_age, 3),
    }
