"""The `db` commands. They open the database directly, so they need no running allocator and no token."""

from pathlib import Path
from shlex import quote

import click

from promalloc.cli.output import say
from promalloc.model.units import counted


@click.group()
def db() -> None:
    """Back up or move the lease database."""


@db.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--db",
    "location",
    metavar="PATH",
    help="The SQLite file to copy. [default: ~/.local/state/promalloc/leases.db]",
)
def backup(file: Path, location: str | None) -> None:
    """Copy the lease database to FILE, which must not exist yet. Allocators may keep running."""
    from promalloc.cli.running import state_directory
    from promalloc.store.backends.locations import shown
    from promalloc.store.backup import back_up
    from promalloc.store.errors import StoreError

    location = location or str(state_directory() / "leases.db")
    try:
        back_up(location, file)
    except StoreError as error:
        raise click.ClickException(f"cannot back up {shown(location)}: {error}") from None
    say(f"Copied {shown(location)} to {file}.")


@db.command()
@click.option(
    "--from",
    "source",
    required=True,
    metavar="PATH|URL",
    help="The database that the allocator uses now (its --db).",
)
@click.option(
    "--to",
    "target",
    required=True,
    metavar="PATH|URL",
    help="A new SQLite file, or an empty PostgreSQL database.",
)
@click.option(
    "--keep-source",
    is_flag=True,
    help="Leave the source open for writing. Use this for a trial run, or to copy a backup.",
)
def copy(source: str, target: str, keep_source: bool) -> None:
    """Move everything to another database, such as from SQLite to PostgreSQL.

    Allocators may be running. The source keeps its rows but is closed for writing, so that no later change
    is lost and no GPU is granted from both databases. Afterwards, restart the allocators with the new --db.
    """
    from promalloc.store.backends.locations import shown, shown_in_full
    from promalloc.store.copying import copy_database
    from promalloc.store.errors import StoreError

    try:
        copied = copy_database(source, target, close_source=not keep_source)
    except StoreError as error:
        raise click.ClickException(f"cannot copy the lease database. {error}") from None
    old, new = shown(source), shown_in_full(target)
    leases, nodes = counted(copied.rows["leases"], "lease"), counted(copied.rows["nodes"], "node")
    say(f"Copied {old} to {new}: {leases}, {nodes}, and all drains, newcomers and usage.")
    if copied.source_was_closed:
        say("The source had been moved once before. This copy lacks the changes made to that earlier copy.")
    if copied.source_closed:
        say(f"{old} is closed for writing: an allocator on it refuses grants and renewals with 503.")
        say(f"Next, restart every allocator with --db {quote(new)}. Do it now, as running jobs must renew.")
    else:
        why = "" if keep_source else f", because it has the older format {copied.source_format}"
        say(f"{old} was left open for writing{why}. What is written there from now on is not in the copy.")
        say(f"Stop every allocator on it before you start one with --db {quote(new)}.")
        say("If one has granted a lease since this copy, copy again into a new database.")
    if "://" in new and new != target.strip():
        say("The URL is shown here without its password and options.")


@db.command()
@click.option("--db", "location", required=True, metavar="PATH|URL", help="The source of an earlier copy.")
def reopen(location: str) -> None:
    """Let allocators write again to a database that `db copy` closed.

    First stop every allocator that uses the copy. The reopened database lacks the leases that were granted
    from the copy. To keep those, run `db copy` from the copy to a new database instead.
    """
    from promalloc.store.backends.locations import shown
    from promalloc.store.copying import reopen_database
    from promalloc.store.errors import StoreError

    try:
        was_closed = reopen_database(location)
    except StoreError as error:
        raise click.ClickException(f"cannot reopen the lease database. {error}") from None
    if was_closed:
        say(f"{shown(location)} is open for writing again. Do not start an allocator on its copy.")
    else:
        say(f"{shown(location)} was not closed.")
