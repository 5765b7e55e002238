"""Defines the interface that hides the differences between SQLite and PostgreSQL."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from sqlalchemy import Connection, Dialect, Engine, Table

LOCK_TIMEOUT = 10.0
MAX_CONNECTIONS = 8  # with the writer's
POOL: dict[str, Any] = {"pool_size": MAX_CONNECTIONS, "max_overflow": 0, "pool_timeout": LOCK_TIMEOUT}
CLOSING_TRIGGER = "promalloc_closed"


def sql_text(text: str) -> str:
    """Quotes text for a statement that takes no parameters, such as CREATE TRIGGER."""
    return "'" + text.encode(errors="backslashreplace").decode().replace("'", "''") + "'"


class Revision(NamedTuple):
    """How far a database's history has come, as its table `revision` records."""

    revision: int
    pruned: int  # the highest revision of any lease that was deleted
    epoch: str  # changes whenever the database may have been swapped for an older copy


class Database(Protocol):
    """One kind of database. It works in autocommit, as the drivers would take the lock too late."""

    engine: Engine
    dialect: Dialect  # with parameters by position
    driver_error: type[Exception]

    def begin_migration(self, connection: Connection) -> None:
        """Takes a lock that needs no table."""

    def after_migration(self, connection: Connection) -> None: ...

    def begin(self, cursor: Any) -> Revision:
        """Takes the write lock."""

    def allow_long_pause(self, cursor: Any) -> None:
        """Lets this transaction sit idle for longer than usual before the server ends it."""

    def commit(self, cursor: Any, revision: int | None) -> None:
        """Stores the new revision, if any, and commits. Raises CommitUnknown if it may have gone through."""

    def snapshot(self) -> AbstractContextManager[Connection]:
        """Gives a read-only transaction that sees one moment, and takes no lock."""

    def insert_rows(self, connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
        """Inserts many rows in the database's quickest way. Each has a value for every column."""

    def close_for_writing(self, connection: Connection, message: str) -> None:
        """Makes the database read-only: triggers reject every later write, with `message` as the error."""

    def is_closed(self, connection: Connection) -> bool:
        """Says whether `close_for_writing` has left its triggers."""

    def reopen(self, connection: Connection) -> None:
        """Drops the triggers of `close_for_writing`, if there are any."""

    def close(self) -> None: ...
