"""Provides atomic writes and file locks, through which the exporter and its commands share state."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path


@contextmanager
def open_directory(path: Path) -> Iterator[int]:
    """Yields a file descriptor of the directory, and closes it afterwards."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """Replaces the file in one step, and syncs it to disk so that it survives a crash or a power cut."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}", delete=False) as temporary:
        try:
            os.fchmod(temporary.fileno(), 0o644)  # the exporter must be able to read what root wrote
            temporary.write(text.encode())
            temporary.flush()
            os.fsync(temporary.fileno())
            Path(temporary.name).replace(path)
        finally:
            Path(temporary.name).unlink(missing_ok=True)
    with open_directory(path.parent) as directory:
        os.fsync(directory)  # makes the rename durable


class LockFlag:
    """A flag that other processes can see. It is a file lock, so it clears when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None

    def set(self) -> None:
        """Sets the flag, or does nothing if its file cannot be created.

        Call this regularly: it creates the file again if someone has deleted it.
        """
        with suppress(OSError):
            if self._file and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
                return
        with suppress(OSError), ExitStack() as on_failure:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
            file = on_failure.enter_context(FileIO(descriptor))
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            on_failure.pop_all()
            self.clear()
            self._file = file

    def clear(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def is_set(self) -> bool:
        """Returns whether any process has set the flag."""
        try:
            with self._path.open("r+b", buffering=0) as file:  # NFS needs write access for this lock
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False
