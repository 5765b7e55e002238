from flask import Blueprint, Response, request

from promalloc.service.nodes.newcomers import Newcomer
from promalloc.service.service import Service
from promalloc.web.inputs import AnnounceBody, Query
from promalloc.web.lease_views import timestamp
from promalloc.web.parsing import read_body, read_query
from promalloc.web.problems import json_response
from promalloc.web.shapes import NewcomerList, NewcomerReply, TargetGroup


def discovery_routes(service: Service) -> Blueprint:
    routes, newcomers = Blueprint("discovery", __name__), service.newcomers

    @routes.post("/announce")
    def announce() -> Response:
        read_query(Query)
        body = read_body(AnnounceBody)
        # The host comes from the connection, so that nobody can have another machine scraped.
        return json_response(_view(newcomers.announce(body.node, str(request.remote_addr), body.port)))

    @routes.get("/newcomers")
    def listed() -> Response:
        read_query(Query)
        return json_response(NewcomerList(newcomers=list(map(_view, newcomers.all())), next=None))

    @routes.post("/newcomers/<path:name>/accept")
    def accept(name: str) -> Response:
        read_query(Query)
        return json_response(_view(newcomers.decide(name, accept=True)))

    @routes.post("/newcomers/<path:name>/reject")
    def reject(name: str) -> Response:
        read_query(Query)
        return json_response(_view(newcomers.decide(name, accept=False)))

    @routes.get("/targets")
    def targets() -> Response:
        accepted = service.newcomers.accepted_targets()
        return json_response([TargetGroup(targets=accepted, labels={})] if accepted else [])

    return routes


def _view(newcomer: Newcomer) -> NewcomerReply:
    address, node, state, since, _ = newcomer
    return {"address": address, "node": node, "state": state, "since": timestamp(since)}
