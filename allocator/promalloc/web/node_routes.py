from flask import Blueprint, Response

from promalloc.service.service import Service
from promalloc.service.views.status import NodeView
from promalloc.web.inputs import DrainBody, EventsQuery, NodesQuery, Query, UndrainQuery
from promalloc.web.lease_routes import next_link
from promalloc.web.node_views import cluster_view, event_view, node_view
from promalloc.web.parsing import read_body, read_query
from promalloc.web.problems import json_response
from promalloc.web.shapes import EventList, ForgottenReply, NodeList, NodeReply


def node_routes(service: Service) -> Blueprint:
    routes = Blueprint("nodes", __name__)

    def view(node: NodeView) -> NodeReply:
        return node_view(node, service.refresher.last_seen(node.config.spec.name))

    @routes.get("/cluster")
    def cluster() -> Response:
        return json_response(cluster_view(service.status.totals()))

    @routes.get("/nodes")
    def nodes() -> Response:
        query = read_query(NodesQuery)
        page, after = service.status.nodes(query.state, query.after, query.limit)
        return json_response(NodeList(nodes=[view(node) for node in page], next=next_link(after)))

    @routes.get("/nodes/<path:name>")
    def node(name: str) -> Response:
        return json_response(view(service.status.node(name)))

    @routes.post("/nodes/<path:name>/drain")
    def drain(name: str) -> Response:
        read_query(Query)
        body = read_body(DrainBody, optional=True)
        service.allocator.set_drain(name, body.reason or "", body.gpu)
        return node(name)

    @routes.delete("/nodes/<path:name>/drain")
    def undrain(name: str) -> Response:
        service.allocator.set_drain(name, None, read_query(UndrainQuery).gpu)
        return node(name)

    @routes.delete("/nodes/<path:name>")
    def forget(name: str) -> Response:
        read_query(Query)
        service.refresher.forget(name)
        return json_response(ForgottenReply(forgotten=name))

    @routes.get("/events")
    def events() -> Response:
        query = read_query(EventsQuery)
        found = [
            each for each in service.events.all() if each.id > query.after and query.node in (None, each.node)
        ]
        page = found[: query.limit]
        after = page[-1].id if len(found) > len(page) else None
        return json_response(EventList(events=list(map(event_view, page)), next=next_link(after)))

    return routes
