"""Collects the names of the models that are loaded on this node, from files that model servers write.

Any user may be able to write these files, so their number, size and content are all checked.
"""

import codecs
import os
import re
import stat
from collections.abc import Callable
from itertools import chain, islice, zip_longest
from pathlib import Path

from promalloc_exporter import names
from promalloc_exporter.scraper import MetricSet, ScrapeContext
from promalloc_exporter.text import MAX_TEXT_LENGTH, is_plain_text

MAX_ENTRIES = 1024
MAX_FILES = 64
MAX_BYTES = 16 * 1024
MAX_NAMES = 256

_HIDDEN_OR_BACKUP = re.compile(r"^[.#]|(~|\.(bak|old|orig|save|swp|tmp))$", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")

ProblemCallback = Callable[[str], None]


class ResidentCollector:
    name = "resident"

    def __init__(self, path: Path) -> None:
        self._path = path

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        for model in resident_models(self._path, metrics.problems.append):
            metrics.add(names.RESIDENT_INFO, 1, model=model)


def resident_models(path: Path, on_problem: ProblemCallback) -> list[str]:
    """Returns the sorted names in a file or a directory of files. Reports skipped input to `on_problem`."""
    try:
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return []
    except NotADirectoryError:
        lists = [_models_in(str(path), None, on_problem)]
    else:
        try:
            lists = [_models_in(name, directory, on_problem) for name in _file_names(directory, on_problem)]
        finally:
            os.close(directory)
    # Interleave the files' names, so that a long file cannot use up the limit alone.
    models = list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*lists)))))
    if len(models) > MAX_NAMES:
        on_problem(f"only {MAX_NAMES} models are reported; list fewer")
    return sorted(models[:MAX_NAMES])


def _file_names(directory: int, on_problem: ProblemCallback) -> list[str]:
    with os.scandir(directory) as listing:
        entries = list(islice(listing, MAX_ENTRIES + 1))
    if len(entries) > MAX_ENTRIES:
        on_problem(f"only {MAX_ENTRIES} entries of the directory are checked; delete some")
    files = []
    for entry in sorted(entries[:MAX_ENTRIES], key=lambda entry: entry.name):
        if not _HIDDEN_OR_BACKUP.search(entry.name) and entry.is_file(follow_symlinks=False):
            files.append(entry.name)
    if len(files) > MAX_FILES:
        on_problem(f"only the first {MAX_FILES} files are read; delete some")
    return files[:MAX_FILES]


def _models_in(name: str, directory: int | None, on_problem: ProblemCallback) -> list[str]:
    try:
        content = _read_regular_file(name, directory)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        on_problem(f"cannot read {name!r}: {error.strerror or error}")
        return []
    # Windows PowerShell redirects to UTF-16.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content[:MAX_BYTES].decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    # Files joined with `cat` have a BOM in the middle.
    lines = text.replace("\ufeff", "").splitlines()
    if len(content) > MAX_BYTES:
        on_problem(f"only the first {MAX_BYTES // 1024} KiB of {name!r} are read")
        if not text.endswith(("\n", "\r")):
            del lines[-1:]  # a truncated name could be the name of another model
    rows = dict.fromkeys(_COMMENT.sub("", line).strip() for line in dict.fromkeys(lines))
    rows.pop("", None)
    models = [row for row in rows if is_plain_text(row) and "\ufffd" not in row]
    if len(models) < len(rows):
        on_problem(
            f"{name!r} has a line that is not UTF-8 text of up to {MAX_TEXT_LENGTH} printable characters"
        )
    return models[: MAX_NAMES + 1]


def _read_regular_file(name: str, directory: int | None) -> bytes:
    """Returns the start of a regular file.

    A symbolic link is followed only if it is the --resident path itself, because other users may be able to
    create links inside the directory.
    """
    # The entry may have been swapped for a link or a FIFO since it was listed.
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if directory is None else os.O_NOFOLLOW)
    with open(name, "rb", opener=lambda path, _: os.open(path, flags, dir_fd=directory)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError("not a regular file")
        return file.read(MAX_BYTES + 1)
