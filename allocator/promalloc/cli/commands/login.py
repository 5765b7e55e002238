"""The `login` command, which puts a login file's URL, token and CA into the user's settings."""

import os
import tempfile
from typing import BinaryIO, cast

import click
import yaml

from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.login_file import LoginFile, read_login
from promalloc.cli.output import say
from promalloc.client.api import Client
from promalloc.client.errors import Json, PromallocError
from promalloc.client.settings import read_settings, settings_path
from promalloc.rules.document import as_text
from promalloc.store.private_files import make_folders, replace_private_file
from promalloc.token_secrets import without_secrets

_REPLACED = ("url", "token", "ca_file")
_CA_NAME = "allocator-ca.pem"


@click.command()
@click.argument("file")
def login(file: str) -> None:
    """Install the login file that an admin made for you, so that every command can reach the allocator.

    Your other settings stay as they are. Nothing changes unless the allocator accepts the token.
    """
    path = settings_path()
    with reporting_api_errors():
        given = _read(file)
        read_settings()  # a damaged file is reported, and not overwritten
        token = _tried(given)
    try:
        make_folders(path.parent)
        if given.ca:
            replace_private_file(path.with_name(_CA_NAME), given.ca.encode())
        values = {"url": given.url, "token": given.token} | ({"ca_file": _CA_NAME} if given.ca else {})
        replace_private_file(
            path.resolve(), _with_values(as_text(path.read_bytes()) if path.exists() else "", values).encode()
        )
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    if token:
        teams = f", in {', '.join(token['teams'])}" if token["teams"] else ""
        until = f" The token expires at {token['expires_at']}." if token["expires_at"] else ""
        say(f"You are {token['user']}{teams}, with the role {token['role']}.{until}")
    say(f"Saved in {path}. You can now delete the login file.")
    for variable in (f"PROMALLOC_{name.upper()}" for name in _REPLACED):
        if os.environ.get(variable, "").strip():
            say(f"{variable} is set, and overrides what was saved: unset it.", "yellow", err=True)


def _read(file: str) -> LoginFile:
    """Reads the file. No error repeats a token that was typed in the wrong place."""
    try:
        with click.open_file(file, "rb") as opened:
            return read_login(cast(BinaryIO, opened))
    except OSError as error:
        raise PromallocError(f"cannot read {without_secrets(file)}: {error.strerror}") from None
    except PromallocError as error:
        raise PromallocError(without_secrets(str(error))) from None


def _tried(given: LoginFile) -> Json | None:
    """Returns what the allocator knows of the token, or None if it needs none."""
    with tempfile.NamedTemporaryFile("w") as ca_file:
        print(given.ca or "", file=ca_file, flush=True)
        client = Client(given.url, given.token, ca_file=given.ca and ca_file.name, use_settings=False)
        token: Json | None = client.whoami()["token"]
    return token


def _with_values(settings: str, values: dict[str, str]) -> str:
    """Returns the settings with these values in place of the old ones, and with all else as it was typed."""
    root, lines = (
        yaml.compose(settings, yaml.SafeLoader),
        settings.removeprefix("\N{BYTE ORDER MARK}").splitlines(),
    )
    new = yaml.safe_dump(values, sort_keys=False).splitlines()
    if not isinstance(root, yaml.MappingNode):
        return "\n".join([*lines, *new, ""])
    old = [(key, value) for key, value in root.value if key.value.casefold().replace("-", "_") in _REPLACED]
    if root.flow_style:
        rest = yaml.MappingNode(root.tag, [each for each in root.value if each not in old], flow_style=False)
        return "\n".join(new) + "\n" + (str(yaml.serialize(rest)) if rest.value else "")
    spans = [range(key.start_mark.line, _last_line(value) + 1) for key, value in old]
    first, indent = root.value[0][0].start_mark.line, " " * root.value[0][0].start_mark.column
    kept = (line for at, line in enumerate(lines[first:], first) if not any(at in span for span in spans))
    return "\n".join([*lines[:first], *(indent + line for line in new), *kept, ""])


def _last_line(node: yaml.Node) -> int:
    """Returns a value's last line. YAML lets a block end only where the next key begins."""
    if isinstance(node, yaml.SequenceNode) and not node.flow_style:
        return _last_line(node.value[-1])
    return int(node.end_mark.line) - (node.end_mark.column == 0)
