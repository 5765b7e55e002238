"""The little that differs between SQLite and PostgreSQL."""

from typing import Any, NamedTuple, Protocol

from sqlalchemy import Connection, Dialect, Engine

LOCK_TIMEOUT = 10.0
MOST_CONNECTIONS = 8  # with the writer's
POOL: dict[str, Any] = {"pool_size": MOST_CONNECTIONS, "max_overflow": 0, "pool_timeout": LOCK_TIMEOUT}


class Head(NamedTuple):
    """The revision row."""

    revision: int
    pruned: int  # the highest revision of any lease that was deleted
    epoch: str  # changes whenever the database may have been swapped for an older copy


class Database(Protocol):
    """Connections are in autocommit, since the drivers' own transactions take the lock too late."""

    engine: Engine
    dialect: Dialect  # with parameters by position
    driver_error: type[Exception]

    def begin_migration(self, connection: Connection) -> None:
        """Takes a lock that needs no table."""

    def after_migration(self, connection: Connection) -> None: ...

    def begin(self, cursor: Any) -> Head:
        """Takes the write lock."""

    def allow_long_pause(self, cursor: Any) -> None:
        """For the rest of this transaction."""

    def commit(self, cursor: Any, revision: int | None) -> None:
        """With the new revision, if there is one. Raises CommitUnknown unless a failure is certain."""

    def close(self) -> None: ...
