"""The `tokens` commands. They edit the token file directly, so they need no running allocator."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from promalloc.cli.option_types import user_or_team_name
from promalloc.cli.output import say, table
from promalloc.model.request import ANONYMOUS
from promalloc.web.auth.token_file import TokenFileError, editing, read_token_file, read_tokens
from promalloc.web.auth.tokens import Role, digest, new_token

_token_file = click.option(
    "--tokens",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The token file, as given to the allocator's --tokens.",
)


@click.group()
def tokens() -> None:
    """Create, list and revoke tokens. A running allocator sees a change within a second."""


@tokens.command()
@click.argument("user", type=user_or_team_name)
@click.option(
    "--role",
    type=click.Choice([role.value for role in Role], case_sensitive=False),
    default=Role.USER.value,
    show_default=True,
    help="A viewer can read, a user can also hold leases, a node can only announce itself, "
    "and an admin can do everything.",
)
@click.option(
    "--team", type=user_or_team_name, metavar="NAME", help="The team that the token's leases belong to."
)
@_token_file
def create(user: str, role: str, team: str | None, path: Path) -> None:
    """Create a token for USER, and print it once. Use the user's login name on the nodes as USER."""
    if user == ANONYMOUS:
        raise click.UsageError(f"{ANONYMOUS} owns the leases that name no user: choose another name")
    token, secret = new_token(Role(role), user, team)
    with _reporting_errors(path), editing(path) as entries:
        entries.append(token)
    say(f"Token {token.id}, role {role}, for {user}. It cannot be shown again:", err=True)
    click.echo(secret)


@tokens.command("list")
@_token_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_tokens(path: Path, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    fields = ("id", "role", "user", "team", "created_at")
    with _reporting_errors(path):
        rows = [[getattr(token, field) for field in fields] for token in read_tokens(path)]
    if as_json:
        click.echo(json.dumps({"tokens": [dict(zip(fields, row, strict=True)) for row in rows]}, indent=2))
    else:
        table(("ID", "ROLE", "USER", "TEAM", "CREATED"), rows)


@tokens.command()
@click.argument("name", metavar="ID|USER|TOKEN")
@_token_file
def revoke(name: str, path: Path) -> None:
    """Revoke one token, or all of a user's. Their leases stay until they end or an admin releases them."""
    name = name.strip()
    hashed = digest(name) if name.isascii() else None
    with _reporting_errors(path):
        read_tokens(path)  # fails on a mistyped path, where `editing` would create a file
        with editing(path) as entries:
            revoked = [token for token in entries if name in (token.id, token.user) or token.sha256 == hashed]
            if not revoked:  # the message omits the name, which may be a token
                raise click.ClickException(f"{path} has no such token or user: see `promalloc tokens list`")
            entries[:] = [token for token in entries if token not in revoked]
    for token in revoked:
        say(f"Revoked {token.id}, role {token.role}, of {token.user}.")


@contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    """Reports an error in the token file as a command error, and warns about damaged lines."""
    try:
        yield
        if warning := read_token_file(path).warning:
            say(f"Warning: {warning}.", err=True)
    except TokenFileError as error:
        raise click.ClickException(str(error)) from None
