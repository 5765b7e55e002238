"""The inputs and replies of the routes under /leases, and the replies to requests for a lease."""

from collections.abc import Iterable
from math import inf
from typing import Annotated, Any, Literal, NotRequired

import msgspec
from pydantic import Field
from typing_extensions import TypedDict

from promalloc.cluster.usage.misuse import Intrusion
from promalloc.model.lease import EndCause, GpuGrant, Lease, LeaseState, Member, nodes_of
from promalloc.model.request import DEFAULT_TTL, Request
from promalloc.model.units import from_thousandths
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.service.queue.status import QueuePosition
from promalloc.service.upkeep.waste_watch import HolderWarning
from promalloc.service.views.status import MeasuredLease
from promalloc.store.store import LIVE_STATES
from promalloc.web.errors import FieldError, HttpProblem, invalid_fields
from promalloc.web.schemas.fields import (
    Body,
    DurationField,
    PageSize,
    Query,
    ShortText,
    state_list,
    string_schema,
    timestamp,
)
from promalloc.web.schemas.lease_request import AllocateBody
from promalloc_exporter.names import LEASE_VARIABLE

MAX_WAIT = 60
_STATES = {str(state): (state,) for state in LeaseState} | {"live": LIVE_STATES, "all": tuple(LeaseState)}


class LeasesQuery(Query):
    state: Annotated[tuple[LeaseState, ...] | None, state_list(_STATES), string_schema("active,orphaned")] = (
        Field(None, description="Comma-separated states, or all; live leases by default")
    )
    user: ShortText | None = None
    team: ShortText | None = None
    job: ShortText | None = None
    node: ShortText | None = None
    mine: bool = Field(False, description="With a token, list its user's leases in place of those of `user`")
    preempted: bool = Field(False, description="List only the live leases that have been told to leave")
    limit: PageSize = 1000
    after: int = Field(0, ge=0, lt=2**63, description="Set by the `next` link")


class LeaseQuery(Query):
    wait: int = Field(
        0,
        ge=0,
        le=MAX_WAIT,
        description="Seconds to wait for a queued lease's start, or a preemptible one's notice",
    )
    state: Literal["queued", "active"] | None = Field(
        None, description="Wait only if the lease is still in this state"
    )


class QueueQuery(Query):
    limit: PageSize = 1000


class ReleaseQuery(Query):
    stopped: bool = Field(False, description="The job has ended, so its GPUs can be granted again at once")


class EndQuery(ReleaseQuery):
    exit_code: int | None = Field(None, ge=0, le=255, description="The job's exit code, for the record")
    cause: EndCause | None = Field(None, description="Why the job ended, if it did not exit by itself")
    reason: ShortText | None = Field(None, description="Why you end it, for its holder and for the events")
    if_queued: bool = Field(False, description="Refuse with `busy` if the lease has started")


class RenewBody(Body):
    ttl: DurationField | None = Field(None, description="Replaces the lease's ttl")
    max_runtime: DurationField | None = Field(None, description="A longer limit, counted from the grant")


class GrantedGpu(TypedDict):
    uuid: str
    index: int | None
    model: str
    share: float
    vram_bytes: int | None
    parent: NotRequired[str]


class MemberReply(TypedDict):
    id: str
    rank: int | None
    role: str
    state: str
    group: str | None
    node: str
    address: str
    cpus: float
    memory_bytes: int
    gpus: list[GrantedGpu]
    ports: list[int]
    env: dict[str, str]


class Head(TypedDict):
    node: str
    address: str
    port: int


class Placed(TypedDict):
    """The fields that a lease and a dry run have in common."""

    head: Head | None
    members: list[MemberReply]
    job: str | None
    user: str
    team: str | None
    priority: int
    ttl_seconds: float
    max_runtime_seconds: float | None
    preemptible: bool
    grace_seconds: float | None
    reservation: str | None
    search_exhausted: NotRequired[bool]


class LeaseUsage(TypedDict):
    cpus: float | None
    memory_bytes: int | None
    vram_bytes: int | None
    gpu_utilization: float | None


class UsageSummaryReply(TypedDict):
    peak_memory_bytes: int | None
    granted_memory_bytes: int
    peak_vram_bytes: int | None
    granted_vram_bytes: int
    mean_gpu_utilization: float | None


class IntrusionReply(TypedDict):
    """Processes on a GPU that another lease holds. `user` and `lease` name the other party."""

    node: str
    gpu: str
    index: int
    user: str
    lease: str | None
    processes: int
    vram_bytes: int | None


