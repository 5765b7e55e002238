"""Opens the job database, a SQLite file that the job commands and the runner share."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from promalloc.client.errors import PromallocError

FORMAT = 1
_LOCK_TIMEOUT = 30
_SCHEMA = """
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT,
    command TEXT NOT NULL,
    request TEXT NOT NULL,
    shape TEXT NOT NULL,  -- the request without its name: jobs of one shape share their places in the queue
    max_running INTEGER,
    retries INTEGER NOT NULL,
    notifies INTEGER NOT NULL,
    submitted_at REAL NOT NULL,
    ended_at REAL,
    submission TEXT NOT NULL
);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE TABLE tasks (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    state TEXT NOT NULL,
    params TEXT NOT NULL,
    attempt TEXT,  -- the key of the one that is under way
    is_cancelled INTEGER NOT NULL DEFAULT 0,
    runs INTEGER NOT NULL DEFAULT 0,
    retries_used INTEGER NOT NULL DEFAULT 0,
    failed_logins INTEGER NOT NULL DEFAULT 0,
    lease TEXT,
    resumes TEXT,
    nodes TEXT,
    started_at REAL,
    ended_at REAL,
    exit_code INTEGER,
    reason TEXT,
    result TEXT,
    usage_summary TEXT,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE INDEX tasks_by_state ON tasks (job, state, number);
CREATE TABLE attempts (
    key TEXT PRIMARY KEY,
    secret TEXT NOT NULL,
    job INTEGER NOT NULL,
    task INTEGER NOT NULL,
    restarts INTEGER NOT NULL,
    lease TEXT,
    boots TEXT,
    verdict TEXT
);
CREATE TABLE dependencies (  -- a row goes once its parent has succeeded
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    parent INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    PRIMARY KEY (job, parent)
);
CREATE INDEX dependencies_by_parent ON dependencies (parent);
CREATE TABLE notices (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    kind TEXT NOT NULL,
    text TEXT NOT NULL,
    is_sent INTEGER,  -- null until it has been tried
    PRIMARY KEY (job, kind)
);
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO facts VALUES ('runner_id', lower(hex(randomblob(8))))
"""


class JobDatabase:
    """One connection, which threads take turns with. A transaction is on disk when its block ends."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._as_error():
            self._connection = sqlite3.connect(
                path, _LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
            )
            self._connection.row_factory = sqlite3.Row
            self._connection.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON")
            found = self._format()
        if found > FORMAT:
            raise PromallocError(f"{path} is from a newer promalloc: upgrade this one. It was not changed.")
        if not found:
            self._create()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    @contextmanager
    def transaction(self, kind: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._lock, self._as_error(), self._connection:
            self._connection.execute(f"BEGIN {kind}")
            yield self._connection

    def rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._lock, self._as_error():
            return self._connection.execute(query, values).fetchall()

    def fact(self, name: str) -> str | None:
        return next((row[0] for row in self.rows("SELECT value FROM facts WHERE name = ?", name)), None)

    def set_fact(self, name: str, value: str) -> None:
        if self.fact(name) != value:
            self.rows("REPLACE INTO facts VALUES (?, ?)", name, value)

    def _format(self) -> int:
        return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

    def _create(self) -> None:
        with self.transaction() as connection:
            if not self._format():  # another command may have been first
                for statement in (*_SCHEMA.split(";"), f"PRAGMA user_version = {FORMAT}"):
                    connection.execute(statement)
        # A write-ahead log keeps a suspended reader from blocking the runner. It needs all users of the file
        # to be on one machine, which they are.
        self.rows("PRAGMA journal_mode = WAL")

    @contextmanager
    def _as_error(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise PromallocError(f"The job database {self._path} cannot be used: {error}.") from None
