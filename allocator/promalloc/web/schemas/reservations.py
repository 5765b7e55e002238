"""The inputs and replies of the routes under /reservations."""

from typing import Any

from typing_extensions import TypedDict

from promalloc.model.booking import Reservation
from promalloc.model.lease import Member
from promalloc.model.units import from_thousandths
from promalloc.web.schemas.fields import Query, ShortText, timestamp
from promalloc.web.schemas.lease_request import ReserveBody
from promalloc.web.schemas.leases import GrantedGpu, gpu_view


class ReservationsQuery(Query):
    user: ShortText | None = None
    team: ShortText | None = None


class ReservedMember(TypedDict):
    node: str
    cpus: float
    memory_bytes: int
    gpus: list[GrantedGpu]


class ReservationReply(TypedDict):
    reservation: str | None
    state: str | None
    start: str
    end: str
    job: str | None
    user: str
    team: str | None
    request: dict[str, Any]
    members: list[ReservedMember]
    problem: str | None
    ended_at: str | None
    end_reason: str | None


class ReservationList(TypedDict):
    reservations: list[ReservationReply]
    next: None


def reservation_view(booking: Reservation) -> ReservationReply:
    return {
        "reservation": booking.id,
        "state": booking.state,
        "start": timestamp(booking.start),
        "end": timestamp(booking.end),
        "job": booking.request.job,
        "user": booking.request.user,
        "team": booking.request.team,
        "request": ReserveBody.render(booking.request),
        "members": list(map(_member_view, booking.members)),
        "problem": booking.problem,
        "ended_at": timestamp(booking.ended_at) if booking.ended_at else None,
        "end_reason": booking.end_reason,
    }


def _member_view(member: Member) -> ReservedMember:
    gpus = list(map(gpu_view, member.gpus))
    return ReservedMember(
        node=member.node, cpus=from_thousandths(member.cpus), memory_bytes=member.memory, gpus=gpus
    )
