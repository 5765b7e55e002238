"""Stores the exporters that announced themselves: those that wait, and those that were decided on."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, or_, select

from promalloc.store import tables

_targets, _waiting = tables.targets.c, tables.newcomers.c


class TargetDecision(NamedTuple):
    """Whether an exporter was accepted as a scrape target or rejected."""

    address: str
    node: str
    accepted: bool
    decided_at: float


class Announcement(NamedTuple):
    """An exporter that waits for a decision."""

    address: str
    node: str
    since: float
    heard_at: float


def decisions(connection: Connection, prefix: str = "") -> list[TargetDecision]:
    query = select(tables.targets).where(_targets.address.startswith(prefix, autoescape=True))
    return sorted(TargetDecision(*row) for row in connection.execute(query))


def announcements(connection: Connection, heard_after: float) -> list[Announcement]:
    query = select(tables.newcomers).where(_waiting.heard_at > heard_after)
    return [
        Announcement(*row) for row in connection.execute(query.order_by(_waiting.since, _waiting.address))
    ]


def put_decision(connection: Connection, decision: TargetDecision) -> None:
    connection.execute(delete(tables.targets).where(_targets.address == decision.address))
    connection.execute(insert(tables.targets), decision._asdict())
    connection.execute(delete(tables.newcomers).where(_waiting.address == decision.address))


def put_announcement(connection: Connection, announcement: Announcement, silent_since: float) -> None:
    """Stores an announcement, and drops those that were last heard at `silent_since` or earlier."""
    dropped = or_(_waiting.address == announcement.address, _waiting.heard_at <= silent_since)
    connection.execute(delete(tables.newcomers).where(dropped))
    connection.execute(insert(tables.newcomers), announcement._asdict())
