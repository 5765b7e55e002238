"""Brings a database to today's format, or refuses it untouched."""

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, inspect

from promalloc.store.errors import StoreError

_IN_EVERY_FORMAT = {"alembic_version", "leases", "revision"}


def check_format(connection: Connection) -> str | None:
    """The format's version, or None if the database is empty."""
    contents = inspect(connection)
    names = {*contents.get_table_names(), *contents.get_view_names()}
    # Many programs use Alembic, and some also number their formats from 0001.
    found = MigrationContext.configure(connection).get_current_heads() if names >= _IN_EVERY_FORMAT else ()
    if names and not found:
        raise StoreError("it holds another program's tables: give a new file or database. It was not changed")
    known = [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]
    if not set(found) <= set(known):
        raise StoreError(
            f"it has format {found[0]}, from a newer promalloc, and this one reads up to {known[0]}: "
            "upgrade promalloc. The database was not changed"
        )
    return found[0] if found else None


def upgrade(connection: Connection) -> None:
    check_format(connection)
    config = _config()
    config.attributes["connection"] = connection
    command.upgrade(config, "head")


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", "promalloc.store:migrations")
    return config
