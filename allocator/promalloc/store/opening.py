"""Opens a database and brings it to today's format, or refuses it untouched."""

import os
import sqlite3
import time
from functools import partial
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, inspect
from sqlalchemy.exc import OperationalError

from promalloc.store.errors import StoreError, as_store_error

LOCK_TIMEOUT = 10.0
_IN_EVERY_FORMAT = {"alembic_version", "leases", "revision"}


def database_path(location: str) -> Path:
    """`location` is a file's path or a sqlite:/// URL."""
    path = location.removeprefix("sqlite:///")
    if "://" in path:
        scheme = path.partition("://")[0]
        raise StoreError(
            f"{scheme} databases are not supported by this version: give the path of a SQLite file"
        )
    if path in ("", ":memory:"):
        raise StoreError("leases must outlast a restart: give the path of a file")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown ~user)


def shown(location: Path | str) -> str:
    """For logs and messages: without a password."""
    return str(location)


def open_database(path: Path) -> Engine:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"cannot make the folder {path.parent}: {error.strerror}") from None
    config = Config()
    config.set_main_option("script_location", "promalloc.store:migrations")
    _check_after_crash(path, config)
    # The driver's own transactions take the lock too late, so they are off and `begin_write` starts ours.
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_TIMEOUT, "isolation_level": None},
        max_overflow=-1,
    )
    event.listen(engine, "connect", _sync_every_commit)
    try:
        with as_store_error(), engine.connect() as connection:
            _migrate(connection, config)
    except StoreError:
        engine.dispose()
        raise
    return engine


def begin_write(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def _sync_every_commit(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA synchronous=FULL")


def _check_after_crash(path: Path, config: Config) -> None:
    """Closing a connection that may write folds a leftover log into the file, so look read-only first."""
    path = path.resolve()
    if not (path.is_file() and Path(f"{path}-wal").exists()):
        return
    connect = partial(sqlite3.connect, f"{path.as_uri()}?mode=ro", LOCK_TIMEOUT, uri=True)
    engine = create_engine("sqlite://", creator=connect, poolclass=NullPool)
    with as_store_error(), engine.connect() as connection:
        connection.exec_driver_sql("BEGIN")
        _check_format(connection, config)


def _migrate(connection: Connection, config: Config) -> None:
    # Under the write lock, since two allocators may start at once.
    begin_write(connection)
    _check_format(connection, config)
    config.attributes["connection"] = connection
    command.upgrade(config, "head")
    connection.commit()
    _use_write_ahead_log(connection)


def _check_format(connection: Connection, config: Config) -> None:
    contents = inspect(connection)
    names = {*contents.get_table_names(), *contents.get_view_names()}
    # Many programs use Alembic, and some also number their formats from 0001.
    found = MigrationContext.configure(connection).get_current_heads() if names >= _IN_EVERY_FORMAT else ()
    if names and not found:
        raise StoreError("it holds another program's tables: give the path of a new file. It was not changed")
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    if not set(found) <= set(known):
        raise StoreError(
            f"it has format {found[0]}, from a newer promalloc, and this one reads up to {known[0]}: "
            "upgrade promalloc. The database was not changed"
        )


def _use_write_ahead_log(connection: Connection) -> None:
    """SQLite does not wait for this lock by itself."""
    deadline = time.monotonic() + LOCK_TIMEOUT
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            return
        except OperationalError as error:
            if "locked" not in str(error.orig) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
