"""Adds files to a directory, and never changes one that is there."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path

from promalloc.site.layout import SiteError
from promalloc.store.private_files import make_private_folder
from promalloc.web.auth.token_file import private


class Outcome(Enum):
    WRITTEN = "written"
    SAME = "same"
    KEPT = "kept"


def add_file(path: Path, text: str, secret: bool = False) -> Outcome:
    content = text.encode(errors="surrogateescape")
    with _explained(path, path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        return _create(path, content, secret)


def add_private_folder(path: Path) -> None:
    with _explained(path, path):
        make_private_folder(path)


@contextmanager
def _explained(path: Path, folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileExistsError, NotADirectoryError):
        raise SiteError(
            f"cannot make the directory {folder}: a file is in the way. Move it, or choose another DIR"
        ) from None
    except OSError as error:
        raise SiteError(
            f"cannot write {path}: {error.strerror}. Mend that and run this again, or choose another DIR"
        ) from None


def _create(path: Path, content: bytes, secret: bool) -> Outcome:
    try:
        file = open(path, "xb", opener=private if secret else None)  # noqa: SIM115
    except FileExistsError:
        return Outcome.SAME if _holds(path, content) else Outcome.KEPT
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()  # the next run would keep half a file as the user's own
        raise
    return Outcome.WRITTEN


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.read_bytes() == content
    except OSError:
        return False
