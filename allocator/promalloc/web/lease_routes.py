from urllib.parse import urlencode

from flask import Blueprint, Response, request
from msgspec.structs import replace

from promalloc.core.lease import Lease
from promalloc.core.outcome import Refusal
from promalloc.service.allocator import Granted
from promalloc.service.declined import no_such_lease
from promalloc.service.service import Service
from promalloc.service.status import Measured
from promalloc.store.store import LIVE_STATES, LeaseFilter
from promalloc.web.caller import as_caller
from promalloc.web.failures import RETRY_AFTER, as_problem
from promalloc.web.inputs import LeaseQuery, LeasesQuery, Query, ReleaseQuery, RenewBody
from promalloc.web.job_inputs import AdoptBody, AllocateBody
from promalloc.web.lease_views import dry_run_view, lease_view, refusal_problem
from promalloc.web.metrics import Metrics
from promalloc.web.parsing import read_body, read_idempotency_key, read_query
from promalloc.web.problems import Problem, json_response
from promalloc.web.shapes import LeaseList, LeaseReply


def lease_routes(service: Service, metrics: Metrics) -> Blueprint:
    routes, allocator = Blueprint("leases", __name__), service.allocator

    def view(lease: Lease) -> LeaseReply:
        return _view(service, lease)

    @routes.post("/allocate")
    def allocate() -> Response:
        with metrics.duration.time():
            try:
                outcome, response = _allocate(service)
            except Exception as error:
                metrics.requests.labels(as_problem(error).body["code"]).inc()
                raise
        metrics.requests.labels(outcome).inc()
        response.call_on_close(service.ledger.recount)
        return response

    @routes.post("/adopt")
    def adopt() -> Response:
        read_query(Query)
        adoption = read_body(AdoptBody).to_adoption()
        adoption = replace(adoption, request=as_caller(adoption.request))
        return _granted(service, allocator.adopt(adoption, read_idempotency_key()))[1]

    @routes.get("/leases")
    def leases() -> Response:
        query = read_query(LeasesQuery)
        wanted = LeaseFilter(
            query.state or LIVE_STATES,
            query.user,
            query.team,
            query.job,
            query.node,
            query.after,
            query.limit,
        )
        page, after = service.store.leases(wanted)
        return json_response(LeaseList(leases=[view(lease) for lease in page], next=next_link(after)))

    @routes.get("/leases/<lease_id>")
    def lease(lease_id: str) -> Response:
        wait, found = read_query(LeaseQuery).wait, service.store.lease(lease_id)
        if found and found.queued and wait:
            service.waiters.wait(lease_id, wait)
            found = service.store.lease(lease_id)
        if found is None:
            raise no_such_lease(lease_id)
        return _lease_response(_view(service, found, anew=True))

    @routes.post("/leases/<lease_id>/renew")
    def renew(lease_id: str) -> Response:
        read_query(Query)
        return json_response(view(allocator.renew(lease_id, read_body(RenewBody, optional=True).ttl)))

    @routes.delete("/leases/<lease_id>")
    def release(lease_id: str) -> Response:
        return json_response(view(allocator.release(lease_id, read_query(ReleaseQuery).stopped)))

    @routes.delete("/leases/<lease_id>/members/<member>")
    def release_member(lease_id: str, member: str) -> Response:
        return json_response(
            view(allocator.release_member(lease_id, member, read_query(ReleaseQuery).stopped))
        )

    return routes


def next_link(after: int | str | None) -> str | None:
    return None if after is None else f"{request.path}?{urlencode({**request.args, 'after': after})}"


def _allocate(service: Service) -> tuple[str, Response]:
    # Someone who sends ?dry_run=true must not get a real lease.
    if request.query_string:
        raise Problem("invalid_request", "POST /allocate takes no query string: put the fields in the body.")
    body, key = read_body(AllocateBody), read_idempotency_key()
    asked = as_caller(body.to_request())
    if body.dry_run:
        placement = service.allocator.dry_run(asked)
        if isinstance(placement, Refusal):
            raise _refused(service, placement)
        return "dry_run", json_response(dry_run_view(placement))
    return _granted(service, service.allocator.allocate(asked, key, bool(body.wait)))


def _granted(service: Service, outcome: Granted | Refusal) -> tuple[str, Response]:
    if isinstance(outcome, Refusal):
        raise _refused(service, outcome)
    lease = outcome.lease
    if outcome.repeated:
        return "repeated", _lease_response(_view(service, lease))
    if outcome.blocked_by:
        standing = service.queue.on_joining(lease, outcome.blocked_by)
        return "queued", _lease_response(lease_view(lease, Measured(), standing), 202)
    view = lease_view(lease, service.status.measured(lease) if lease.request.adopted else Measured())
    if outcome.search_exhausted:
        view["search_exhausted"] = True
    return "granted", _lease_response(view, 201)


def _view(service: Service, lease: Lease, anew: bool = False) -> LeaseReply:
    standing = service.queue.standing(lease, anew) if lease.queued else None
    return lease_view(lease, service.status.measured(lease), standing)


def _lease_response(view: LeaseReply, status: int = 200) -> Response:
    headers = {} if status == 200 else {"Location": f"/leases/{view['lease']}"}
    if queue := view["queue"]:
        # So that a long queue's polls stay at a few hundred a second.
        headers["Retry-After"] = str(min(1 + queue["position"] // 100, 30))
    return json_response(view, status, headers)


def _refused(service: Service, refusal: Refusal) -> Problem:
    if refusal.code == "telemetry_stale":
        return Problem(
            refusal.code, f"{refusal.detail} Cause: {service.status.telemetry_problem()}", RETRY_AFTER
        )
    return refusal_problem(refusal)
