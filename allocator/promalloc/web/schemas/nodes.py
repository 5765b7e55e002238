"""The inputs and replies of the routes for nodes, and for exporters that announce themselves."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import TypedDict

from promalloc.cluster.gpu_states import FreeGpu, GpuState
from promalloc.cluster.usage.misuse import intrusions_on_gpu
from promalloc.model.booking import Maintenance
from promalloc.model.hardware import GpuSpec
from promalloc.model.node import NodeState
from promalloc.model.snapshot import GpuSample
from promalloc.model.units import from_thousandths
from promalloc.service.nodes.newcomers import Newcomer
from promalloc.service.views.status import NodeView
from promalloc.web.schemas.fields import (
    Body,
    DurationField,
    FieldConflict,
    MomentField,
    PageSize,
    Query,
    ShortText,
    state_list,
    string_schema,
    timestamp,
)
from promalloc.web.schemas.leases import IntrusionReply, intruder_views

_STATES = {str(state): (state,) for state in NodeState}
_IndexOrUuid = Annotated[
    ShortText,
    BeforeValidator(
        lambda value: str(value) if type(value) is int else value, json_schema_input_type=int | str
    ),
]


class NodesQuery(Query):
    state: Annotated[tuple[NodeState, ...] | None, state_list(_STATES), string_schema("down,stale")] = Field(
        None, description="Comma-separated states"
    )
    limit: PageSize = 1000
    after: str = Field("", description="Set by the `next` link")


class DrainBody(Body):
    reason: ShortText | None = None
    gpu: _IndexOrUuid | None = Field(None, description="A GPU's index or UUID: only that GPU is drained")
    at: MomentField | None = Field(None, description="When the drain begins; now by default")
    duration: DurationField | None = Field(None, description="How long it lasts; until an undrain by default")

    @model_validator(mode="after")
    def _check_whole_node(self) -> Self:
        if self.gpu is not None and (self.at or self.duration):
            raise FieldConflict(
                "gpu", "cannot be combined with at or duration: plan the drain for the whole node"
            )
        return self


class UndrainQuery(Query):
    gpu: ShortText | None = Field(None, description="A GPU's index or UUID")


class AnnounceBody(Body):
    """The exporter's host is taken from the address that this call comes from."""

    node: ShortText
    port: int = Field(ge=1, le=65535)


class NodeGpu(TypedDict):
    uuid: str
    index: int
    model: str
    parent: str | None
    numa: int | None
    nvlink_peers: list[int]
    state: str
    healthy: bool | None
    faults: list[str]
    drain_reason: str | None
    leases: list[str]
    intruders: list[IntrusionReply]
    compute_mode: str
    memory_bytes: int | None
    used_bytes: int | None
    foreign_bytes: int | None
    free_vram_bytes: int
    free_share: float
    utilization: float | None
    temperature: float | None


class MissingGpu(TypedDict):
    uuid: str
    index: int


class PlannedDrain(TypedDict):
    start: str
    end: str | None
    reason: str | None
    leases_in_the_way: list[str]


class NodeReply(TypedDict):
    name: str
    state: str
    drained: bool
    withdrawn: bool
    reason: str | None
    last_seen: str | None
    address: str
    arch: str
    labels: dict[str, str]
    head_eligible: bool
    owner: dict[str, str] | None
    maintenance: list[PlannedDrain]
    reservations: list[str]
    resident: list[str]
    cpus: float
    free_cpus: float
    memory_bytes: int
    free_memory_bytes: int
    free_disk_bytes: int | None
    free_gpus: int
    gpus: list[NodeGpu]
    missing_gpus: list[MissingGpu]
    leases: list[str]


class NodeList(TypedDict):
    nodes: list[NodeReply]
    next: str | None


class ForgottenReply(TypedDict):
    forgotten: str


class NewcomerReply(TypedDict):
    address: str
    node: str
    state: str
    since: str


class NewcomerList(TypedDict):
    newcomers: list[NewcomerReply]
    next: None


class TargetGroup(TypedDict):
    targets: list[str]
    labels: dict[str, str]


def _drain_view(booking: Maintenance, node: NodeView) -> PlannedDrain:
    leases = (
        held.lease for held in node.free.allocations if held.lease.live and not held.lease.request.preemptible
    )
    return {
        "start": timestamp(booking.start),
        "end": timestamp(booking.end) if booking.duration else None,
        "reason": booking.reason or None,
        "leases_in_the_way": sorted({each.id for each in leases if each.gone_by > booking.start}),
    }


def node_view(node: NodeView, last_seen: float | None) -> NodeReply:
    """Renders a node. One that is not ready is shown with nothing free."""
    spec, ready = node.config.spec, node.state is NodeState.READY
    readings = node.sample.gpus if node.sample else {}
    gpus = zip(spec.gpus, node.free.gpus, node.gpu_states, strict=True)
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
        "owner": {owner.kind: owner.name} if (owner := node.config.owner) else None,
        "maintenance": [_drain_view(each, node) for each in node.maintenance],
        "reservations": [each.id for each in node.reservations],
        "resident": sorted(node.sample.resident) if node.sample else [],
        "cpus": from_thousandths(node.config.cpus),
        "free_cpus": from_thousandths(node.free.cpus) if ready else 0,
        "memory_bytes": node.config.memory,
        "free_memory_bytes": node.free.memory if ready else 0,
        "free_disk_bytes": node.sample.disk_free if node.sample else None,
        "free_gpus": node.gpu_states.count(GpuState.FREE),
        "gpus": [
            _gpu_view(gpu, readings.get(gpu.uuid, GpuSample()), free, state, node)
            for gpu, free, state in gpus
        ],
        "missing_gpus": [{"uuid": each.uuid, "index": each.number} for each in node.missing_gpus],
        "leases": list(dict.fromkeys(held.lease.id for held in node.free.allocations if held.lease.live)),
    }


def _gpu_view(gpu: GpuSpec, reading: GpuSample, free: FreeGpu, state: GpuState, node: NodeView) -> NodeGpu:
    ready = node.state is NodeState.READY
    intrusions = intrusions_on_gpu(node.config.spec.name, gpu, free, node.sample) if node.sample else []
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
        "leases": [hold.lease.id for hold in free.allocations if hold.lease.live],
        "intruders": intruder_views(intrusions),
        "compute_mode": reading.compute_mode.name.lower(),
        "memory_bytes": gpu.memory,
        "used_bytes": reading.used,
        "foreign_bytes": free.memory.foreign if reading.healthy and reading.used is not None else None,
        "free_vram_bytes": free.vram if ready else 0,
        "free_share": from_thousandths(free.share) if ready else 0,
        "utilization": reading.utilization,
        "temperature": reading.temperature,
    }


def newcomer_view(newcomer: Newcomer) -> NewcomerReply:
    address, node, state, since, _ = newcomer
    return {"address": address, "node": node, "state": state, "since": timestamp(since)}
