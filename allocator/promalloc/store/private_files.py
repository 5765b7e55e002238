"""Keeps the files that name users and their jobs from the machine's other users."""

import logging
import os
import stat
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)
_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_folders(path: Path) -> None:
    """Makes a folder and its missing parents with mode 700. Existing ones, such as /tmp, stay as they are."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)


def make_private_folder(path: Path) -> None:
    """Makes a folder that belongs to promalloc alone, or closes it to other users if it exists."""
    make_folders(path)
    make_private(path)


def make_private(path: Path) -> None:
    """Takes all rights on a file or folder from its group and from others, if it exists."""
    try:
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _GROUP_AND_OTHERS:
            path.chmod(mode & ~_GROUP_AND_OTHERS)
    except FileNotFoundError:
        pass
    except OSError as error:  # another user owns it, or its file system has no modes
        log.warning("Other users may be able to read %s, as chmod go= fails on it: %s", path, error.strerror)


def private(path: str, flags: int) -> int:
    """Opens a file as `open` does, but creates it readable only by its owner."""
    return os.open(path, flags, 0o600)


def replace_private_file(path: Path, content: bytes) -> None:
    """Replaces a file atomically and durably, with one that only its owner can read."""
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if os.geteuid() == 0 and path.exists():  # after sudo, the allocator must still be able to read it
                os.fchown(descriptor, path.stat().st_uid, path.stat().st_gid)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)  # or a power cut could bring a revoked token back
    finally:
        os.close(directory)
