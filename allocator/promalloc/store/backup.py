"""Backs up a SQLite database while allocators write to it."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from promalloc.store.backends.locations import existing_database_path, postgres_url
from promalloc.store.backends.sqlite import read_only
from promalloc.store.errors import StoreError
from promalloc.store.formats import check_format


def back_up(location: str, target: Path) -> None:
    """Copies the database to `target`, which appears whole or not at all. The source is never changed."""
    if postgres_url(location):
        raise StoreError("PostgreSQL has its own tool: run umask 077; pg_dump -Fc --file=FILE URL")
    source = existing_database_path(location)
    if os.path.lexists(target):
        raise StoreError(f"{target} already exists: give a new name")
    try:
        with read_only(source) as connection, tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            if check_format(connection) is None:
                raise StoreError("it is empty: give the allocator's own --db")
            copy = Path(scratch, "copy")
            copy.touch(0o600)
            with closing(sqlite3.connect(copy)) as written:
                connection.connection.backup(written)
                written.execute("PRAGMA journal_mode=DELETE")  # so that reading it makes no files beside it
            copy.rename(target)
    except OSError as error:
        raise StoreError(f"cannot write {target}: {error.strerror}") from None
