"""Copies a lease database into an empty one of either kind, and closes the old one for writing.

Triggers do the closing, so it binds every allocator that is running on the old database or starts on it
later, whatever its version. The source is closed before the target is committed. So there is no moment at
which both could grant the same GPU.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection, MetaData, Table, create_engine, delete, func, select, update

from promalloc.store import tables
from promalloc.store.backends.database import Database
from promalloc.store.backends.locations import (
    database_path,
    existing_database_path,
    postgres_url,
    shown,
    shown_in_full,
)
from promalloc.store.backends.opening import connect
from promalloc.store.errors import StoreError, as_store_error
from promalloc.store.formats import FORMATS, check_format, upgrade

_ROWS_AT_ONCE = 1000
_COUNTERS = (tables.revision, tables.meter)  # each has its one row even in an empty database


class Copied(NamedTuple):
    rows: dict[str, int]  # by table
    source_format: str
    source_closed: bool
    source_was_closed: bool  # by an earlier copy


class _Session(NamedTuple):
    """An open transaction. Its errors name its database, since a copy has two."""

    location: str
    connection: Connection
    driver_error: type[Exception]

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        with _errors_of(self.location), as_store_error(self.driver_error):
            yield


class _NamedError(StoreError):
    pass


def copy_database(source: str, target: str, close_source: bool = True) -> Copied:
    """Copies one snapshot in one transaction. A source in an older format is only read, and stays open."""
    with ExitStack() as stack:
        with _errors_of(source):
            source_format = _format_of(source)
            origin = stack.enter_context(closing(connect(source)))
        with _errors_of(target):
            if _identity(target) == _identity(source):
                raise StoreError("it is the source itself: give --to another database")
            destination = stack.enter_context(closing(connect(target)))
        closes = close_source and source_format == FORMATS[-1]

        writing = stack.enter_context(_locked(target, destination))
        with writing.named_errors():
            upgrade(writing.connection)
            last_seen = _check_empty(writing.connection)
        reading = stack.enter_context(_locked(source, origin) if closes else _snapshot(source, origin))
        with reading.named_errors():
            was_closed = origin.is_closed(reading.connection)
            rows = _transfer(stack.enter_context(_in_current_format(reading)), writing, destination)
        with writing.named_errors():
            _make_allocators_reload(writing.connection, last_seen)

        if closes:
            with reading.named_errors():
                origin.reopen(reading.connection)
                origin.close_for_writing(reading.connection, _closed_message(target))
                reading.connection.commit()
        _commit_target(writing, source if closes else None)
        return Copied(rows, source_format, closes or was_closed, was_closed)


def reopen_database(location: str) -> bool:
    """Lets allocators write again to a database that a copy closed. Returns whether it was closed."""
    with _errors_of(location):
        _format_of(location)
        with closing(connect(location)) as database, _locked(location, database) as session:
            was_closed = database.is_closed(session.connection)
            database.reopen(session.connection)
            session.connection.commit()
    return was_closed


def _closed_message(target: str) -> str:
    return (
        f"`promalloc db copy` moved its leases to {shown_in_full(target)}, and it takes no more changes. "
        "Start the allocator with that --db, or undo the move with `promalloc db reopen`"
    )


def _commit_target(writing: _Session, closed_source: str | None) -> None:
    try:
        with writing.named_errors():
            writing.connection.commit()
    except StoreError as error:
        if closed_source is None:
            raise
        raise StoreError(
            f"{error}. Nothing is lost, but {shown(closed_source)} is now closed for writing. Run this "
            "command again: if it says that the target is not empty, the copy did arrive. "
            "To keep using the source instead, run `promalloc db reopen`"
        ) from None


@contextmanager
def _errors_of(location: str) -> Iterator[None]:
    try:
        yield
    except _NamedError:
        raise
    except StoreError as error:
        raise _NamedError(f"{shown(location)}: {error}") from None


def _identity(location: str) -> str:
    return postgres_url(location) or os.path.realpath(database_path(location))


def _format_of(location: str) -> str:
    """Returns the format of a database that must already be promalloc's. It creates and changes nothing."""
    if not postgres_url(location):
        existing_database_path(location)  # connecting would create it
    with closing(connect(location)) as database, _snapshot(location, database) as session:
        found = check_format(session.connection)
    if found is None:
        raise StoreError("it is empty: give the allocator's own --db")
    return found


