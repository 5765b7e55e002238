"""Renders the queue, the list of running leases, and one lease's own page."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from promalloc.model.lease import Lease, gpu_share_of, nodes_of
from promalloc.model.units import MILLI
from promalloc.service.event_log import EventLog
from promalloc.service.queue.status import QueueStatus
from promalloc.service.views.overview import Overview
from promalloc.service.views.page_search import PageFilter
from promalloc.service.views.status_page import SharedView
from promalloc.store.errors import StoreError
from promalloc.store.events import EventFilter
from promalloc.web.page.paging import Json, one_page, without_empty
from promalloc.web.schemas.events import event_view
from promalloc.web.schemas.lease_request import AllocateBody
from promalloc.web.schemas.leases import LeaseReply

ROWS_PER_PAGE = 50
_EXPLAINED_AGAIN = 2  # at the top of a page of a long queue; the rest keep their last explanation
_MAX_EVENTS = 100
_SORT_KEYS: dict[str, Callable[[Lease], Any]] = {
    "user": lambda lease: lease.request.user.casefold(),
    "job": lambda lease: (lease.request.job or "").casefold(),
    "gpus": lambda lease: _gpus(lease),
    "priority": lambda lease: lease.request.priority or 0,
    "since": lambda lease: lease.granted_at,
    "end": lambda lease: (lease.runs_until, lease.expires_at),
    "state": lambda lease: lease.state,
}


def lease_row(lease: Lease, overview: Overview | None = None) -> Json:
    """Returns what every view says of a lease."""
    request = lease.request
    return without_empty(
        lease=lease.id,
        user=request.user,
        team=request.team,
        job=request.job,
        state=lease.state,
        since=lease.granted_at,
        end=lease.runs_until if lease.runs_until < inf else None,
        expires=lease.expires_at,
        preemptible=request.preemptible,
        told_to_leave=bool(lease.notice),
        problems=overview.problems_by_lease.get(lease.id) if overview else None,
    )


def running(view: SharedView, wanted: PageFilter, sort: str, page: int) -> Json:
    found = view.search.leases(view.overview.running, wanted)
    leases, place = one_page(
        _sorted(found, sort if sort.lstrip("-") in _SORT_KEYS else "-since"), page, ROWS_PER_PAGE
    )
    return place | {"leases": [lease_row(each, view.overview) | _size(each) for each in leases]}


def waiting(view: SharedView, queue: QueueStatus, wanted: PageFilter, sort: str, page: int) -> Json:
    leases, place = one_page(
        _sorted(view.search.leases(view.overview.waiting, wanted), sort), page, ROWS_PER_PAGE
    )
    rows = []
    for at, lease in enumerate(leases):
        position = queue.position(lease, refresh=at < _EXPLAINED_AGAIN)
        facts = without_empty(
            position=position.position,
            priority=lease.request.priority or 0,
            max_runtime=lease.request.max_runtime,
            reason=position.blocked_by and position.blocked_by.detail,
            held_nodes=position.hold and len({each.node for each in position.hold.members}),
            starts_by=position.starts_by,
            estimated_start=position.estimated_start,
        )
        rows.append(lease_row(lease) | _size(lease) | facts)
    return place | {"leases": rows}


def one(lease: Lease, reply: LeaseReply, log: EventLog, page: int) -> Json:
    """Returns a lease as the API has it, with a page of its members. `events` is null if unreadable."""
    members, place = one_page(reply["members"], page, ROWS_PER_PAGE)
    try:
        events = log.page(
            EventFilter(equal=(("subject", lease.id),), limit=_MAX_EVENTS, newest=True), briefly=True
        )[0]
    except StoreError:
        events = None
    return place | {
        "lease": {**reply, "members": members} | lease_row(lease) | _size(lease),
        "request": AllocateBody.render(lease.request),
        "granted_cpus": sum(each.cpus for each in lease.members) / MILLI,
        "events": None if events is None else list(map(event_view, reversed(events))),
    }


def _sorted(leases: Sequence[Lease], sort: str) -> Sequence[Lease]:
    """Sorts by a column, downwards if its name begins with a minus. Any other name keeps the given order."""
    if key := _SORT_KEYS.get(sort.lstrip("-")):
        return sorted(leases, key=key, reverse=sort.startswith("-"))
    return leases[::-1] if sort.startswith("-") else leases


def _gpus(lease: Lease) -> int:
    return gpu_share_of(lease.members) if lease.members else lease.request.job_gpus


def _size(lease: Lease) -> Json:
    nodes = list(nodes_of(lease.members))
    models = (
        sorted({gpu.model for each in lease.members for gpu in each.gpus}) or lease.request.gpu_model or ()
    )
    return {
        "gpus": _gpus(lease) / MILLI,
        "models": models,
        "workers": lease.workers,
        "nodes": nodes[:2],
        "node_count": len(nodes),
    }
