"""Opens a database of either kind, and upgrades it to the current format."""

from promalloc.store.backends.database import Database
from promalloc.store.backends.locations import database_path, postgres_url, shown
from promalloc.store.backends.sqlite import Sqlite
from promalloc.store.errors import StoreError, as_store_error
from promalloc.store.formats import upgrade

__all__ = ["connect", "open_database", "shown"]


def open_database(location: str) -> Database:
    database = connect(location)
    try:
        with as_store_error(database.driver_error), database.engine.connect() as connection:
            database.begin_migration(connection)  # several allocators may start at once
            if database.is_closed(connection):  # this fails, with a message that says where the leases went
                connection.exec_driver_sql("UPDATE revision SET number = number")
            upgrade(connection)
            connection.commit()
            database.after_migration(connection)
    except BaseException:
        database.close()
        raise
    return database


def connect(location: str) -> Database:
    """Returns the database at a location, whatever its format. A missing SQLite file is made."""
    url = postgres_url(location)
    return _postgres(url) if url else Sqlite(database_path(location))


def _postgres(url: str) -> Database:
    try:
        from promalloc.store.backends.postgres import Postgres
    except ImportError:
        raise StoreError(
            "PostgreSQL needs its driver: in the checkout, run pip install '.[postgres]'"
        ) from None
    return Postgres(url)
