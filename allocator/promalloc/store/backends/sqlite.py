"""Keeps the leases in a SQLite file, which the allocators of one machine can share."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Dialect, NullPool, Table, create_engine, event
from sqlalchemy.exc import OperationalError

from promalloc.store import tables
from promalloc.store.backends.database import CLOSING_TRIGGER, LOCK_TIMEOUT, POOL, Revision, sql_text
from promalloc.store.errors import CommitUnknown, StoreError, as_store_error
from promalloc.store.formats import check_format
from promalloc.store.private_files import make_folders, make_private

# Left to SQLite, the commit that fills the log also copies all of it into the file, while its request waits.
_COMMITS_PER_CHECKPOINT = 100
_PAUSE = 0.02
_MAX_LOG = 8000  # pages. If writes never pause, a commit copies the last few, and the log starts anew


class Sqlite:
    driver_error: type[Exception] = sqlite3.Error

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path))
        _create(self._path)
        _check_after_crash(self._path)
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": LOCK_TIMEOUT, "isolation_level": None},
            **POOL,
        )
        self.dialect: Dialect = self.engine.dialect
        event.listen(self.engine, "connect", _set_up)
        self._commits = 0
        self._checkpoints = ThreadPoolExecutor(1, "checkpoint")

    def begin_migration(self, connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        check_format(connection)  # another program's file keeps its mode
        for suffix in ("", "-wal", "-shm", "-journal"):
            make_private(Path(f"{self._path}{suffix}"))

    def after_migration(self, connection: Connection) -> None:
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:  # SQLite does not wait for this lock by itself
            try:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                return
            except OperationalError as error:
                if "locked" not in str(error.orig) or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def begin(self, cursor: sqlite3.Cursor) -> Revision:
        cursor.execute("BEGIN IMMEDIATE")
        revision, pruned = cursor.execute("SELECT number, pruned FROM revision").fetchone()
        return Revision(revision, pruned, "")

    def allow_long_pause(self, cursor: sqlite3.Cursor) -> None:
        """Does nothing, since SQLite never takes a lock back."""

    def commit(self, cursor: sqlite3.Cursor, revision: int | None) -> None:
        if revision is not None:
            cursor.execute("UPDATE revision SET number = ?", (revision,))
        try:
            cursor.execute("COMMIT")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_IOERR_FSYNC:  # it is in the log, and may be on disk
                raise CommitUnknown(str(error)) from None
            raise
        self._commits += 1
        if self._commits % _COMMITS_PER_CHECKPOINT == 0:
            with suppress(RuntimeError):  # the process is ending
                self._checkpoints.submit(self._checkpoint)

    def snapshot(self) -> AbstractContextManager[Connection]:
        return read_only(self._path)

    def insert_rows(self, connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
        connection.exec_driver_sql(str(table.insert().compile(dialect=self.dialect)), list(map(tuple, rows)))

    def close_for_writing(self, connection: Connection, message: str) -> None:
        for table, change in product(tables.metadata.tables, ("insert", "update", "delete")):
            connection.exec_driver_sql(
                f"CREATE TRIGGER {CLOSING_TRIGGER}_{table}_{change} BEFORE {change} ON {table} "
                f"BEGIN SELECT RAISE(ABORT, {sql_text(message)}); END"
            )

    def is_closed(self, connection: Connection) -> bool:
        return bool(_closing_triggers(connection))

    def reopen(self, connection: Connection) -> None:
        for name in _closing_triggers(connection):
            connection.exec_driver_sql(f"DROP TRIGGER {name}")

    def close(self) -> None:
        self._checkpoints.shutdown(cancel_futures=True)
        self.engine.dispose()

    def _checkpoint(self) -> None:
        """Copies the write-ahead log into the file. If that fails, nothing is lost and the next call does it.

        It first waits a little for a pause in the commits. Then it holds none up, and the log can start
        again from its beginning, where a commit takes half as long as one that makes the log longer.
        """
        seen, latest = 0, self._commits + _COMMITS_PER_CHECKPOINT
        while seen != self._commits < latest:
            seen = self._commits
            time.sleep(_PAUSE)
        with self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")


@contextmanager
def read_only(path: Path) -> Iterator[Connection]:
    connect = partial(sqlite3.connect, f"{path.resolve().as_uri()}?mode=ro", LOCK_TIMEOUT, uri=True)
    engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
    with as_store_error(sqlite3.Error), engine.connect() as connection:
        connection.exec_driver_sql("BEGIN")
        yield connection


def _closing_triggers(connection: Connection) -> Sequence[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'trigger' AND name GLOB ?"
    return connection.exec_driver_sql(query, (f"{CLOSING_TRIGGER}_*",)).scalars().all()


def _create(path: Path) -> None:
    """Makes the file private from its first moment. SQLite gives the files beside it the same mode."""
    try:
        make_folders(path.parent)
    except OSError as error:
        raise StoreError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    try:
        path.touch(0o600, exist_ok=False)  # opening and closing an existing one would drop SQLite's locks
    except FileExistsError:
        pass
    except OSError as error:
        raise StoreError(f"cannot make the file: {error.strerror}") from None


def _set_up(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA synchronous=FULL")
    connection.execute(f"PRAGMA wal_autocheckpoint={_MAX_LOG}")


def _check_after_crash(path: Path) -> None:
    """Checks the format read-only, since a connection that may write would fold a leftover log into it."""
    if path.is_file() and Path(f"{path}-wal").exists():
        with read_only(path) as connection:
            check_format(connection)
