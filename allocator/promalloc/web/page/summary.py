"""Renders what every view has: the totals, the notices, and who is looking."""

from collections.abc import Iterator

from msgspec.structs import replace

from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.token import Token
from promalloc.model.units import counted
from promalloc.service.views.overview import Overview
from promalloc.web.page.paging import Json
from promalloc.web.route import RouteContext
from promalloc.web.schemas.cluster import cluster_view

_SHORT_JOB = 3600  # seconds
_MAX_WARNINGS = 5


def render(context: RouteContext, overview: Overview) -> Json:
    token = context.token
    return {
        "now": overview.now,
        "cluster": cluster_view(overview.totals),
        "simulated": overview.simulated_nodes,
        "problems": len(overview.trouble) + len(overview.waste),
        "caller": {"user": token.user, "role": token.role} if token else None,
        "notices": [
            dict(zip(("level", "title", "text"), each, strict=True)) for each in _notices(context, overview)
        ],
    }


def available(overview: Overview, token: Token | None) -> list[Json]:
    """Lists what the caller could have of each model: with no time limit, and for a short job."""
    terms = Request(user=token.user, team=token.team) if token else Request()
    short = overview.available(replace(terms, max_runtime=_SHORT_JOB))
    return [
        {"model": model, **each._asdict(), "for_an_hour": short[model].gpus}
        for model, each in overview.available(terms).items()
    ]


def _notices(context: RouteContext, overview: Overview) -> Iterator[tuple[str, str, str]]:
    status, keyring, nodes = context.service.status, context.keyring, overview.totals.nodes
    if stale := status.telemetry_problem():
        yield "error", "Telemetry is stale.", f"No node has a fresh reading, so nothing is granted: {stale}"
    elif any(nodes.values()) and not nodes[NodeState.READY]:
        states = ", ".join(f"{count} {state}" for state, count in nodes.items() if count)
        yield "error", "No node is ready, so nothing is granted.", f"Nodes: {states}."
    elif 2 * (silent := nodes[NodeState.LOST] + nodes[NodeState.DOWN] + nodes[NodeState.STALE]) > sum(
        nodes.values()
    ):
        yield (
            "error",
            "Most nodes do not answer.",
            f"That is {silent} of {counted(sum(nodes.values()), 'node')}.",
        )
    if problem := context.service.ledger.store_problem:
        yield "error", "The database cannot be written.", problem
    warnings = [
        *status.warnings(),
        *([f"token file: {keyring.warning}"] if keyring and keyring.warning else []),
    ]
    yield from (("warning", "Warning:", each) for each in warnings[:_MAX_WARNINGS] if each != stale)
