"""From what the allocator did with a request to the reply's status, headers and body."""

from typing import NamedTuple

from flask import Response

from promalloc.cluster.numbering import with_current_indices
from promalloc.model.lease import Lease
from promalloc.scheduler.outcome import Refusal
from promalloc.service.allocator import AllocateResult
from promalloc.service.service import Service
from promalloc.service.views.status import MeasuredLease
from promalloc.web.failures import RETRY_AFTER
from promalloc.web.lease_views import lease_view, refusal_problem
from promalloc.web.problems import Problem, json_response
from promalloc.web.shapes import DryRunReply, LeaseReply

_UNMEASURED = MeasuredLease()


class Answer(NamedTuple):
    view: LeaseReply | DryRunReply
    status: int
    headers: dict[str, str]
    outcome: str  # for the metrics of POST /allocate

    def response(self) -> Response:
        return json_response(self.view, self.status, self.headers)


def granted(service: Service, outcome: AllocateResult | Refusal) -> Answer:
    if isinstance(outcome, Refusal):
        raise refused(service, outcome)
    lease = outcome.lease
    if outcome.repeated:
        return lease_answer(current_view(service, lease), 200, "repeated")
    if outcome.blocked_by:
        status = service.queue.on_joining(lease, outcome.blocked_by)
        return lease_answer(lease_view(lease, _UNMEASURED, status), 202, "queued")
    view = lease_view(lease, service.status.measured(lease) if lease.request.adopted else _UNMEASURED)
    if outcome.search_exhausted:
        view["search_exhausted"] = True
    return lease_answer(view, 201, "granted")


def refused(service: Service, refusal: Refusal) -> Problem:
    if refusal.code == "telemetry_stale":
        cause = service.status.telemetry_problem()
        return Problem(refusal.code, refusal.detail + (f" Cause: {cause}" if cause else ""), RETRY_AFTER)
    return refusal_problem(refusal)


def current_view(service: Service, lease: Lease, anew: bool = False) -> LeaseReply:
    status = service.queue.position(lease, anew) if lease.queued else None
    measured = service.status.measured(lease)
    return lease_view(with_current_indices(lease, service.state.cluster), measured, status)


def lease_answer(view: LeaseReply, status: int = 200, outcome: str = "") -> Answer:
    headers = {} if status == 200 else {"Location": f"/leases/{view['lease']}"}
    if queue := view["queue"]:
        # So that a long queue's polls stay at a few hundred a second.
        headers["Retry-After"] = str(min(1 + queue["position"] // 100, 30))
    return Answer(view, status, headers, outcome)
