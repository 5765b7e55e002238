"""The replies of the routes about the whole cluster: its totals, its health and its trouble."""

from typing_extensions import TypedDict

from promalloc.cluster.gpu_states import GpuState
from promalloc.model.node import NodeState
from promalloc.model.units import from_thousandths
from promalloc.service.views.status import ClusterTotals
from promalloc.service.views.trouble import Trouble


class ClusterReply(TypedDict):
    nodes: int
    ready_nodes: int
    gpus: int
    free_gpus: int
    cpus: float
    free_cpus: float
    memory_bytes: int
    free_memory_bytes: int
    leases: int
    queued: int
    node_states: dict[str, int]
    gpu_states: dict[str, int]
    telemetry_age_seconds: float | None


class Health(TypedDict):
    status: str
    version: str


class Readiness(TypedDict):
    status: str
    telemetry: str
    warnings: list[str]


class TroubleReply(TypedDict):
    kind: str
    detail: str
    remedy: str
    node: str | None
    gpu: str | None
    lease: str | None
    reservation: str | None
    newcomer: str | None


class TroubleList(TypedDict):
    trouble: list[TroubleReply]


def trouble_view(trouble: Trouble) -> TroubleReply:
    return {
        "kind": trouble.kind,
        "detail": trouble.detail,
        "remedy": trouble.remedy,
        "node": trouble.node,
        "gpu": trouble.gpu,
        "lease": trouble.lease.id if trouble.lease else None,
        "reservation": trouble.reservation,
        "newcomer": trouble.newcomer,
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
