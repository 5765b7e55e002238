"""Every exception as a problem."""

import logging
from wsgiref.types import WSGIEnvironment

from flask import Response
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound, RequestEntityTooLarge

from promalloc.service.errors import ApiError
from promalloc.store.errors import StoreError
from promalloc.web.parsing import MAX_BODY_BYTES
from promalloc.web.problems import Problem

log = logging.getLogger(__name__)
RETRY_AFTER = 5
_RETRY_AFTER_OF = {"rate_limited": 60, "store_unavailable": RETRY_AFTER}


def failure_response(error: Exception, environ: WSGIEnvironment) -> Response:
    problem = as_problem(error)
    if problem.body["code"] == "internal_error":
        log.error("%s %r failed", environ["REQUEST_METHOD"], environ.get("PATH_INFO"), exc_info=error)
    response = problem.response()
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    return response


def as_problem(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case ApiError():
            return Problem(error.code, error.detail, _RETRY_AFTER_OF.get(error.code))
        case StoreError():
            detail = (
                f"The lease database cannot be used: {error}. A change may or may not have been made: "
                "retry the call, with the same Idempotency-Key if it asks for a lease."
            )
            return Problem("store_unavailable", detail, RETRY_AFTER)
        case RequestEntityTooLarge():
            return too_large()
        case NotFound():
            return Problem("not_found", "There is no such route: see /openapi.json.")
        case MethodNotAllowed():
            return Problem(
                "method_not_allowed", f"This route takes {', '.join(sorted(error.valid_methods or ()))}."
            )
        case HTTPException():
            return Problem("invalid_request", error.description or "The request is not valid HTTP.")
    return Problem("internal_error", "The allocator failed on this request: its log has the cause.")


def too_large() -> Problem:
    return Problem("too_large", f"A body may have at most {MAX_BODY_BYTES // 1024}KiB: send a smaller one.")
