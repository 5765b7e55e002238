"""The routes that show, drain and forget nodes, and those that let exporters join the cluster."""

from flask import request

from promalloc.service.errors import ApiError
from promalloc.service.service import Service
from promalloc.service.views.status import NodeView
from promalloc.web.auth.access_control import ADMINS, EXPORTERS, JOB_READERS, READERS
from promalloc.web.errors import HttpProblem
from promalloc.web.route import RouteContext, RouteList, next_page_url
from promalloc.web.schemas.fields import Query
from promalloc.web.schemas.nodes import (
    AnnounceBody,
    DrainBody,
    ForgottenReply,
    NewcomerList,
    NewcomerReply,
    NodeList,
    NodeReply,
    NodesQuery,
    TargetGroup,
    UndrainQuery,
    newcomer_view,
    node_view,
)

routes = RouteList()
_ANNOUNCE_RETRY_AFTER = 60  # a full list of newcomers waits for an operator


@routes.add("GET /nodes", allow=READERS)
def list_nodes(context: RouteContext, query: NodesQuery) -> NodeList:
    """List nodes in order of name."""
    page, after = context.service.status.nodes(query.state, query.after, query.limit)
    return NodeList(nodes=[_view(context.service, node) for node in page], next=next_page_url(after))


@routes.add("GET /nodes/<path:name>", allow=JOB_READERS, errors=["not_found"])
def get_node(context: RouteContext, name: str) -> NodeReply:
    """Show one node."""
    return _view(context.service, context.service.status.node(name))


@routes.add("POST /nodes/<path:name>/drain", allow=ADMINS, errors=["not_found"], optional_body=True)
def drain(context: RouteContext, name: str, body: DrainBody) -> NodeReply:
    """Stop placing new work on a node or on one of its GPUs, now or at a later time."""
    if body.at is None and body.duration is None:
        context.service.allocator.set_drain(name, body.reason or "", body.gpu, context.actor)
    else:
        context.service.bookings.plan_maintenance(
            name, body.at, body.duration, body.reason or "", context.actor
        )
    return get_node(context, name)


@routes.add("DELETE /nodes/<path:name>/drain", allow=ADMINS, errors=["not_found"])
def undrain(context: RouteContext, name: str, query: UndrainQuery) -> NodeReply:
    """Put a node, or one of its GPUs, back in service. If the node is not drained, cancel its maintenance."""
    if query.gpu is None:
        context.service.bookings.end_maintenance(name, context.actor)
    context.service.allocator.set_drain(name, None, query.gpu, context.actor)
    return get_node(context, name)


@routes.add("DELETE /nodes/<path:name>", allow=ADMINS, errors=["not_found", "node_in_use"])
def forget(context: RouteContext, name: str) -> ForgottenReply:
    """Remove a lost node from the cluster."""
    context.service.refresher.forget(name, context.actor)
    return ForgottenReply(forgotten=name)


@routes.add("POST /announce", allow=EXPORTERS)
def announce(context: RouteContext, body: AnnounceBody) -> NewcomerReply:
    """Ask, as an exporter, to be scraped."""
    # The host comes from the connection, so that nobody can have another machine scraped.
    host = str(request.remote_addr)
    try:
        return newcomer_view(context.service.newcomers.announce(body.node, host, body.port))
    except ApiError as error:
        if error.code == "rate_limited":
            raise HttpProblem(error.code, error.detail, _ANNOUNCE_RETRY_AFTER) from None
        raise


@routes.add("GET /newcomers", allow=READERS)
def list_newcomers(context: RouteContext, query: Query) -> NewcomerList:
    """List the exporters that have announced themselves."""
    return NewcomerList(newcomers=list(map(newcomer_view, context.service.newcomers.all())), next=None)


@routes.add("POST /newcomers/<path:name>/accept", allow=ADMINS, errors=["not_found"])
def accept(context: RouteContext, name: str) -> NewcomerReply:
    """Accept a newcomer, by its address or its node's name."""
    return newcomer_view(context.service.newcomers.decide(name, accept=True, actor=context.actor))


@routes.add("POST /newcomers/<path:name>/reject", allow=ADMINS, errors=["not_found"])
def reject(context: RouteContext, name: str) -> NewcomerReply:
    """Reject a newcomer, by its address or its node's name."""
    return newcomer_view(context.service.newcomers.decide(name, accept=False, actor=context.actor))


@routes.add("GET /targets", allow=READERS)
def list_targets(context: RouteContext) -> list[TargetGroup]:
    """List the accepted exporters, in the format of Prometheus's HTTP service discovery."""
    accepted = context.service.newcomers.accepted_targets()
    return [TargetGroup(targets=accepted, labels={})] if accepted else []


def _view(service: Service, node: NodeView) -> NodeReply:
    return node_view(node, service.refresher.last_seen(node.config.spec.name))
