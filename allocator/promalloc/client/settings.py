"""Reads the user's settings file, whose values apply where no argument or variable gives one."""

import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from promalloc.client.errors import PromallocError

if TYPE_CHECKING:
    from yaml import Node

    from promalloc.rules.reader import Reader

log = logging.getLogger(__name__)
KEYS = ("url", "token", "ca_file", "runner_host", "notify", "keep_jobs")
_SECRET_KEYS = ("token", "notify")


class Settings(NamedTuple):
    values: Mapping[str, str] = {}
    request_fields: "Node | None" = None  # all other keys, as a YAML mapping


def user_folder(variable: str, default: str) -> Path:
    """Returns promalloc's folder in one of the XDG base directories."""
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path.home() / default) / "promalloc"


def settings_path() -> Path:
    return user_folder("XDG_CONFIG_HOME", ".config") / "config.yaml"


def setting(name: str) -> str | None:
    """Returns a setting from its variable, such as PROMALLOC_URL for `url`, or else from the file."""
    return os.environ.get(f"PROMALLOC_{name.upper()}", "").strip() or read_settings().values.get(name)


def read_settings() -> Settings:
    """Returns the file's contents, or nothing if there is no file. Raises PromallocError if it is bad."""
    path = settings_path()
    try:
        return _parse(path, path.read_bytes()) if os.path.exists(path) else Settings()  # noqa: PTH110
    except OSError as error:
        raise PromallocError(f"{path} cannot be read: {error.strerror}") from None


@contextmanager
def reporting_problems(name: object) -> Iterator["Reader"]:
    """Yields a reader of YAML values, and raises PromallocError with the problems that it finds."""
    # Imported here, since YAML would slow the start of every command, also for a user who has no such file.
    from promalloc.rules.document import RulesError
    from promalloc.rules.reader import Reader

    reader = Reader()
    try:
        yield reader
        if reader.problems:
            raise RulesError(reader.problems)
    except RulesError as error:
        raise PromallocError("\n".join(f"{name}:{line}: {text}" for line, text in error.problems)) from None


@cache
def _parse(path: Path, content: bytes) -> Settings:
    from yaml import MappingNode

    from promalloc.rules.document import compose
    from promalloc.rules.reader import is_blank

    if all(line.strip()[:1] in (b"", b"#") for line in content.splitlines()):
        return Settings()
    values, others = {}, []
    with reporting_problems(path) as reader:
        root = compose(content, "url: https://head:10836")
        for key, entry in reader.entries(root, "the settings").items():
            if (name := key.replace("-", "_")) not in KEYS:
                others.append(entry)
            elif not is_blank(entry.value):
                nodes = reader.one_or_many(entry.value) if name == "url" else [entry.value]
                values[name] = ",".join(reader.value(each, name, str) or "" for each in nodes)
    if "ca_file" in values:
        values["ca_file"] = str(path.parent / os.path.expanduser(values["ca_file"]))  # noqa: PTH111
    if values.keys() & _SECRET_KEYS and _others_can_read(path.resolve()):
        log.warning("Other users can read the secrets in %s: run chmod 600 on it.", path)
    return Settings(values, MappingNode(root.tag, others, root.start_mark) if others else None)


def _others_can_read(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IROTH) and all(
        folder.stat().st_mode & stat.S_IXOTH for folder in path.parents
    )
