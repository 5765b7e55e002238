"""The routes that make, show, renew and end leases."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from promalloc.cluster.numbering import with_current_indices
from promalloc.launch import docker, env, mpi, ray, swarm, torchrun
from promalloc.launch.granted_lease import GrantedLease, LaunchError, parse_lease
from promalloc.launch.plan import LaunchPlan, LaunchReply
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.model.units import quoted
from promalloc.scheduler.outcome import Refusal
from promalloc.service.allocator import AllocateResult
from promalloc.service.errors import no_such_lease
from promalloc.service.service import Service
from promalloc.service.views.status import MeasuredLease
from promalloc.store.store import LIVE_STATES, LeaseFilter
from promalloc.web.auth.access_control import JOB_READERS, LEASE_OWNER, READERS, USERS, with_caller_identity
from promalloc.web.errors import HttpProblem
from promalloc.web.route import JsonReply, RouteContext, RouteList, next_page_url
from promalloc.web.schemas.fields import Query, timestamp
from promalloc.web.schemas.lease_request import AdoptBody, AllocateBody
from promalloc.web.schemas.leases import (
    DryRunReply,
    EndQuery,
    LeaseList,
    LeaseQuery,
    LeaseReply,
    LeasesQuery,
    QueueQuery,
    ReleaseQuery,
    RenewBody,
    dry_run_view,
    lease_view,
    refusal_problem,
)
from promalloc.web.schemas.nodes import node_view

routes = RouteList()
_UNMEASURED = MeasuredLease()


@routes.add(
    "POST /allocate",
    allow=USERS,
    replies={201: LeaseReply, 202: LeaseReply, 200: LeaseReply | DryRunReply},
    errors=["busy", "over_quota", "queue_full", "never_fits", "idempotency_mismatch", "telemetry_stale"],
    counted=True,
)
def allocate(context: RouteContext, body: AllocateBody, idempotency_key: str | None) -> JsonReply:
    """Grant all the workers or none. 202 means queued; 200 is a dry run, or a repeated Idempotency-Key."""
    service, request = context.service, with_caller_identity(body.to_request(), context.token)
    if not body.dry_run:
        result = service.allocator.allocate(
            request, idempotency_key, bool(body.wait), body.resumes, context.token_user
        )
        return _grant_reply(service, result, request)
    placement = service.allocator.dry_run(request)
    if isinstance(placement, Refusal):
        raise _refused(service, placement, request)
    return JsonReply(dry_run_view(placement), outcome="dry_run")


@routes.add(
    "POST /adopt",
    allow=USERS,
    replies={201: LeaseReply, 200: LeaseReply},
    errors=["over_quota", "not_found", "nothing_to_adopt", "idempotency_mismatch", "telemetry_stale"],
)
def adopt(context: RouteContext, body: AdoptBody, idempotency_key: str | None) -> JsonReply:
    """Make a lease of the GPUs that a user is using without one. 200 is a repeated Idempotency-Key."""
    adoption = body.to_adoption()
    adoption = replace(adoption, request=with_caller_identity(adoption.request, context.token))
    return _grant_reply(
        context.service, context.service.allocator.adopt(adoption, idempotency_key, context.token_user)
    )


@routes.add("GET /leases", allow=JOB_READERS)
def list_leases(context: RouteContext, query: LeasesQuery) -> LeaseList:
    """List leases, oldest first."""
    user = context.token.user if context.token and (query.mine or context.has_expired) else query.user
    wanted = LeaseFilter(
        query.state or LIVE_STATES, user, query.team, query.job, query.node, query.after, query.limit
    )
    leases = context.service.leases
    page, after = (leases.noticed(wanted), None) if query.preempted else leases.page(wanted)
    return LeaseList(
        leases=[current_view(context.service, lease) for lease in page], next=next_page_url(after)
    )


@routes.add("GET /queue", allow=READERS)
def list_queue(context: RouteContext, query: QueueQuery) -> LeaseList:
    """List the first waiting leases, in the order of the queue."""
    waiting = context.service.leases.in_queue_order(query.limit)
    return LeaseList(leases=[current_view(context.service, lease) for lease in waiting], next=None)


@routes.add(
    "GET /leases/<lease_id>",
    allow=JOB_READERS,
    replies={200: LeaseReply},
    errors=["not_found"],
)
def get_lease(context: RouteContext, lease_id: str, query: LeaseQuery) -> JsonReply:
    """Show one lease, or wait for it to leave the queue or to be preempted."""
    service = context.service
    lease = find_lease(service, lease_id)
    if query.wait and query.state in (None, lease.state) and (lease.queued or lease.request.preemptible):
        service.leases.wait(lease, query.wait)
        lease = find_lease(service, lease_id)
    return _lease_reply(current_view(service, lease, recheck=True))


@routes.add(
    "GET /leases/<lease_id>/launch/<kind>",
    allow=JOB_READERS,
    errors=["not_found", "busy", "lease_ended", "cannot_launch"],
)
def launch(context: RouteContext, lease_id: str, kind: str, query: Query) -> LaunchReply:
    """Show the commands, environment and files that start a job: env, torchrun, ray, mpi, docker or swarm."""
    service = context.service
    launchers: dict[str, Callable[[GrantedLease], LaunchPlan]] = {
        "env": env.plan,
        "torchrun": torchrun.plan,
        "ray": ray.plan,
        "mpi": mpi.plan,
        "docker": docker.plan,
        "swarm": partial(swarm.plan, node_named=lambda name: node_view(service.status.node(name), None)),
    }
    if kind not in launchers:
        raise HttpProblem("not_found", f"There is no launcher {quoted(kind)}: use {', '.join(launchers)}.")
    lease = find_lease(service, lease_id)
    if not lease.live:
        raise HttpProblem("lease_ended", f"Lease {lease.id} is {lease.state}: ask for a new one.")
    if lease.queued:
        raise HttpProblem("busy", f"Lease {lease.id} is still queued: wait until it is active.", 1)
    try:
        plan = launchers[kind](parse_lease(current_view(service, lease)))
    except LaunchError as error:
        raise HttpProblem("cannot_launch", str(error)) from None
    return LaunchReply(lease=lease.id, kind=kind, **plan)


@routes.add(
    "POST /leases/<lease_id>/renew",
    # Counted apart, so that a runaway script does not cost its user their leases.
    allow=LEASE_OWNER._replace(rate_bucket="renewals"),
    errors=["not_found", "lease_ended", "busy", "over_quota", "telemetry_stale"],
    optional_body=True,
)
def renew(context: RouteContext, lease_id: str, body: RenewBody) -> LeaseReply:
    """Move a lease's expiry to one ttl from now, and raise its max_runtime if asked to."""
    if context.has_expired and (body.max_runtime or lease_id in context.service.state.queue.leases):
        detail = (
            "The token has expired, so it can only keep a running job as it is: ask an admin for a new one."
        )
        raise HttpProblem("unauthenticated", detail)
    lease = context.service.allocator.renew(lease_id, body.ttl, body.max_runtime, context.actor)
    return current_view(context.service, lease)


