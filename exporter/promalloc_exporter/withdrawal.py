"""Implements `withdraw` and `rejoin`, with which a machine's owner takes it out of service and back.

The commands and the running exporter are separate processes, which communicate through files in the state
directory.
"""

import os
from pathlib import Path

from promalloc_exporter.host.files import LockFlag, write_atomically
from promalloc_exporter.text import MAX_TEXT_LENGTH, printable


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
            text = os.read(descriptor, 4 * MAX_TEXT_LENGTH).decode(errors="replace")
        finally:
            os.close(descriptor)
        return printable(text).strip()[:MAX_TEXT_LENGTH]

    def withdraw(self, reason: str) -> None:
        """Writes the marker atomically, and syncs it to disk."""
        self.directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, f"{reason}\n")

    def rejoin(self) -> bool:
        """Removes the marker, and returns whether there was one."""
        try:
            self.path.unlink()
        except FileNotFoundError:
            return False
        return True
