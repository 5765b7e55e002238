"""Defines the results of a decision. A request that does not fit is an ordinary result, not an error."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from promalloc.model.lease import Member
from promalloc.model.request import Request


@dataclass(frozen=True)
class Placement:
    """The members that a request would be granted."""

    request: Request  # with the rules' defaults and caps applied
    members: tuple[Member, ...]
    rules: tuple[str, ...]
    candidates: int  # how many nodes passed the filters
    search_exhausted: bool = False  # so a `total` might have fitted on fewer nodes


class Reason(Struct, frozen=True):
    """One filter, and how many nodes it removed."""

    reason: str
    nodes: int
    waiting_helps: bool
    detail: str
    rule: str | None = None


class NearMiss(Struct, frozen=True):
    """A node that almost fits, and what it lacks."""

    node: str
    reason: str
    waiting_helps: bool
    detail: str
    have: float | None = None
    need: float | None = None
    rule: str | None = None


class Refusal(Struct, frozen=True):
    """Why a request cannot be granted now."""

    code: Literal[
        "busy", "over_quota", "never_fits", "denied", "telemetry_stale", "invalid_request", "nothing_to_adopt"
    ]
    detail: str
    rule: str | None = None
    field: str | None = None
    reasons: tuple[Reason, ...] = ()
    nearest: tuple[NearMiss, ...] = ()
    suggestion: Request | None = None
    retry_after: float | None = None
    search_exhausted: bool = False
