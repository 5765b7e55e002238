"""Keeps the leases in PostgreSQL, which allocators on several machines can share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import psycopg
from psycopg.adapt import Dumper
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, Dialect, Table, create_engine

from promalloc.store import tables
from promalloc.store.backends.database import CLOSING_TRIGGER, LOCK_TIMEOUT, POOL, Revision, sql_text
from promalloc.store.backends.locations import URL_FORM
from promalloc.store.errors import CommitUnknown, StoreError, reason

IDLE_TIMEOUT = 5.0  # after which the server takes the lock from an allocator that is frozen or cut off
LONG_IDLE_TIMEOUT = 30.0  # the same, while one migrates or loads every lease
_MIGRATION_LOCK = int.from_bytes(b"promallo")
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"  # so that what follows the lock sees the last writer's rows
# A restore makes the table anew, and a failover leads to another server.
_LOCK = "SELECT number, pruned, concat(tableoid, ' ', pg_postmaster_start_time()) FROM revision FOR UPDATE"
_LONG_PAUSE = f"SET LOCAL idle_in_transaction_session_timeout = '{LONG_IDLE_TIMEOUT}s'"
_UNLESS_IN_THE_URL = {
    "application_name": "promalloc",
    "target_session_attrs": "read-write",
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
}


class Postgres:
    driver_error: type[Exception] = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # its text may quote the password
            raise StoreError(f"{URL_FORM}, and only libpq's parameters after a ?") from None
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=partial(_connect, _UNLESS_IN_THE_URL | given | {"client_encoding": "UTF8"}),
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            use_native_hstore=False,
            **POOL,
        )
        self.dialect: Dialect = type(self.engine.dialect)(paramstyle="format")  # type: ignore[call-arg]

    def begin_migration(self, connection: Connection) -> None:
        if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
            raise StoreError(f"its encoding is {encoding}: make one with createdb -E UTF8 -T template0")
        connection.exec_driver_sql(
            f"{_BEGIN}; {_LONG_PAUSE}; SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '60s'; "
            f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
        )

    def after_migration(self, connection: Connection) -> None:
        pass

    def begin(self, cursor: psycopg.Cursor[Any]) -> Revision:
        cursor.execute(f"{_BEGIN}; {_LOCK}", prepare=False).nextset()
        if (row := cursor.fetchone()) is None:
            raise StoreError("its table `revision` is empty, as it is in the midst of a restore")
        return Revision(*row)

    def allow_long_pause(self, cursor: psycopg.Cursor[Any]) -> None:
        cursor.execute(_LONG_PAUSE)

    def commit(self, cursor: psycopg.Cursor[Any], revision: int | None) -> None:
        if cursor.connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.INTRANS:
            raise StoreError("a statement failed before the commit")  # COMMIT would roll back, with no error
        update = "" if revision is None else f"UPDATE revision SET number = {revision:d}; "
        try:
            cursor.execute(f"{update}COMMIT", prepare=False)
        except psycopg.Error as error:
            raise CommitUnknown(reason(error)) from None

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        with self.engine.connect() as connection:
            connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_LONG_PAUSE}")
            yield connection

    def insert_rows(self, connection: Connection, table: Table, rows: Sequence[Sequence[Any]]) -> None:
        cursor: Any = connection.connection.cursor()
        with cursor, cursor.copy(f"COPY {table.name} ({', '.join(table.c.keys())}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def close_for_writing(self, connection: Connection, message: str) -> None:
        statements = [
            "SET LOCAL standard_conforming_strings = on",  # so that a backslash in the message is plain text
            f"CREATE FUNCTION {CLOSING_TRIGGER}() RETURNS trigger LANGUAGE plpgsql "
            "AS 'BEGIN RAISE EXCEPTION USING MESSAGE = TG_ARGV[0]; END'",
            *(
                f"CREATE TRIGGER {CLOSING_TRIGGER} BEFORE INSERT OR UPDATE OR DELETE ON {table} "
                f"EXECUTE FUNCTION {CLOSING_TRIGGER}({sql_text(message)})"
                for table in tables.metadata.tables
            ),
        ]
        for statement in statements:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def is_closed(self, connection: Connection) -> bool:
        query = "SELECT 1 FROM pg_trigger WHERE tgrelid = to_regclass('revision') AND tgname = %s"
        return bool(connection.exec_driver_sql(query, (CLOSING_TRIGGER,)).scalar())

    def reopen(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"DROP FUNCTION IF EXISTS {CLOSING_TRIGGER} CASCADE")

    def close(self) -> None:
        self.engine.dispose()


class _Text(Dumper):
    """Writes a NUL character as its visible symbol, since PostgreSQL's text cannot hold one."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\N{SYMBOL FOR NULL}").encode(errors="backslashreplace")


class _Cursor(psycopg.Cursor[Any]):
    def executemany(self, query: Any, params_seq: Iterable[Any], *, returning: bool = False) -> None:
        """Runs each statement in turn. In a pipeline a frozen allocator would never be timed out."""
        for parameters in params_seq:
            self.execute(query, parameters)


def _connect(parameters: dict[str, Any]) -> psycopg.Connection[Any]:
    connection = psycopg.connect(autocommit=True, cursor_factory=_Cursor, **parameters)
    connection.adapters.register_dumper(str, _Text)
    try:
        connection.execute(f"""
            SET lock_timeout = '{LOCK_TIMEOUT}s';
            SET statement_timeout = '{LOCK_TIMEOUT + 5}s';
            SET idle_in_transaction_session_timeout = '{IDLE_TIMEOUT}s';
            SET tcp_user_timeout = '{IDLE_TIMEOUT}s';
            SET tcp_keepalives_idle = 10;
            SET extra_float_digits = 3;
            SELECT set_config('synchronous_commit', 'on', false)
            WHERE current_setting('synchronous_commit') = 'off'
        """)
    except psycopg.Error:
        connection.close()
        raise
    return connection