class WarningReply(TypedDict):
    kind: str
    detail: str


class Blocker(TypedDict):
    code: str
    detail: str


class HoldReply(TypedDict):
    nodes: list[str]
    until: str
    starts_by: str | None


class QueueReply(TypedDict):
    position: int
    length: int
    blocked_by: Blocker | None
    hold: HoldReply | None
    estimated_start: str | None
    request: dict[str, Any]


class LeaseReply(Placed):
    lease: str
    state: str
    expires_at: str
    renew_url: str
    queued_at: str | None
    queue: QueueReply | None
    granted_at: str | None
    ended_at: str | None
    end_reason: str | None
    preempt_at: str | None
    preempt_reason: str | None
    grace_left_seconds: float | None
    exit_code: int | None
    running_seconds: float | None
    attributed: bool
    usage: LeaseUsage
    usage_summary: UsageSummaryReply
    idle_seconds: int | None
    overuse: dict[str, float | None]
    intruders: list[IntrusionReply]
    trespasses: list[IntrusionReply]
    warnings: list[WarningReply]
    reclaim_at: str | None


class DryRunReply(Placed):
    lease: None
    state: None
    expires_at: None
    renew_url: None
    rules: list[str]
    candidates: int


class LeaseList(TypedDict):
    leases: list[LeaseReply]
    next: str | None


def lease_view(
    lease: Lease,
    measured: MeasuredLease,
    position: QueuePosition | None = None,
    warnings: Iterable[HolderWarning] = (),
) -> LeaseReply:
    usage, summary, notice, warning = measured.usage, lease.usage_summary, lease.notice, lease.warning
    running_for = measured.running_for if lease.ended_at is None else lease.ended_at - lease.granted_at
    return {
        "lease": lease.id,
        "state": lease.state.value,
        "expires_at": timestamp(lease.expires_at),
        "renew_url": f"/leases/{lease.id}/renew",
        **_placed(lease.request, lease.members, lease.id),
        "queued_at": timestamp(lease.waiting.since) if lease.waiting else None,
        "queue": _queue_view(lease, position) if position else None,
        "granted_at": timestamp(lease.granted_at) if lease.members else None,
        "ended_at": None if lease.ended_at is None else timestamp(lease.ended_at),
        "end_reason": lease.end_reason,
        "preempt_at": timestamp(notice.preempt_at) if notice else None,
        "preempt_reason": notice.reason if notice else None,
        "grace_left_seconds": round(max(0, notice.preempt_at - lease.granted_at - running_for), 3)
        if notice
        else None,
        "exit_code": lease.exit_code,
        "running_seconds": round(running_for, 3) if lease.members else None,
        "attributed": measured.attributed,
        "usage": {
            "cpus": None if usage.cpus is None else from_thousandths(usage.cpus),
            "memory_bytes": usage.memory,
            "vram_bytes": usage.vram,
            "gpu_utilization": None if usage.utilization is None else round(usage.utilization, 3),
        },
        "usage_summary": {
            "peak_memory_bytes": summary.peak_memory,
            "granted_memory_bytes": sum(member.memory for member in lease.members),
            "peak_vram_bytes": summary.peak_vram,
            "granted_vram_bytes": sum(gpu.vram for member in lease.members for gpu in member.gpus),
            "mean_gpu_utilization": None if summary.mean_load is None else round(summary.mean_load, 3),
        },
        "idle_seconds": None if measured.idle_for is None else round(measured.idle_for),
        # JSON has no infinity, which is the ratio for a lease that uses GPUs and was granted none.
        "overuse": {name: round(ratio, 3) if ratio < inf else None for name, ratio in usage.overuse.items()},
        "intruders": intruder_views(usage.intruders),
        "trespasses": [
            _intrusion_view(each, each.holder.request.user, each.holder.id) for each in usage.trespasses
        ],
        "warnings": [{"kind": str(each.kind), "detail": each.detail} for each in warnings],
        "reclaim_at": timestamp(warning.reclaim_at) if warning and lease.live and not warning.trial else None,
    }


def intruder_views(intrusions: Iterable[Intrusion]) -> list[IntrusionReply]:
    """Lists each intruder once, however many leases share the GPU."""
    distinct = {(each.gpu.uuid, each.use): each for each in intrusions}
    return [_intrusion_view(each, each.use.user, each.use.lease or None) for each in distinct.values()]


