"""Builds /openapi.json from the route declarations, and from the types that parse and render their JSON."""

import re
from functools import cache
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter
from pydantic.alias_generators import to_camel

from promalloc.web.errors import MEDIA_TYPE, STATUS_OF, ProblemReply
from promalloc.web.route import Route
from promalloc.web.schemas.fields import Query
from promalloc.web.schemas.parsing import MAX_KEY_LENGTH
from promalloc_exporter import __version__

_PATH_VARIABLE = re.compile(r"<(?:\w+:)?(\w+)>")
_REFERENCE = "#/components/schemas/{model}"
_ERROR_HEADERS = {401: "WWW-Authenticate", 429: "Retry-After", 503: "Retry-After"}
_TOKEN = {
    "type": "http",
    "scheme": "bearer",
    "description": "From `promalloc tokens create`. Needed if the allocator was started with --tokens",
}


@cache
def openapi_document(routes: tuple[Route, ...]) -> dict[str, Any]:
    components: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if route.in_openapi:
            path = _PATH_VARIABLE.sub(r"{\1}", route.path)
            paths.setdefault(path, {})[route.method.lower()] = _operation(route, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "promalloc", "version": __version__},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {"schemas": components, "securitySchemes": {"token": _TOKEN}},
    }


def _operation(route: Route, components: dict[str, Any]) -> dict[str, Any]:
    """Describes one route, and adds the named types that it uses to `components`."""

    def content(media_type: str, body_type: Any) -> dict[str, Any]:
        # As the item of a list, a named type comes out as a reference.
        schema = TypeAdapter(list[body_type]).json_schema(ref_template=_REFERENCE)
        components.update(schema.get("$defs", {}))
        return {media_type: {"schema": schema["items"]}}

    responses = {
        str(status): {
            "description": HTTPStatus(status).phrase,
            "content": content("text/plain" if body_type is str else "application/json", body_type),
        }
        for status, body_type in (route.replies or {200: route.annotations["return"]}).items()
    }
    for status, codes in _error_codes(route).items():
        responses[str(status)] = {
            "description": " or ".join(codes),
            "content": content(MEDIA_TYPE, ProblemReply),
        }
        if header := _ERROR_HEADERS.get(status):
            responses[str(status)]["headers"] = {header: {"schema": {"type": "string"}}}
    operation: dict[str, Any] = {
        "operationId": to_camel(route.name),
        "summary": (route.handler.__doc__ or "").partition("\n")[0].removesuffix("."),
        "parameters": _parameters(route, components),
        "responses": responses,
    }
    if route.allow.roles is None:
        operation["security"] = []
    if body := route.annotations.get("body"):
        operation["requestBody"] = {
            "required": not route.optional_body,
            "content": content("application/json", body),
        }
    return operation


def _error_codes(route: Route) -> dict[int, list[str]]:
    """Returns the route's error codes by status, including those of access control and parsing."""
    codes = [*route.errors, "invalid_request", "denied", "rate_limited"]
    if route.allow.roles is not None:
        codes += ["unauthenticated", "store_unavailable"]
    if "body" in route.annotations:
        codes += ["too_large", "json_required"]
    by_status: dict[int, list[str]] = {}
    for code in sorted(codes, key=STATUS_OF.__getitem__):
        by_status.setdefault(STATUS_OF[code], []).append(code)
    return by_status


def _parameters(route: Route, components: dict[str, Any]) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in _PATH_VARIABLE.findall(route.path)
    ]
    query = route.annotations.get("query", Query).model_json_schema(ref_template=_REFERENCE)
    components.update(query.get("$defs", {}))
    for name, schema in query["properties"].items():
        if schema["default"] is None:
            del schema["default"]
        parameters.append({"name": name, "in": "query", "schema": schema})
    if "idempotency_key" in route.annotations:
        schema = {"type": "string", "minLength": 1, "maxLength": MAX_KEY_LENGTH}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": schema})
    return parameters
