"""Renders the coming days of each node: its leases, holds, reservations and maintenance."""

from collections.abc import Iterable, Iterator
from math import inf

from promalloc.model.booking import Reservation
from promalloc.model.lease import Member, gpu_share_of
from promalloc.model.periods import DAY
from promalloc.model.request import Request
from promalloc.model.units import MILLI
from promalloc.scheduler.queue.what_if import held_rows
from promalloc.service.views.overview import Overview
from promalloc.service.views.page_search import PageFilter
from promalloc.service.views.status_page import SharedView
from promalloc.web.page.paging import Json, one_page, without_empty

NODES_PER_PAGE = 40
MAX_OF_EACH_KIND = 8  # on one node; the rest are only counted
_MAX_RESERVATIONS = 50


def render(view: SharedView, wanted: PageFilter, days: int, page: int) -> Json:
    overview, until = view.overview, view.overview.now + days * DAY
    taken = [row for row in view.search.places(wanted)[0] if overview.taken_from.get(row, inf) < until]
    rows, place = one_page(taken, page, NODES_PER_PAGE)
    reservations = sorted(view.search.reservations(wanted), key=lambda each: each.start)
    return place | {
        "days": days,
        "nodes": [_node(overview, row, until) for row in rows],
        "reservations": list(map(_reservation, reservations[:_MAX_RESERVATIONS])),
        "more_reservations": len(reservations[_MAX_RESERVATIONS:]),
        "models": overview.models,
    }


def _node(overview: Overview, row: int, until: float) -> Json:
    kinds = [
        [bar for bar in find(overview, row) if bar["start"] < until] for find in (_leases, _holds, _bookings)
    ]
    return {
        "name": overview.cluster.table.specs[row].name,
        "bars": [bar for bars in kinds for bar in bars[:MAX_OF_EACH_KIND]],
        "more": sum(len(bars[MAX_OF_EACH_KIND:]) for bars in kinds),
    }


def _leases(overview: Overview, row: int) -> Iterator[Json]:
    held = [each for each in overview.cluster.nodes[row].allocations if each.lease.live]
    for lease in sorted(
        {each.lease.id: each.lease for each in held}.values(), key=lambda each: each.runs_until
    ):
        members = (each.member for each in held if each.lease.id == lease.id)
        yield _bar("lease", lease.granted_at, lease.runs_until, lease.request, members) | {"lease": lease.id}


def _holds(overview: Overview, row: int) -> Iterator[Json]:
    for lease in overview.holders:
        if (hold := lease.hold) and (members := held_rows(overview.cluster.table, hold).get(row)):
            # With no promise the job may start at any time, so its end is unknown.
            start = max(overview.now, hold.starts_by or 0) if hold.is_promise else overview.now
            end = start + (lease.request.max_runtime or inf) if hold.is_promise else inf
            yield _bar("hold", start, end, lease.request, members) | {"lease": lease.id}


def _bookings(overview: Overview, row: int) -> Iterator[Json]:
    timeline, name = overview.cluster.timeline, overview.cluster.table.specs[row].name
    for each in (planned := timeline.maintenance.get(name, ())):
        yield _bar("maintenance", each.start, each.end) | {"job": each.reason}
    if row in overview.cluster.drains and not any(each.has_begun for each in planned):
        yield _bar("maintenance", overview.now, inf) | {"job": overview.cluster.drains[row]}
    for booked in timeline.reservations.get(row, ()):
        members = (member for member in booked.members if member.node == name)
        yield _bar("reservation", booked.start, booked.end, booked.request, members)


def _bar(
    kind: str, start: float, end: float, request: Request | None = None, members: Iterable[Member] = ()
) -> Json:
    return without_empty(
        kind=kind,
        start=start,
        end=end if end < inf else None,
        user=request and request.user,
        job=request and request.job,
        gpus=gpu_share_of(members) / MILLI or None,
    )


def _reservation(booked: Reservation) -> Json:
    bar = _bar("reservation", booked.start, booked.end, booked.request, booked.members)
    return bar | without_empty(reservation=booked.id, problem=booked.problem)
