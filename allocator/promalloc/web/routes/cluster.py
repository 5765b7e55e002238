"""The routes about the whole cluster and the allocator itself: totals, health and metrics."""

from typing import Any

from flask import Response
from prometheus_client import generate_latest

from promalloc.store.errors import StoreError
from promalloc.web.auth.access_control import PUBLIC, READERS, token_file_unusable
from promalloc.web.errors import HttpProblem
from promalloc.web.openapi import openapi_document
from promalloc.web.route import RouteContext, RouteList
from promalloc.web.schemas.cluster import (
    ClusterReply,
    Health,
    Readiness,
    TroubleList,
    cluster_view,
    trouble_view,
)
from promalloc_exporter import __version__

routes = RouteList()
_CAUSE_HIDDEN = "call with a viewer's token to see why"


@routes.add("GET /cluster", allow=READERS)
def get_cluster(context: RouteContext) -> ClusterReply:
    """Show the totals of nodes, GPUs, cores, memory and leases."""
    return cluster_view(context.service.status.totals())


@routes.add("GET /trouble", allow=READERS)
def list_trouble(context: RouteContext) -> TroubleList:
    """List the nodes, GPUs, leases, reservations and newcomers that need attention, each with its remedy."""
    return TroubleList(trouble=list(map(trouble_view, context.service.trouble())))


@routes.add("GET /-/healthy", allow=PUBLIC._replace(rate_bucket=None))
def healthy(context: RouteContext) -> Health:
    """Check that the process answers."""
    return Health(status="healthy", version=__version__)


@routes.add("GET /-/ready", allow=PUBLIC, errors=["telemetry_stale", "store_unavailable"])
def ready(context: RouteContext) -> Readiness:
    """Check that the allocator can grant leases. Only callers who may read the cluster are told details."""
    service, keyring, token = context.service, context.keyring, context.token
    may_read = keyring is None or (token is not None and READERS.includes(token.role))
    if keyring is not None:
        keyring.reload()
        if keyring.problem:
            raise token_file_unusable()
    if cause := service.ledger.store_problem:
        raise StoreError(cause if may_read else _CAUSE_HIDDEN)
    if cause := service.status.telemetry_problem():
        detail = f"No node has a fresh reading: {cause if may_read else _CAUSE_HIDDEN}"
        raise HttpProblem("telemetry_stale", detail)
    if not may_read:
        return Readiness(status="ready", telemetry="", warnings=[])
    warnings = service.status.warnings()
    warnings += [f"token file: {keyring.warning}"] if keyring and keyring.warning else []
    return Readiness(status="ready", telemetry=service.refresher.source.description, warnings=warnings)


@routes.add("GET /metrics", allow=READERS, replies={200: str})
def metrics(context: RouteContext) -> Response:
    """Show the allocator's metrics in the Prometheus text format."""
    text = generate_latest(context.metrics.registry)
    return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")


@routes.add("GET /openapi.json", allow=PUBLIC)
def openapi(context: RouteContext) -> dict[str, Any]:
    """Show this description of the API."""
    return openapi_document(context.routes)