@contextmanager
def _locked(location: str, database: Database) -> Iterator[_Session]:
    """Holds the write lock. Whatever the block does not commit is undone."""
    with _errors_of(location), as_store_error(database.driver_error), database.engine.connect() as connection:
        database.begin_migration(connection)
        if check_format(connection):
            connection.execute(select(tables.revision.c.number).with_for_update())
        yield _Session(location, connection, database.driver_error)


@contextmanager
def _snapshot(location: str, database: Database) -> Iterator[_Session]:
    """Reads one moment of the database, and holds up no writer."""
    with _errors_of(location), as_store_error(database.driver_error), database.snapshot() as connection:
        yield _Session(location, connection, database.driver_error)


def _check_empty(connection: Connection) -> int:
    """Raises StoreError if the target holds any rows, and otherwise returns its revision.

    That is above 0 if an allocator has written and since deleted something.
    """
    counts = {
        table.name: connection.scalar(select(func.count()).select_from(table))
        for table in tables.metadata.sorted_tables
        if table not in (*_COUNTERS, tables.events)
    }
    if held := ", ".join(f"{name}: {count}" for name, count in counts.items() if count):
        raise StoreError(
            f"it is not empty (rows in {held}). Give --to a new file, or a new PostgreSQL database. "
            "Nothing was changed"
        )
    connection.execute(delete(tables.events))  # with no other rows, they say only that an allocator started
    return int(connection.execute(select(tables.revision.c.number)).scalar_one())


def _make_allocators_reload(connection: Connection, last_seen: int) -> None:
    """Raises the target's revision, so that an allocator that already runs on it reads every row anew.

    It would otherwise skip the copied rows whose revision is `last_seen` or lower.
    """
    if last_seen:
        number = max(connection.execute(select(tables.revision.c.number)).scalar_one(), last_seen + 1)
        connection.execute(update(tables.revision).values(number=number, pruned=number))


@contextmanager
def _in_current_format(reading: _Session) -> Iterator[_Session]:
    """Yields a session that reads the source's rows in the current format.

    An older format is upgraded in a scratch database in memory, so that the source stays as it is.
    """
    found = check_format(reading.connection)
    if found is None or found == FORMATS[-1]:
        yield reading
        return
    with create_engine("sqlite://").connect() as scratch:
        upgrade(scratch, to=found)
        old_tables = MetaData()
        old_tables.reflect(scratch)
        for table in old_tables.sorted_tables:
            scratch.execute(delete(table))
            for rows in _batches(reading, table):
                scratch.execute(table.insert(), [dict(zip(table.c.keys(), row, strict=True)) for row in rows])
        upgrade(scratch)
        yield reading._replace(connection=scratch)


def _transfer(reading: _Session, writing: _Session, destination: Database) -> dict[str, int]:
    counts = dict.fromkeys(tables.metadata.tables, 0)
    for table in tables.metadata.sorted_tables:
        for rows in _batches(reading, table):
            with writing.named_errors():
                if table in _COUNTERS:  # in place, since a running allocator may be waiting to lock this row
                    writing.connection.execute(update(table).values(tuple(rows[0])))
                else:
                    destination.insert_rows(writing.connection, table, rows)
            counts[table.name] += len(rows)
    return counts


def _batches(reading: _Session, table: Table) -> Iterator[Sequence[Sequence[Any]]]:
    with reading.connection.execute(select(table).execution_options(yield_per=_ROWS_AT_ONCE)) as result:
        yield from result.partitions()
