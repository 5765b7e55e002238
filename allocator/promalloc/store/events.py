"""Reads and prunes the table of events. `Transaction.record` adds to it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from msgspec.structs import fields
from sqlalchemy import ColumnElement, Connection, delete, func, select

from promalloc.model.event import Event, EventKind
from promalloc.store import tables

_events = tables.events.c
_ALL = select(*(_events[field.name] for field in fields(Event)))


class EventFilter(NamedTuple):
    kinds: tuple[EventKind, ...] = ()
    equal: tuple[tuple[str, str], ...] = ()  # columns, and the values that they must have
    since: float | None = None
    until: float | None = None
    after: int = 0
    before: int | None = None
    limit: int = 1000
    newest: bool = False  # take the last `limit` events that match, and not the first


def page(connection: Connection, wanted: EventFilter) -> tuple[list[Event], bool]:
    """Returns one page of events, oldest first, and whether more of them match."""
    tests: list[ColumnElement[bool]] = [
        _events.id > wanted.after,
        *(_events[name] == value for name, value in wanted.equal),
    ]
    tests += [_events.kind.in_(wanted.kinds)] if wanted.kinds else []
    tests += [] if wanted.before is None else [_events.id < wanted.before]
    tests += [] if wanted.since is None else [_events.time >= wanted.since]
    tests += [] if wanted.until is None else [_events.time < wanted.until]
    query = _ALL.where(*tests).order_by(_events.id.desc() if wanted.newest else _events.id)
    rows = connection.execute(query.limit(wanted.limit + 1)).all()
    found = list(map(_event, rows[: wanted.limit]))
    return found[::-1] if wanted.newest else found, len(rows) > wanted.limit


def latest(
    connection: Connection, kinds: Collection[EventKind], subjects: Collection[str] | None = None
) -> list[Event]:
    """Returns the last event of each of these kinds about each subject, or about all subjects."""
    ids = select(func.max(_events.id)).where(_events.kind.in_(kinds)).group_by(_events.kind, _events.subject)
    if subjects is not None:
        ids = ids.where(_events.subject.in_(subjects))
    return list(map(_event, connection.execute(_ALL.where(_events.id.in_(ids)))))


def prune(connection: Connection, before: float, limit: int) -> int:
    """Deletes those of the first `limit` events that are older than a time, and returns how many."""
    first = select(_events.id).order_by(_events.id).limit(limit)
    return connection.execute(
        delete(tables.events).where(_events.id.in_(first), _events.time < before)
    ).rowcount


def _event(row: Sequence[Any]) -> Event:
    return Event(row[0], EventKind(row[1]), *row[2:])
