"""Defines the events that record who changed what, when and why."""

from enum import StrEnum

from msgspec import Struct


class EventKind(StrEnum):
    LEASE = "lease"
    RESERVATION = "reservation"
    DRAIN = "drain"
    NODE = "node"
    GPU = "gpu"
    REBOOT = "reboot"
    NEWCOMER = "newcomer"
    TOKEN = "token"
    RULES = "rules"


class Event(Struct, frozen=True, gc=False):
    """One change. Its fields are the columns of the table of events, which gives it its id."""

    time: float
    kind: EventKind
    action: str
    subject: str  # the id or the name of what changed
    before: str | None = None  # a state
    after: str | None = None
    reason: str | None = None
    actor: str | None = None  # None if the allocator did it, or only saw it happen
    node: str | None = None
    gpu: str | None = None
    user_name: str | None = None  # whose lease, reservation or token it is
    team: str | None = None
    id: int = 0
