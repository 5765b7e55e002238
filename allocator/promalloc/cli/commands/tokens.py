"""The `tokens` commands. With --tokens they edit the token file, and otherwise they call the allocator."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, TextIO, TypeVar
from urllib.parse import quote, urlsplit

import click

from promalloc.cli.client_command import url_option
from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.login_file import LoginFile, certificates_in, write_login
from promalloc.cli.option_types import user_or_team_name
from promalloc.cli.output import say, table
from promalloc.cli.times import parse_future_time
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.client.settings import setting
from promalloc.csv_files import CsvError, read_rows
from promalloc.model.addresses import is_loopback
from promalloc.model.request import ANONYMOUS
from promalloc.model.token import Role, Token
from promalloc.model.units import counted, quoted
from promalloc.rules.reader import choice
from promalloc.store.private_files import make_private_folder
from promalloc.token_secrets import digest
from promalloc.web.auth.token_file import TokenFileError, editing, new_token, read_token_file, read_tokens

T = TypeVar("T")

MAX_AT_ONCE = 10_000
_COLUMNS = ("user", "team", "teams", "role", "expires")

_token_file = click.option(
    "--tokens",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Use this token file, as given to the allocator's --tokens, and call no allocator.",
)


class _TokenOwner(NamedTuple):
    """Describes the user for whom a token is to be made."""

    user: str
    role: Role
    teams: Sequence[str]
    expires: datetime | None


@click.group()
def tokens() -> None:
    """Create, list and revoke tokens. A running allocator sees a change within a second.

    With an admin's token, they are kept in the database, and so hold on all allocators that share it.
    The first admin's token goes in the token file.
    """


@tokens.command()
@click.argument("user", type=user_or_team_name, required=False)
@click.option(
    "--role",
    type=click.Choice([role.value for role in Role], case_sensitive=False),
    default=Role.USER.value,
    show_default=True,
    help="A viewer can read, a user can also hold leases, a node can only announce itself, "
    "and an admin can do everything.",
)
@click.option(
    "--team",
    "teams",
    type=user_or_team_name,
    multiple=True,
    metavar="NAME",
    help="A team that the token's leases may belong to. May be repeated; the first is the default.",
)
@click.option(
    "--expires", type=parse_future_time, metavar="TIME", help="Such as 180d or 2027-09-30. [default: never]"
)
@click.option(
    "--login-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the token, the URL and the CA to this new file, for `promalloc login`.",
)
@click.option(
    "--from",
    "people",
    type=click.File(encoding="utf-8-sig"),
    metavar="USERS.csv",
    help="Make a token for each row. The columns are user, and optionally teams, role and expires.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="With --from: the folder for the login files.",
)
@click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The certificate of the allocator's CA. [default: the site's, or the one in your settings]",
)
@_token_file
@url_option
def create(
    user: str | None,
    role: str,
    teams: tuple[str, ...],
    expires: datetime | None,
    login_file: Path | None,
    people: TextIO | None,
    out: Path | None,
    ca_file: Path | None,
    path: Path | None,
    url: str | None,
) -> None:
    """Create a token for USER, and print it once. Use the user's login name on the nodes as USER."""
    if bool(user) == bool(people) or bool(people) != bool(out) or (people and login_file):
        raise click.UsageError("give either USER, or --from USERS.csv with --out DIR")
    if user == ANONYMOUS:
        raise click.UsageError(f"{ANONYMOUS} owns the leases that name no user: choose another name")
    given = _TokenOwner(user or "", Role(role), teams, expires)
    made = [
        new_token(each.role, each.user, *each.teams, expires_at=each.expires)
        for each in (_read_owners(people, given) if people else [given])
    ]
    files = [login_file] if login_file else []
    if out:
        files = [out / f"{quote(token.user, safe='')}.login.yaml" for token, _ in made]
    with _reporting_errors(path):
        client = None if path else Client(url, ca_file=ca_file)
        with _login_files(
            files, [secret for _, secret in made], _access(client, path, url, ca_file) if files else None
        ):
            _store(made, client, path)
    token, secret = made[0]
    if out:
        say(f"Made {counted(len(made), 'token')}. Give each user their file in {out}, for `promalloc login`.")
    elif login_file:
        say(f"Token {token.id}, role {role}, is in {login_file}. Give that to {user}, for `promalloc login`.")
    else:
        say(f"Token {token.id}, role {role}, for {user}. It cannot be shown again:", err=True)
        click.echo(secret)


