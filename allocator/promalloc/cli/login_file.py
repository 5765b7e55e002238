"""Writes and reads a login file, which holds all that a user needs to reach an allocator."""

import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import yaml

from promalloc.client.settings import reporting_problems
from promalloc.rules.document import MAX_BYTES, compose
from promalloc.rules.syntax import Key, Parsed, Record, text
from promalloc.store.private_files import private

# Only these are taken from a CA's file, since it may hold a private key too.
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\s]+)-----END CERTIFICATE-----")
_HEADING = "# Install this with `promalloc login FILE`, and then delete it. It holds a secret.\n"


class LoginFile(NamedTuple):
    url: str
    token: str
    ca: str | None = None  # certificates in PEM


def certificates_in(pem: str) -> str:
    """Returns the certificates in PEM's usual form, even if a mail program has rewrapped them."""
    bodies = ("\n".join(re.findall(".{1,64}", "".join(each.split()))) for each in _CERTIFICATE.findall(pem))
    if not (
        found := "".join(
            f"-----BEGIN CERTIFICATE-----\n{each}\n-----END CERTIFICATE-----\n" for each in bodies
        )
    ):
        raise ValueError("it has no certificate in PEM format")
    return found


def write_login(path: Path, login: LoginFile) -> None:
    """Writes a login file that only its owner can read. Raises OSError if the file exists."""
    content = _HEADING + yaml.safe_dump({"url": login.url, "token": login.token}, sort_keys=False)
    if login.ca:
        content += "ca: |\n" + "".join(f"  {line}\n" for line in login.ca.splitlines())
    with open(path, "x", encoding="utf-8", opener=private) as file:
        file.write(content)


def read_login(file: BinaryIO) -> LoginFile:
    """Parses a login file, or raises a PromallocError that quotes none of its values."""
    with reporting_problems(getattr(file, "name", "-")) as reader:
        login: LoginFile = _FILE.read(reader, compose(file.read(MAX_BYTES + 1), "token: TOKEN"), "")
    return login


def _login(item: Parsed) -> LoginFile:
    for key in sorted({"url", "token"} - item.nodes.keys()):
        item.report_missing(
            f"it has no {key}: give the file that `promalloc tokens create --login-file` wrote"
        )
    return LoginFile(item.values.get("url", ""), item.values.get("token", ""), item.values.get("ca"))


_FILE = Record(
    "a login file",
    {
        "url": Key(text(), "The allocator's URL, or several with commas between"),
        "token": Key(text(), "The user's token"),
        "ca": Key(text(certificates_in), "The certificate of the allocator's CA"),
    },
    _login,
)
