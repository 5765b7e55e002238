"""The API's description, made from the same types that parse requests and shape replies."""

import re
from functools import cache
from http import HTTPStatus
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from promalloc.launch.plan import LaunchReply
from promalloc.web import inputs, shapes
from promalloc.web.field_types import Body
from promalloc.web.job_inputs import AdoptBody, AllocateBody
from promalloc.web.parsing import MAX_KEY_LENGTH
from promalloc.web.problems import MEDIA_TYPE, STATUS_OF
from promalloc.web.usage_routes import UsageQuery, UsageReply
from promalloc_exporter import __version__


class _Operation(NamedTuple):
    name: str
    route: str
    summary: str
    replies: dict[int, Any]
    codes: str = ""
    body: type[Body] | None = None
    query: type[inputs.Query] = inputs.Query


_BODY_CODES = "invalid_request too_large json_required store_unavailable"
_OPEN = ("healthy", "ready", "openapi")
_GRANTING = (AllocateBody, AdoptBody)
_ERROR_HEADERS = {401: "WWW-Authenticate", 429: "Retry-After", 503: "Retry-After"}
_TOKEN = {
    "type": "http",
    "scheme": "bearer",
    "description": "From `promalloc tokens create`. Needed if the allocator was started with --tokens",
}
_OPERATIONS = (
    _Operation(
        "allocate",
        "post /allocate",
        "Grant all the workers or none. 202 is queued. 200 is a dry run, or a repeat of an Idempotency-Key",
        {201: shapes.LeaseReply, 202: shapes.LeaseReply, 200: shapes.LeaseReply | shapes.DryRunReply},
        f"{_BODY_CODES} denied busy over_quota queue_full never_fits idempotency_mismatch telemetry_stale",
        AllocateBody,
    ),
    _Operation(
        "adopt",
        "post /adopt",
        "Make a lease of the GPUs that a user took by hand. 200 is a repeat of an Idempotency-Key",
        {201: shapes.LeaseReply, 200: shapes.LeaseReply},
        f"{_BODY_CODES} denied over_quota not_found nothing_to_adopt idempotency_mismatch telemetry_stale",
        AdoptBody,
    ),
    _Operation(
        "listLeases",
        "get /leases",
        "List leases, oldest first",
        {200: shapes.LeaseList},
        "invalid_request store_unavailable",
        query=inputs.LeasesQuery,
    ),
    _Operation(
        "getLease",
        "get /leases/{lease_id}",
        "One lease",
        {200: shapes.LeaseReply},
        "invalid_request not_found store_unavailable",
        query=inputs.LeaseQuery,
    ),
    _Operation(
        "launch",
        "get /leases/{lease_id}/launch/{kind}",
        "Commands, environment and files for env, torchrun, ray, mpi, docker or swarm",
        {200: LaunchReply},
        "invalid_request not_found busy lease_ended cannot_launch store_unavailable",
    ),
    _Operation(
        "renew",
        "post /leases/{lease_id}/renew",
        "Move the deadline to one ttl from now",
        {200: shapes.LeaseReply},
        f"{_BODY_CODES} denied not_found lease_ended",
        inputs.RenewBody,
    ),
    _Operation(
        "release",
        "delete /leases/{lease_id}",
        "End a lease; safe to repeat",
        {200: shapes.LeaseReply},
        "invalid_request not_found store_unavailable",
        query=inputs.ReleaseQuery,
    ),
    _Operation(
        "releaseMember",
        "delete /leases/{lease_id}/members/{member}",
        "Give one member back and keep the rest; safe to repeat",
        {200: shapes.LeaseReply},
        "invalid_request not_found busy store_unavailable",
        query=inputs.ReleaseQuery,
    ),
    _Operation(
        "listNodes",
        "get /nodes",
        "List nodes by name",
        {200: shapes.NodeList},
        "invalid_request",
        query=inputs.NodesQuery,
    ),
    _Operation("getNode", "get /nodes/{name}", "One node", {200: shapes.NodeReply}, "not_found"),
    _Operation(
        "drain",
        "post /nodes/{name}/drain",
        "Give a node, or one GPU, no new work",
        {200: shapes.NodeReply},
        f"{_BODY_CODES} not_found",
        inputs.DrainBody,
    ),
    _Operation(
        "undrain",
        "delete /nodes/{name}/drain",
        "Put a node, or one GPU, back in service",
        {200: shapes.NodeReply},
        "invalid_request not_found store_unavailable",
        query=inputs.UndrainQuery,
    ),
    _Operation(
        "forget",
        "delete /nodes/{name}",
        "Forget a lost node",
        {200: shapes.ForgottenReply},
        "invalid_request not_found node_in_use store_unavailable",
    ),
    _Operation(
        "listEvents",
        "get /events",
        "The latest changes to nodes and GPUs, oldest first",
        {200: shapes.EventList},
        "invalid_request",
        query=inputs.EventsQuery,
    ),
    _Operation(
        "announce",
        "post /announce",
        "An exporter asks to be scraped",
        {200: shapes.NewcomerReply},
        f"{_BODY_CODES} rate_limited",
        inputs.AnnounceBody,
    ),
    _Operation(
        "listNewcomers",
        "get /newcomers",
        "The exporters that have announced themselves",
        {200: shapes.NewcomerList},
        "invalid_request store_unavailable",
    ),
    *(
        _Operation(
            verb,
            f"post /newcomers/{{name}}/{verb}",
            f"{verb.title()} a newcomer, by its address or its node's name",
            {200: shapes.NewcomerReply},
            "invalid_request not_found store_unavailable",
        )
        for verb in ("accept", "reject")
    ),
    _Operation(
        "listTargets",
        "get /targets",
        "Accepted exporters, for Prometheus's http_sd",
        {200: list[shapes.TargetGroup]},
        "store_unavailable",
    ),
    _Operation(
        "getUsage",
        "get /usage",
        "GPU-hours granted and used",
        {200: UsageReply},
        "invalid_request store_unavailable",
        query=UsageQuery,
    ),
    _Operation("getCluster", "get /cluster", "Totals", {200: shapes.ClusterReply}),
    _Operation("healthy", "get /-/healthy", "Whether the process answers", {200: shapes.Health}),
    _Operation(
        "ready",
        "get /-/ready",
        "Whether it can grant",
        {200: shapes.Readiness},
        "telemetry_stale store_unavailable",
    ),
    _Operation("metrics", "get /metrics", "Metrics in the Prometheus text format", {200: str}),
    _Operation("openapi", "get /openapi.json", "This document", {200: dict[str, Any]}),
)


