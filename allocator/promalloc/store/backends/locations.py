"""Parses what `--db` may name: a file's path, a sqlite:/// URL or a postgresql:// URL."""

import os
import re
from pathlib import Path

from promalloc.store.errors import StoreError

_POSTGRES = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?:", re.IGNORECASE)
_KEYWORDS = re.compile(r"(?:^|\s)(?:host|dbname|password)\s*=")
_CREDENTIALS = re.compile(r"[^/@:]*:[^/@]*@")  # a URL whose scheme was left out or mistyped
# With any other @, libpq would take a part of the password for a host, and name it in its errors.
_URL = re.compile(
    r"(?P<scheme>[\w+]+://)(?:(?P<user>[^:/?@]*)(?::[^/@]*)?@)?"
    r"(?P<place>(?:(?:\[[^\]@]*\]|[^:/?@,]*)(?::\d+)?(?:,|(?=[/?]|$)))++(?:/[^?@]*)?)(?:\?[^@]*)?"
)
URL_FORM = (
    "write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with %40 for an @, %2F for a / and %25 for a % in the password"
)


def postgres_url(location: str) -> str | None:
    """Returns the URL in the form that libpq takes, or None if `location` is not meant for PostgreSQL."""
    is_mistyped = "://" not in location and _CREDENTIALS.search(location)
    if not (_POSTGRES.match(location) or _KEYWORDS.search(location) or is_mistyped):
        return None
    if not _URL.fullmatch(location := location.strip()):
        raise StoreError(URL_FORM)
    return f"postgresql://{location.partition('://')[2]}"


def database_path(location: str) -> Path:
    path = location.removeprefix("sqlite:///")
    if "://" in path:
        scheme = path.partition("://")[0]
        raise StoreError(
            f"{scheme} databases are not supported: give the path of a SQLite file, or a postgresql:// URL"
        )
    if path in ("", ":memory:"):
        raise StoreError("leases must outlast a restart: give the path of a file")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown ~user)


def existing_database_path(location: str) -> Path:
    """Returns the path of a SQLite database. Raises StoreError if no such file exists."""
    if not (path := database_path(location)).is_file():
        raise StoreError("there is no such file: give the allocator's own --db")
    return path


def shown_in_full(location: str) -> str:
    """Returns a valid location as `shown` does, but a file by a path that is right in any directory."""
    return shown(location if postgres_url(location) else database_path(location).absolute())


def shown(location: Path | str) -> str:
    """Returns a location for logs and messages: with no password, and no query that may hold one."""
    text = str(location)
    if text.startswith("sqlite:///") or not (
        "://" in text or _POSTGRES.match(text) or _KEYWORDS.search(text) or _CREDENTIALS.search(text)
    ):
        return text
    if url := _URL.fullmatch(text.strip()):
        return url["scheme"] + (f"{url['user']}@" if url["user"] else "") + url["place"]
    return "(not shown, since it may hold a password)"
