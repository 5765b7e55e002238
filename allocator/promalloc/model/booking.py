"""Defines what can be booked for a later time. It is stored as JSON, so names are part of the format."""

from collections.abc import Mapping
from math import inf

from msgspec import Struct

from promalloc.model.lease import Member
from promalloc.model.request import Request


class _Booking(Struct, frozen=True, omit_defaults=True, kw_only=True, tag=str.lower, tag_field="kind"):
    id: str
    start: float
    duration: float | None
    has_begun: bool = False
    ended_at: float | None = None
    end_reason: str | None = None

    @property
    def end(self) -> float:
        return self.start + (self.duration or inf)

    @property
    def state(self) -> str:
        return "ended" if self.ended_at is not None else "active" if self.has_begun else "confirmed"

    def overlaps(self, start: float, end: float) -> bool:
        return self.start < end and start < self.end


class Reservation(_Booking, frozen=True, omit_defaults=True, kw_only=True):
    """GPUs, cores and RAM that are kept for one user's jobs from `start` to `end`."""

    request: Request  # as it was asked for, so that the reservation can be placed again
    members: tuple[Member, ...]
    by_admin: bool = False  # so the limits on users' reservations do not count it
    key: str | None = None  # the Idempotency-Key that made it
    used_until: float = 0  # a recent time at which it had a job
    problem: str | None = None  # why it may not be kept, if it could not be moved


class Maintenance(_Booking, frozen=True, omit_defaults=True, kw_only=True):
    """A time for which a node is drained. With no `duration`, it lasts until the node is undrained."""

    node: str
    reason: str = ""


Booking = Reservation | Maintenance


def reservations_in(bookings: Mapping[str, Booking]) -> list[Reservation]:
    """Returns the bookings that are reservations."""
    return [each for each in bookings.values() if isinstance(each, Reservation)]
