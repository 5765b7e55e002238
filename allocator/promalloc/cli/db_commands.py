"""These work on the database itself, so they need no running allocator and no token."""

from pathlib import Path

import click

from promalloc.cli.output import say


@click.group()
def db() -> None:
    """Look after the lease database."""


@db.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--db",
    "location",
    metavar="PATH",
    help="The SQLite file to copy. [default: ~/.local/state/promalloc/leases.db]",
)
def backup(file: Path, location: str | None) -> None:
    """Copy the lease database to the new FILE. Allocators may keep running."""
    from promalloc.cli.running import state_directory
    from promalloc.store.backup import back_up
    from promalloc.store.errors import StoreError
    from promalloc.store.opening import shown

    location = location or str(state_directory() / "leases.db")
    try:
        back_up(location, file)
    except StoreError as error:
        raise click.ClickException(f"cannot back up {shown(location)}: {error}") from None
    say(f"Copied {shown(location)} to {file}.")
