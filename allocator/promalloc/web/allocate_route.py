"""POST /allocate."""

import time
from wsgiref.types import WSGIEnvironment

from promalloc.scheduler.outcome import Refusal
from promalloc.service.service import Service
from promalloc.web.auth.tokens import Token
from promalloc.web.caller import as_caller
from promalloc.web.failures import as_problem
from promalloc.web.job_inputs import AllocateBody
from promalloc.web.lease_answers import Answer, granted, refused
from promalloc.web.lease_views import dry_run_view
from promalloc.web.metrics import Metrics
from promalloc.web.parsing import body_of, idempotency_key_of
from promalloc.web.problems import Problem


def allocate(service: Service, metrics: Metrics, environ: WSGIEnvironment, token: Token | None) -> Answer:
    started = time.perf_counter()
    try:
        answer = _answer(service, environ, token)
    except Exception as error:
        metrics.note_request(as_problem(error).body["code"], time.perf_counter() - started)
        raise
    metrics.note_request(answer.outcome, time.perf_counter() - started)
    return answer


def _answer(service: Service, environ: WSGIEnvironment, token: Token | None) -> Answer:
    # Someone who sends ?dry_run=true must not get a real lease.
    if environ.get("QUERY_STRING"):
        raise Problem("invalid_request", "POST /allocate takes no query string: put the fields in the body.")
    body, key = body_of(environ, AllocateBody), idempotency_key_of(environ)
    asked = as_caller(body.to_request(), token)
    if not body.dry_run:
        return granted(service, service.allocator.allocate(asked, key, bool(body.wait)))
    placement = service.allocator.dry_run(asked)
    if isinstance(placement, Refusal):
        raise refused(service, placement)
    return Answer(dry_run_view(placement), 200, {}, "dry_run")
