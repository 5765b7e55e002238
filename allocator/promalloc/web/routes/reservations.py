"""The routes that make, show and cancel reservations."""

from promalloc.model.token import Role
from promalloc.model.units import quoted
from promalloc.scheduler.outcome import Refusal
from promalloc.web.auth.access_control import READERS, USERS, with_caller_identity
from promalloc.web.errors import HttpProblem
from promalloc.web.route import JsonReply, RouteContext, RouteList
from promalloc.web.schemas.lease_request import ReserveBody
from promalloc.web.schemas.leases import refusal_problem
from promalloc.web.schemas.reservations import (
    ReservationList,
    ReservationReply,
    ReservationsQuery,
    reservation_view,
)

routes = RouteList()


@routes.add(
    "POST /reservations",
    allow=USERS,
    replies={201: ReservationReply, 200: ReservationReply},
    errors=["busy", "over_quota", "queue_full", "never_fits", "idempotency_mismatch", "telemetry_stale"],
)
def reserve(context: RouteContext, body: ReserveBody, idempotency_key: str | None) -> JsonReply:
    """Book resources that are sure to be free at a later time. 200 is a dry run."""
    token, request = context.token, with_caller_identity(body.to_request(), context.token)
    by_admin, dry_run = bool(token and token.role is Role.ADMIN), bool(body.dry_run)
    result = context.service.bookings.reserve(
        request,
        body.start,
        body.duration,
        by_admin,
        idempotency_key,
        dry_run,
        token.user if token else request.user,
    )
    if isinstance(result, Refusal):
        raise refusal_problem(result)
    view = reservation_view(result)
    if dry_run:
        return JsonReply({**view, "reservation": None, "state": None})
    return JsonReply(view, 201, {"Location": f"/reservations/{result.id}"})


@routes.add("GET /reservations", allow=READERS)
def list_reservations(context: RouteContext, query: ReservationsQuery) -> ReservationList:
    """List the reservations that have not ended, earliest first."""
    found = context.service.bookings.reservations()
    wanted = (
        each
        for each in found
        if query.user in (None, each.request.user) and query.team in (None, each.request.team)
    )
    return ReservationList(reservations=list(map(reservation_view, wanted)), next=None)


@routes.add("GET /reservations/<name>", allow=READERS, errors=["not_found"])
def get_reservation(context: RouteContext, name: str) -> ReservationReply:
    """Show one reservation."""
    return reservation_view(context.service.bookings.get(name))


@routes.add("DELETE /reservations/<name>", allow=USERS, errors=["not_found"])
def cancel_reservation(context: RouteContext, name: str) -> ReservationReply:
    """Cancel a reservation. The jobs that run in it go on. It is safe to repeat."""
    token, owner = context.token, context.service.bookings.get(name).request.user
    if token and token.role is not Role.ADMIN and token.user != owner:
        raise HttpProblem(
            "denied", f"Reservation {name} belongs to {quoted(owner)}: only they or an admin may cancel it."
        )
    return reservation_view(context.service.bookings.cancel(name, context.actor))
