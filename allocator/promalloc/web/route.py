"""Declares routes. Flask's routing, parsing, permissions and /openapi.json all follow from a declaration.

    @routes.add("POST /leases/<lease_id>/renew", allow=LEASE_OWNER, errors=["not_found", "lease_ended"])
    def renew(context: RouteContext, lease_id: str, body: RenewBody) -> LeaseReply:
        '''Move a lease's expiry to one ttl from now.'''

A handler takes the context, the path's variables, and any of `query`, `body` and `idempotency_key`. The
annotations of `query` and `body` are the models that parse them. In /openapi.json, the handler's name is the
operationId, its docstring's first line is the summary, and its return type is the reply.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, get_type_hints
from urllib.parse import urlencode
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Response, g, request
from werkzeug.datastructures import Headers

from promalloc.model.request import ANONYMOUS
from promalloc.model.token import Token
from promalloc.service.service import Service
from promalloc.web.auth.access_control import Permission
from promalloc.web.auth.keyring import Keyring
from promalloc.web.errors import as_problem
from promalloc.web.metrics import Metrics
from promalloc.web.schemas.parsing import read_body, read_idempotency_key, read_query, reject_query

H = TypeVar("H", bound=Callable[..., object])


@dataclass(frozen=True)
class RouteContext:
    """What every handler is given."""

    service: Service
    keyring: Keyring | None
    metrics: Metrics
    routes: "tuple[Route, ...]"

    @property
    def token(self) -> Token | None:
        """The token of the current request's caller, if it sent a valid one and tokens are in use."""
        token: Token | None = g.token
        return token

    @property
    def has_expired(self) -> bool:
        """Tells whether the caller's token has expired, so that it may only serve its running jobs."""
        return bool(self.token and self.token.has_expired(self.service.tokens.now()))

    @property
    def token_user(self) -> str | None:
        return self.token.user if self.token else None

    @property
    def actor(self) -> str:
        """Who is calling, for the events."""
        return self.token_user or ANONYMOUS


class JsonReply(NamedTuple):
    """What a handler returns in place of a bare body, to set the status or headers."""

    body: object
    status: int = 200
    headers: Mapping[str, str] | None = None
    outcome: str = ""  # the label under which a counted route counts this reply


class _JsonResponse(Response):
    def get_wsgi_headers(self, environ: WSGIEnvironment) -> Headers:
        """Returns the headers as they are. Werkzeug would copy them, escape Location and add the length.

        Ours need none of that, and it is an eighth of the time that web/ spends on a grant.
        """
        return self.headers


@dataclass(frozen=True, eq=False)
class Route:
    """One method on one path."""

    method: str
    path: str
    handler: Callable[..., object]
    allow: Permission
    errors: Sequence[str] = ()  # its own error codes; openapi.py adds those of parsing and access control
    replies: Mapping[int, Any] | None = None  # body types by status, unless it is 200 with the return type
    optional_body: bool = False
    counted: bool = False  # in the metrics of requests for leases
    in_openapi: bool = True

    @property
    def name(self) -> str:
        return self.handler.__name__

    @cached_property
    def annotations(self) -> dict[str, Any]:
        return get_type_hints(self.handler)

    def respond(self, context: RouteContext, /, **path_variables: str) -> Response:
        """Answers the current request. This is the view function that Flask calls."""
        started = time.perf_counter()
        try:
            handle = partial(self.handler, context, **path_variables, **self._parse_inputs())
            result = context.service.giving_way(handle)()  # the reply for a large job is slow to build
        except Exception as error:
            if self.counted:
                context.metrics.count_request(as_problem(error).body["code"], time.perf_counter() - started)
            raise
        if isinstance(result, Response):
            return result
        body, status, headers, outcome = result if isinstance(result, JsonReply) else JsonReply(result)
        if self.counted:
            context.metrics.count_request(outcome, time.perf_counter() - started)
        return _JsonResponse(msgspec.json.encode(body), status, headers, content_type="application/json")

    def _parse_inputs(self) -> dict[str, object]:
        environ, wanted = request.environ, self.annotations
        inputs: dict[str, object] = {}
        if "query" in wanted:
            inputs["query"] = read_query(request.args, wanted["query"])
        elif self.method != "GET" and environ.get("QUERY_STRING"):
            # Someone who sends ?dry_run=true must not get a real lease.
            reject_query(request.args, has_body="body" in wanted)
        if "body" in wanted:
            inputs["body"] = read_body(environ, wanted["body"], self.optional_body)
        if "idempotency_key" in wanted:
            inputs["idempotency_key"] = read_idempotency_key(environ)
        return inputs


class RouteList(list[Route]):
    """The routes that one module declares."""

    def add(self, method_and_path: str, *, allow: Permission, **options: Any) -> Callable[[H], H]:
        """Returns a decorator that declares a route. The options are the fields of `Route`."""
        method, path = method_and_path.split(maxsplit=1)

        def declare(handler: H) -> H:
            self.append(Route(method, path, handler, allow, **options))
            return handler

        return declare


def next_page_url(cursor: int | str | None, name: str = "after") -> str | None:
    """Returns the current URL with the parameter `name` set to the cursor, or None if there is none."""
    return None if cursor is None else f"{request.path}?{urlencode({**request.args, name: cursor})}"