@cache
def openapi_document() -> dict[str, Any]:
    components: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for operation in _OPERATIONS:
        method, path = operation.route.split()
        paths.setdefault(path, {})[method] = _describe(operation, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "promalloc", "version": __version__},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {"schemas": components, "securitySchemes": {"token": _TOKEN}},
    }


def _describe(operation: _Operation, components: dict[str, Any]) -> dict[str, Any]:
    def content(media_type: str, shape: Any) -> dict[str, Any]:
        # As the item of a list, a named type comes out as a reference.
        schema = TypeAdapter(list[shape]).json_schema(ref_template="#/components/schemas/{model}")
        components.update(schema.get("$defs", {}))
        return {media_type: {"schema": schema["items"]}}

    responses = {
        str(status): {
            "description": HTTPStatus(status).phrase,
            "content": content("text/plain" if shape is str else "application/json", shape),
        }
        for status, shape in operation.replies.items()
    }
    # The gate may refuse any call, and so may the HTTP server.
    general = "invalid_request denied rate_limited"
    if operation.name not in _OPEN:
        general += " unauthenticated store_unavailable"
    possible = dict.fromkeys(f"{operation.codes} {general}".split())
    for status in sorted({STATUS_OF[code] for code in possible}):
        codes = " or ".join(code for code in possible if STATUS_OF[code] == status)
        responses[str(status)] = {"description": codes, "content": content(MEDIA_TYPE, shapes.ProblemReply)}
        if header := _ERROR_HEADERS.get(status):
            responses[str(status)]["headers"] = {header: {"schema": {"type": "string"}}}
    described: dict[str, Any] = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": _parameters(operation),
        "responses": responses,
    }
    if operation.name in _OPEN:
        described["security"] = []
    if operation.body:
        described["requestBody"] = {
            "required": operation.body in (*_GRANTING, inputs.AnnounceBody),
            "content": content("application/json", operation.body),
        }
    return described


def _parameters(operation: _Operation) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", operation.route)
    ]
    for name, schema in operation.query.model_json_schema()["properties"].items():
        if schema["default"] is None:
            del schema["default"]
        parameters.append({"name": name, "in": "query", "schema": schema})
    if operation.body in _GRANTING:
        schema = {"type": "string", "minLength": 1, "maxLength": MAX_KEY_LENGTH}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": schema})
    return parameters
