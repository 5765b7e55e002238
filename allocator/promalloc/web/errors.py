"""Turns every error into RFC 9457 problem JSON. Programs rely on `code`, so the wording may change."""

import logging
from http import HTTPStatus
from math import ceil
from typing import Any, NotRequired
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Response
from typing_extensions import TypedDict
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from promalloc.service.errors import ApiError
from promalloc.store.errors import StoreError

log = logging.getLogger(__name__)
MEDIA_TYPE = "application/problem+json"
STATUS_OF = {
    "invalid_request": 400,
    "unauthenticated": 401,
    "denied": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "busy": 409,
    "over_quota": 409,
    "nothing_to_adopt": 409,
    "node_in_use": 409,
    "lease_ended": 410,
    "too_large": 413,
    "json_required": 415,
    "never_fits": 422,
    "idempotency_mismatch": 422,
    "cannot_launch": 422,
    "rate_limited": 429,
    "queue_full": 429,
    "internal_error": 500,
    "telemetry_stale": 503,
    "store_unavailable": 503,
}
_DEFAULT_RETRY_AFTER = {"rate_limited": 2, "store_unavailable": 5, "telemetry_stale": 5}  # seconds


class FieldError(TypedDict):
    field: str
    message: str


class RefusalReason(TypedDict):
    reason: str
    nodes: int
    waiting_helps: bool
    detail: str
    rule: str | None


class NearestMiss(TypedDict):
    node: str
    reason: str
    waiting_helps: bool
    detail: str
    have: float | None
    need: float | None
    rule: str | None


class ProblemReply(TypedDict):
    type: str
    title: str
    status: int
    code: str
    detail: str
    errors: NotRequired[list[FieldError]]
    rule: NotRequired[str]
    estimated_start: NotRequired[str | None]
    reasons: NotRequired[list[RefusalReason]]
    nearest: NotRequired[list[NearestMiss]]
    suggestion: NotRequired[dict[str, Any] | None]
    search_exhausted: NotRequired[bool]


class HttpProblem(Exception):
    """An error reply. Raise it anywhere in a request to send it."""

    def __init__(self, code: str, detail: str, retry_after: float | None = None) -> None:
        super().__init__(detail)
        status = STATUS_OF[code]
        self.body = ProblemReply(
            type="about:blank", title=HTTPStatus(status).phrase, status=status, code=code, detail=detail
        )
        self.retry_after = retry_after or _DEFAULT_RETRY_AFTER.get(code)

    def response(self) -> Response:
        headers = {"Retry-After": str(max(1, ceil(self.retry_after - 0.1)))} if self.retry_after else {}
        if self.body["code"] == "unauthenticated":
            headers["WWW-Authenticate"] = 'Bearer realm="promalloc"'
        return Response(msgspec.json.encode(self.body), self.body["status"], headers, content_type=MEDIA_TYPE)


def invalid_fields(*errors: FieldError) -> HttpProblem:
    """Returns a 400 that names each bad field."""
    detail = "; ".join(f"{each['field']}: {each['message']}" for each in errors)
    problem = HttpProblem("invalid_request", detail)
    problem.body["errors"] = list(errors)
    return problem


def as_problem(error: Exception) -> HttpProblem:
    """Returns the reply for an exception. An unexpected one is a 500 that reveals nothing about it."""
    match error:
        case HttpProblem():
            return error
        case ApiError():
            return HttpProblem(error.code, error.detail)
        case StoreError():
            return HttpProblem(
                "store_unavailable",
                f"The lease database cannot be used: {error}. A change may or may not have been made: "
                "retry the call, with the same Idempotency-Key if it asks for a lease.",
            )
        case NotFound():
            return HttpProblem("not_found", "There is no such route: see /openapi.json.")
        case MethodNotAllowed():
            methods = ", ".join(sorted(error.valid_methods or ()))
            return HttpProblem("method_not_allowed", f"This route takes {methods}.")
        case HTTPException():
            return HttpProblem("invalid_request", error.description or "The request is not valid HTTP.")
    return HttpProblem("internal_error", "The allocator failed on this request: its log has the cause.")


def error_response(error: Exception, environ: WSGIEnvironment) -> Response:
    """Returns the response for an exception, and logs the exception if it was unexpected."""
    problem = as_problem(error)
    if problem.body["code"] == "internal_error":
        log.error("%s %r failed", environ["REQUEST_METHOD"], environ.get("PATH_INFO"), exc_info=error)
    response = problem.response()
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    return response
