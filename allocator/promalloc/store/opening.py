"""Opens a database, in today's format."""

from promalloc.store.database import Database
from promalloc.store.errors import StoreError, as_store_error
from promalloc.store.formats import upgrade
from promalloc.store.locations import database_path, postgres_url, shown
from promalloc.store.sqlite import Sqlite

__all__ = ["open_database", "shown"]


def open_database(location: str) -> Database:
    url = postgres_url(location)
    database = _postgres(url) if url else Sqlite(database_path(location))
    try:
        with as_store_error(database.driver_error), database.engine.connect() as connection:
            database.begin_migration(connection)  # several allocators may start at once
            upgrade(connection)
            connection.commit()
            database.after_migration(connection)
    except BaseException:
        database.close()
        raise
    return database


def _postgres(url: str) -> Database:
    try:
        from promalloc.store.postgres import Postgres
    except ImportError:
        raise StoreError(
            "PostgreSQL needs its driver: in the checkout, run pip install '.[postgres]'"
        ) from None
    return Postgres(url)
