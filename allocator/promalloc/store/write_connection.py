"""Keeps the one connection that writes, and reconnects it after a failure."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement, Connection, Select

from promalloc.store.backends.database import Database, Revision
from promalloc.store.errors import StoreError, as_store_error

_SLOW = 1.0  # after a failure that took this long, writes fail at once for as long again


class _Compiled(NamedTuple):
    sql: str
    in_order: Callable[[Mapping[str, object]], Any]


class WriteConnection:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.cursor: Any = None
        self._connection: Connection | None = None
        self._compiled: dict[ClauseElement, _Compiled] = {}
        self._failure, self._fails_until = "", 0.0

    @property
    def connection(self) -> Connection:
        assert self._connection is not None, "only inside a write"
        return self._connection

    def begin(self) -> Revision:
        """Takes the write lock. After a slow failure it fails at once, so that timeouts do not add up."""
        started = time.monotonic()
        if started < self._fails_until:
            raise StoreError(self._failure)
        try:
            with as_store_error(self.database.driver_error):
                return self._begin(started)
        except StoreError as error:
            if time.monotonic() - started > _SLOW:
                self._failure, self._fails_until = str(error), time.monotonic() + _SLOW
            raise

    def run(self, statement: ClauseElement, parameters: Mapping[str, object]) -> list[Any]:
        """Runs a constant statement on the driver's cursor, which is several times as fast as SQLAlchemy."""
        sql, in_order = self._compiled.get(statement) or self._compile(statement, parameters)
        self.cursor.execute(sql, in_order(parameters))
        return self.cursor.fetchall() if isinstance(statement, Select) else []

    def roll_back(self) -> None:
        if self._connection is None:
            return
        if not self._connection.invalidated:
            with suppress(self.database.driver_error):
                self.cursor.connection.rollback()
                return
        self.close()

    def close(self) -> None:
        if self._connection is not None:
            connection, self._connection = self._connection, None
            connection.invalidate()
            connection.close()

    def _begin(self, started: float) -> Revision:
        if self._connection is not None:
            try:
                return self.database.begin(self.cursor)
            except self.database.driver_error:
                self.roll_back()
                # Only a connection that had died since the last write is worth a second try.
                if self._connection is not None or time.monotonic() - started > _SLOW:
                    raise
        self._connection = self.database.engine.connect()
        self.cursor = self._connection.connection.cursor()
        return self.database.begin(self.cursor)

    def _compile(self, statement: ClauseElement, parameters: Mapping[str, object]) -> _Compiled:
        compiled: Any = statement.compile(dialect=self.database.dialect, column_keys=list(parameters))
        names = compiled.positiontup
        in_order = itemgetter(*names) if names[1:] else lambda given: (given[names[0]],)
        self._compiled[statement] = _Compiled(str(compiled), in_order)
        return self._compiled[statement]