@routes.add("DELETE /leases/<lease_id>", allow=LEASE_OWNER, errors=["not_found", "busy"])
def release(context: RouteContext, lease_id: str, query: EndQuery) -> LeaseReply:
    """End a lease, and record how its job ended. It is safe to repeat."""
    lease = context.service.allocator.release(
        lease_id, query.stopped, query.exit_code, query.cause, context.actor, query.reason, query.if_queued
    )
    return current_view(context.service, lease)


@routes.add("DELETE /leases/<lease_id>/members/<member>", allow=LEASE_OWNER, errors=["not_found", "busy"])
def release_member(context: RouteContext, lease_id: str, member: str, query: ReleaseQuery) -> LeaseReply:
    """Release one member of a lease and keep the rest. It is safe to repeat."""
    lease = context.service.allocator.release_member(lease_id, member, query.stopped, context.actor)
    return current_view(context.service, lease)


def find_lease(service: Service, lease_id: str) -> Lease:
    if (lease := service.leases.get(lease_id)) is None:
        raise no_such_lease(lease_id)
    return lease


def current_view(service: Service, lease: Lease, recheck: bool = False) -> LeaseReply:
    """Renders a lease with its measured use, its place in the queue and its GPUs' present indices.

    With `recheck`, what blocks a queued lease is worked out again.
    """
    position = service.queue.position(lease, recheck) if lease.queued else None
    measured, lease = service.status.measured(lease), service.usage_recorder.with_summary(lease)
    return lease_view(
        with_current_indices(lease, service.state.cluster),
        measured,
        position,
        service.waste.warnings_for(lease),
    )


def _grant_reply(
    service: Service, result: AllocateResult | Refusal, asked: Request | None = None
) -> JsonReply:
    """Returns the reply for a granted, queued or repeated request, and raises the problem for a refusal."""
    if isinstance(result, Refusal):
        raise _refused(service, result, asked)
    lease = result.lease
    if result.repeated:
        return _lease_reply(current_view(service, lease), 200, "repeated")
    if result.blocked_by:
        position = service.queue.on_joining(lease, result.blocked_by)
        return _lease_reply(lease_view(lease, _UNMEASURED, position), 202, "queued")
    view = lease_view(lease, service.status.measured(lease) if lease.request.adopted else _UNMEASURED)
    if result.search_exhausted:
        view["search_exhausted"] = True
    return _lease_reply(view, 201, "granted")


def _lease_reply(view: LeaseReply, status: int = 200, outcome: str = "") -> JsonReply:
    headers = {} if status == 200 else {"Location": f"/leases/{view['lease']}"}
    if queue := view["queue"]:
        # Jobs further back poll less often, so that a long queue makes only a few hundred calls a second.
        headers["Retry-After"] = str(min(1 + queue["position"] // 100, 30))
    return JsonReply(view, status, headers, outcome)


def _refused(service: Service, refusal: Refusal, asked: Request | None) -> HttpProblem:
    if refusal.code == "telemetry_stale":
        cause = service.status.telemetry_problem()
        return HttpProblem(refusal.code, refusal.detail + (f" Cause: {cause}" if cause else ""))
    problem = refusal_problem(refusal)
    if asked and refusal.code in ("busy", "over_quota"):
        start = service.estimates.start_for(asked)
        problem.body["estimated_start"] = timestamp(start) if start else None
    return problem
