from flask import Blueprint, Response

from promalloc.service.service import Service
from promalloc.service.status import NodeStatus
from promalloc.web.inputs import DrainBody, NodesQuery, Query
from promalloc.web.lease_routes import next_link
from promalloc.web.node_views import cluster_view, node_view
from promalloc.web.parsing import read_body, read_query
from promalloc.web.problems import json_response
from promalloc.web.shapes import NodeList, NodeReply


def node_routes(service: Service) -> Blueprint:
    routes = Blueprint("nodes", __name__)

    def view(node: NodeStatus) -> NodeReply:
        return node_view(node, service.refresher.last_seen(node.machine.spec.name))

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
        service.allocator.set_drain(name, read_body(DrainBody, optional=True).reason or "")
        return node(name)

    @routes.delete("/nodes/<path:name>/drain")
    def undrain(name: str) -> Response:
        read_query(Query)
        service.allocator.set_drain(name, None)
        return node(name)

    return routes
