"""Upgrades a database to the current format. One that is not promalloc's, or is newer, is refused."""

from sqlalchemy import Connection, inspect, text

from promalloc.store.errors import StoreError

FORMATS = ("0001", "0002", "0003", "0004", "0005", "0006")  # the migrations
_IN_EVERY_FORMAT = {"alembic_version", "leases", "revision"}
_VERSION = text("SELECT version_num FROM alembic_version")


def check_format(connection: Connection) -> str | None:
    """Returns the format's version, or None if the database is empty."""
    contents = inspect(connection)
    names = {*contents.get_table_names(), *contents.get_view_names()}
    # Many programs use Alembic, and some also number their formats from 0001.
    found = connection.scalars(_VERSION).all() if names >= _IN_EVERY_FORMAT else []
    if names and not found:
        raise StoreError("it holds another program's tables: give a new file or database. It was not changed")
    if not set(found) <= set(FORMATS):
        raise StoreError(
            f"it has format {found[0]}, from a newer promalloc, and this one reads up to {FORMATS[-1]}: "
            "upgrade promalloc. The database was not changed"
        )
    return found[0] if found else None


def upgrade(connection: Connection, to: str = FORMATS[-1]) -> None:
    if check_format(connection) == to:
        return
    # Imported here, since it would make every restart a tenth slower.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", "promalloc.store:migrations")
    config.attributes["connection"] = connection
    command.upgrade(config, to)
