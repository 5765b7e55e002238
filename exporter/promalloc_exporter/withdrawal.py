"""Implements `withdraw` and `rejoin`, with which a machine's owner takes it out of service and back.

The commands and the running exporter are separate processes, which communicate through files in the state
directory.
"""

import fcntl
import os
import tempfile
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

MAX_REASON_LENGTH = 253


class Withdrawal:
    """The marker file that exists while the machine is withdrawn, and the flags that `withdraw` checks."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "withdrawn"
        self.exporter_running = LockFlag(directory / "running")
        self.gpus_open = LockFlag(directory / "gpus-open")

    def reason(self) -> str | None:
        """Returns why the machine is withdrawn, or None if it is not. Raises OSError if that is unknown."""
        try:
            # The flags keep a FIFO from blocking, and a broken link from looking like a missing marker.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            text = os.read(descriptor, 4 * MAX_REASON_LENGTH).decode(errors="replace")
        finally:
            os.close(descriptor)
        return "".join(each if each.isprintable() else " " for each in text).strip()[:MAX_REASON_LENGTH]

    def withdraw(self, reason: str) -> None:
        """Writes the marker atomically, and syncs it to disk."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(
            "wb", dir=self.directory, prefix=".withdrawn", delete=False
        ) as temporary:
            try:
                os.fchmod(temporary.fileno(), 0o644)  # the exporter must be able to read what root wrote
                temporary.write(f"{reason}\n".encode())
                temporary.flush()
                os.fsync(temporary.fileno())
                Path(temporary.name).replace(self.path)
            finally:
                Path(temporary.name).unlink(missing_ok=True)
        # Sync the rename too, because the owner may switch the machine off next.
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def rejoin(self) -> bool:
        """Removes the marker, and returns whether there was one."""
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        return True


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
