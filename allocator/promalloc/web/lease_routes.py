from urllib.parse import urlencode

from flask import Blueprint, Response, g, request
from msgspec.structs import replace

from promalloc.model.lease import Lease
from promalloc.service.errors import no_such_lease
from promalloc.service.service import Service
from promalloc.store.store import LIVE_STATES, LeaseFilter
from promalloc.web import allocate_route
from promalloc.web.caller import as_caller
from promalloc.web.inputs import LeaseQuery, LeasesQuery, Query, ReleaseQuery, RenewBody
from promalloc.web.job_inputs import AdoptBody
from promalloc.web.lease_answers import current_view, granted, lease_answer
from promalloc.web.metrics import Metrics
from promalloc.web.parsing import idempotency_key_of, read_body, read_query
from promalloc.web.problems import json_response
from promalloc.web.shapes import LeaseList, LeaseReply


def lease_routes(service: Service, metrics: Metrics) -> Blueprint:
    routes, allocator = Blueprint("leases", __name__), service.allocator

    def view(lease: Lease) -> LeaseReply:
        return current_view(service, lease)

    @routes.post("/allocate")
    def allocate() -> Response:
        return allocate_route.allocate(service, metrics, request.environ, g.token).response()

    @routes.post("/adopt")
    def adopt() -> Response:
        read_query(Query)
        adoption = read_body(AdoptBody).to_adoption()
        adoption = replace(adoption, request=as_caller(adoption.request, g.token))
        return granted(service, allocator.adopt(adoption, idempotency_key_of(request.environ))).response()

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
        page, after = service.leases.page(wanted)
        return json_response(LeaseList(leases=[view(lease) for lease in page], next=next_link(after)))

    @routes.get("/leases/<lease_id>")
    def lease(lease_id: str) -> Response:
        wait, found = read_query(LeaseQuery).wait, service.leases.get(lease_id)
        if found and found.queued and wait:
            service.leases.wait(lease_id, wait)
            found = service.leases.get(lease_id)
        if found is None:
            raise no_such_lease(lease_id)
        return lease_answer(current_view(service, found, anew=True)).response()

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