def _intrusion_view(intrusion: Intrusion, user: str, lease: str | None) -> IntrusionReply:
    return {
        "node": intrusion.node,
        "gpu": intrusion.gpu.uuid,
        "index": intrusion.gpu.index,
        "user": user,
        "lease": lease,
        "processes": intrusion.use.processes,
        "vram_bytes": intrusion.use.memory,
    }


def dry_run_view(placement: Placement) -> DryRunReply:
    view: DryRunReply = {
        "lease": None,
        "state": None,
        "expires_at": None,
        "renew_url": None,
        **_placed(placement.request, placement.members, None),
        "rules": list(placement.rules),
        "candidates": placement.candidates,
    }
    if placement.search_exhausted:
        view["search_exhausted"] = True
    return view


def refusal_problem(refusal: Refusal) -> HttpProblem:
    """Returns the error reply for the scheduler's refusal, with its reasons and its suggestion."""
    if refusal.field:
        return invalid_fields(FieldError(field=refusal.field, message=refusal.detail))
    problem = HttpProblem(refusal.code, refusal.detail, refusal.retry_after)
    if refusal.rule:
        problem.body["rule"] = refusal.rule
    if refusal.code in ("busy", "never_fits"):
        problem.body["reasons"] = list(msgspec.to_builtins(refusal.reasons))
        problem.body["nearest"] = list(msgspec.to_builtins(refusal.nearest))
        problem.body["suggestion"] = AllocateBody.render(refusal.suggestion) if refusal.suggestion else None
    if refusal.search_exhausted:
        problem.body["search_exhausted"] = True
    return problem


def _queue_view(lease: Lease, position: QueuePosition) -> QueueReply:
    blocker, hold = position.blocked_by, position.hold
    view = QueueReply(
        position=position.position,
        length=position.length,
        blocked_by=None,
        hold=None,
        estimated_start=timestamp(position.estimated_start) if position.estimated_start else None,
        request=AllocateBody.render(lease.request),
    )
    if blocker:
        view["blocked_by"] = {"code": blocker.code, "detail": blocker.detail}
    if hold:
        view["hold"] = {
            "nodes": list(nodes_of(hold.members)),
            "until": timestamp(position.hold_ends),
            "starts_by": timestamp(position.starts_by) if position.starts_by else None,
        }
    return view


def _placed(request: Request, members: tuple[Member, ...], lease_id: str | None) -> Placed:
    first = members[0] if members else None
    return {
        "head": {"node": first.node, "address": first.address, "port": first.ports[0]} if first else None,
        "members": [_member_view(member, lease_id) for member in members],
        "job": request.job,
        "user": request.user,
        "team": request.team,
        "priority": request.priority or 0,
        "ttl_seconds": _seconds(request.ttl or DEFAULT_TTL),
        "max_runtime_seconds": _seconds(request.max_runtime) if request.max_runtime else None,
        "preemptible": request.preemptible,
        "grace_seconds": _seconds(request.grace) if request.grace else None,
        "reservation": request.reservation,
    }


def _seconds(duration: float) -> float:
    return from_thousandths(round(duration * 1000))


def _member_view(member: Member, lease_id: str | None) -> MemberReply:
    checkpoint()
    # Several frameworks fail on UUIDs in this variable, so indices are preferred. A MIG slice has none.
    devices = ",".join(gpu.uuid if gpu.parent or member.by_uuid else str(gpu.index) for gpu in member.gpus)
    env = {"CUDA_VISIBLE_DEVICES": devices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {
        "id": member.id,
        "rank": member.rank,
        "role": member.role,
        "state": "lost" if member.lost else "granted",
        "group": member.group,
        "node": member.node,
        "address": member.address,
        "cpus": from_thousandths(member.cpus),
        "memory_bytes": member.memory,
        "gpus": [gpu_view(gpu) for gpu in member.gpus],
        "ports": list(member.ports),
        "env": env | {LEASE_VARIABLE: lease_id} if lease_id else env,
    }


def gpu_view(gpu: GpuGrant) -> GrantedGpu:
    view = GrantedGpu(
        uuid=gpu.uuid,
        index=gpu.index,
        model=gpu.model,
        share=from_thousandths(gpu.share),
        vram_bytes=gpu.vram or None,
    )
    if gpu.parent:
        view["parent"] = gpu.parent
    return view