@tokens.command("list")
@_token_file
@url_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_tokens(path: Path | None, url: str | None, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    with _reporting_errors(path):
        found = _views(read_tokens(path)) if path else Client(url).tokens()
    if as_json:
        click.echo(json.dumps({"tokens": found}, indent=2))
        return
    rows = (
        (
            each["id"],
            each["role"],
            each["user"],
            ", ".join(each["teams"]),
            each["created_at"],
            each["expires_at"],
        )
        for each in found
    )
    table(("ID", "ROLE", "USER", "TEAM", "CREATED", "EXPIRES"), rows)


@tokens.command()
@click.argument("name", metavar="ID|USER|TOKEN")
@_token_file
@url_option
def revoke(name: str, path: Path | None, url: str | None) -> None:
    """Revoke one token, or all of a user's. Their leases stay until they end or an admin releases them."""
    with _reporting_errors(path):
        revoked = _revoke_in_file(path, name.strip()) if path else Client(url).revoke_tokens(name.strip())
    for token in revoked:
        say(f"Revoked {token['id']}, role {token['role']}, of {token['user']}.")
    if path and revoked[0]["user"] == name.strip():
        say("Any that the database has for this user stay valid: run this without --tokens too.", err=True)


def _revoke_in_file(path: Path, name: str) -> list[Json]:
    hashed = digest(name) if name.isascii() else None
    read_tokens(path)  # fails on a mistyped path, where `editing` would create a file
    with editing(path) as entries:
        revoked = [token for token in entries if name in (token.id, token.user) or token.sha256 == hashed]
        if not revoked:  # the message omits the name, which may be a token
            raise click.ClickException(f"{path} has no such token or user: see `promalloc tokens list`")
        entries[:] = [token for token in entries if token not in revoked]
    return _views(revoked)


def _views(found: Sequence[Token]) -> list[Json]:
    from promalloc.web.schemas.tokens import token_view  # it loads much that the other commands do without

    return [dict(token_view(each)) for each in found]


def _store(made: Sequence[tuple[Token, str]], client: Client | None, path: Path | None) -> None:
    """Stores all the tokens, or none."""
    if path:
        with editing(path) as entries:
            entries.extend(token for token, _ in made)
    elif client:
        with ExitStack() as undo:
            for token, secret in made:
                client.create_token(token.user, token.role, token.teams, token.expires_at, secret)
                undo.callback(client.revoke_tokens, token.id)
            undo.pop_all()


def _read_owners(file: TextIO, defaults: _TokenOwner) -> list[_TokenOwner]:
    """Reads the list of users. What a row leaves empty comes from the flags."""
    seen: set[str] = set()

    def owner(cells: dict[str, str], _separator: str) -> _TokenOwner:
        user = _cell("user", user_or_team_name, cells.get("user", ""))
        listed = re.split("[,;|\n]", f"{cells.get('team', '')},{cells.get('teams', '')}")
        teams = [_cell("teams", user_or_team_name, each) for each in listed if each.strip()]
        expires = (
            _cell("expires", parse_future_time, cells["expires"])
            if cells.get("expires")
            else defaults.expires
        )
        if user.casefold() == ANONYMOUS or user.casefold() in seen or len(seen) >= MAX_AT_ONCE:
            raise ValueError(
                f"{quoted(user)} is listed twice, is {ANONYMOUS}, or is beyond row {MAX_AT_ONCE}"
            )
        seen.add(user.casefold())
        role = (
            choice({each.value: each for each in Role})(cells["role"]) if cells.get("role") else defaults.role
        )
        return _TokenOwner(user, role, teams or defaults.teams, expires)

    try:
        # A column that was left out could be the one that limits the tokens.
        owners = list(read_rows(file, _COLUMNS, ["user"], owner, other_columns=False))
    except CsvError as error:
        raise click.ClickException(f"no token was made: {file.name}: {error}") from None
    except UnicodeError:
        raise click.ClickException(f"{file.name} is not UTF-8 text: save it as CSV UTF-8") from None
    if not owners:
        raise click.ClickException(f"{file.name} has no users below its header")
    return owners


def _cell(column: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except click.BadParameter as error:
        raise ValueError(f"{column}: {error.message}") from None


def _access(client: Client | None, path: Path | None, url: str | None, ca_file: Path | None) -> LoginFile:
    """Returns the URL and the CA that users need: as given, or else the site's or the admin's own."""
    from promalloc.site.layout import CA_CERTIFICATE
    from promalloc.site.units import site_of_token_file

    site = site_of_token_file(path) if path else None
    url = url or (site.url if site else ",".join(sorted(client.urls)) if client else setting("url"))
    if not url:
        raise click.UsageError("a login file needs the URL at which users reach the allocator: give --url")
    try:
        hosts = [urlsplit(each if "//" in each else f"//{each}").hostname or "" for each in url.split(",")]
    except ValueError:
        raise click.UsageError("--url is not valid: write one like https://head:10836") from None
    if any(map(is_loopback, hosts)):
        say(f"{url} works only on this machine. For other machines, give --url.", "yellow", err=True)
    ca = ca_file or (site.directory / CA_CERTIFICATE if site else setting("ca_file"))
    try:
        return LoginFile(url, "", certificates_in(Path(ca).read_text(encoding="latin-1")) if ca else None)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"cannot use the CA's file {ca}: {getattr(error, 'strerror', error)}"
        ) from None


@contextmanager
def _login_files(paths: Sequence[Path], secrets: Sequence[str], access: LoginFile | None) -> Iterator[None]:
    """Writes the files first, so that no token lacks its file, and removes them if the block fails."""
    with ExitStack() as undo:
        for path, secret in zip(paths, secrets, strict=False):
            assert access
            try:
                if not path.parent.exists():
                    make_private_folder(path.parent)
                write_login(path, access._replace(token=secret))
            except OSError as error:
                raise click.ClickException(
                    f"cannot create {path}: {error.strerror}. No token was made"
                ) from None
            undo.callback(path.unlink)
        yield
        undo.pop_all()


@contextmanager
def _reporting_errors(path: Path | None) -> Iterator[None]:
    """Reports an error of the allocator or in the token file, and warns of damaged lines."""
    try:
        with reporting_api_errors():
            yield
        if path and (warning := read_token_file(path).warning):
            say(f"Warning: {warning}.", err=True)
    except TokenFileError as error:
        raise click.ClickException(str(error)) from None
