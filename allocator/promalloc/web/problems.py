"""Errors as RFC 9457 problem JSON. Programs rely on `code`; the wording is free to improve."""

from http import HTTPStatus
from math import ceil
from wsgiref.types import WSGIEnvironment

import msgspec
from flask import Response
from werkzeug.datastructures import Headers

from promalloc.web.shapes import FieldError, ProblemReply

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


class Problem(Exception):
    def __init__(self, code: str, detail: str, retry_after: float | None = None) -> None:
        super().__init__(detail)
        status = STATUS_OF[code]
        self.body = ProblemReply(
            type="about:blank", title=HTTPStatus(status).phrase, status=status, code=code, detail=detail
        )
        self.retry_after = retry_after

    def response(self) -> Response:
        headers = {"Retry-After": str(max(1, ceil(self.retry_after - 0.1)))} if self.retry_after else {}
        if self.body["code"] == "unauthenticated":
            headers["WWW-Authenticate"] = 'Bearer realm="promalloc"'
        return Response(msgspec.json.encode(self.body), self.body["status"], headers, content_type=MEDIA_TYPE)


def invalid(errors: list[FieldError]) -> Problem:
    problem = Problem("invalid_request", "; ".join(f"{each['field']}: {each['message']}" for each in errors))
    problem.body["errors"] = errors
    return problem


class _FinishedResponse(Response):
    def get_wsgi_headers(self, environ: WSGIEnvironment) -> Headers:
        """They are ASCII and have the length already. Going over them again takes a twentieth of a grant."""
        return self.headers


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return _FinishedResponse(msgspec.json.encode(body), status, headers, content_type="application/json")
