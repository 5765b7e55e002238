"""Leases, dry runs and refusals as JSON."""

import time
from collections.abc import Iterable
from math import inf
from typing import Any

import msgspec

from promalloc.cluster.usage.misuse import Intrusion
from promalloc.model.lease import GpuGrant, Lease, Member
from promalloc.model.request import DEFAULT_TTL, Request
from promalloc.model.units import exact_size, format_duration, from_thousandths
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.service.queue.status import QueuePosition
from promalloc.service.views.status import MeasuredLease
from promalloc.web.problems import Problem, invalid
from promalloc.web.shapes import (
    DryRunReply,
    FieldError,
    GrantedGpu,
    IntrusionReply,
    LeaseReply,
    MemberReply,
    Placed,
    QueueReply,
)
from promalloc_exporter.names import LEASE_VARIABLE


def timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def lease_view(lease: Lease, measured: MeasuredLease, status: QueuePosition | None = None) -> LeaseReply:
    usage = measured.usage
    return {
        "lease": lease.id,
        "state": lease.state.value,
        "expires_at": timestamp(lease.expires_at),
        "renew_url": f"/leases/{lease.id}/renew",
        **_placed(lease.request, lease.members, lease.id),
        "queued_at": timestamp(lease.waiting.since) if lease.waiting else None,
        "queue": _queue_view(status) if status else None,
        "granted_at": timestamp(lease.granted_at) if lease.members else None,
        "ended_at": None if lease.ended_at is None else timestamp(lease.ended_at),
        "end_reason": lease.end_reason,
        "attributed": measured.attributed,
        "usage": {
            "cpus": None if usage.cpus is None else from_thousandths(usage.cpus),
            "memory_bytes": usage.memory,
            "vram_bytes": usage.vram,
            "gpu_utilization": None if usage.utilization is None else round(usage.utilization, 3),
        },
        "idle_seconds": None if measured.idle_for is None else round(measured.idle_for),
        # JSON has no infinity, which is the ratio for a lease that uses GPUs and was granted none.
        "overuse": {name: round(ratio, 3) if ratio < inf else None for name, ratio in usage.overuse.items()},
        "intruders": intruder_views(usage.intruders),
        "trespasses": [
            _intrusion_view(each, each.holder.request.user, each.holder.id) for each in usage.trespasses
        ],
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


def refusal_problem(refusal: Refusal) -> Problem:
    if refusal.field:
        return invalid([FieldError(field=refusal.field, message=refusal.detail)])
    problem = Problem(refusal.code, refusal.detail, refusal.retry_after)
    if refusal.rule:
        problem.body["rule"] = refusal.rule
    if refusal.code in ("busy", "never_fits"):
        problem.body["reasons"] = list(msgspec.to_builtins(refusal.reasons))
        problem.body["nearest"] = list(msgspec.to_builtins(refusal.nearest))
        problem.body["suggestion"] = request_view(refusal.suggestion) if refusal.suggestion else None
    if refusal.search_exhausted:
        problem.body["search_exhausted"] = True
    return problem


def request_view(request: Request) -> dict[str, Any]:
    """A body that POST /allocate reads back as the same request."""
    return _in_units(msgspec.to_builtins(request))


def _in_units(body: dict[str, Any]) -> dict[str, Any]:
    for fields, render in (
        (("gpus", "cpus"), from_thousandths),
        (("vram", "memory", "disk", "min_gpu_memory"), exact_size),
        (("ttl", "max_runtime"), format_duration),
        (("select",), dict),
        (("total", "head"), _in_units),
        (("groups",), lambda groups: [_in_units(group) for group in groups]),
        (("near",), lambda near: near if near == "head" else {"latitude": near[0], "longitude": near[1]}),
    ):
        body.update({field: render(body[field]) for field in fields if field in body})
    return body


def _queue_view(status: QueuePosition) -> QueueReply:
    blocker, hold = status.blocked_by, status.hold
    view = QueueReply(position=status.position, length=status.length, blocked_by=None, hold=None)
    if blocker:
        view["blocked_by"] = {"code": blocker.code, "detail": blocker.detail}
    if hold:
        view["hold"] = {
            "nodes": list(dict.fromkeys(member.node for member in hold.members)),
            "until": timestamp(status.hold_ends),
            "starts_by": timestamp(hold.starts_by) if hold.starts_by else None,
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
    }


def _seconds(duration: float) -> float:
    return from_thousandths(round(duration * 1000))


def _member_view(member: Member, lease_id: str | None) -> MemberReply:
    # Indices, because several frameworks fail on UUIDs here. A MIG slice has only its UUID.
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
        "gpus": [_gpu_view(gpu) for gpu in member.gpus],
        "ports": list(member.ports),
        "env": env | {LEASE_VARIABLE: lease_id} if lease_id else env,
    }


def _gpu_view(gpu: GpuGrant) -> GrantedGpu:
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
