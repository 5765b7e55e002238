"""Reads the process table directly from /proc.

psutil reports neither anonymous memory nor whether a process has called exec, and `memory_usage` needs both.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from promalloc_exporter import names
from promalloc_exporter.host.programs import Program

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel gives the first namespace this fixed inode
_KERNEL_THREAD = 0x200000
_FORKED_WITHOUT_EXEC = 0x40
_FIRST_READ_BYTES = 1 << 13
_SECOND_READ_BYTES = 1 << 18  # a cap, because any user can make an environment megabytes long

# A lease id becomes a label value, so only short, plain text is accepted as one.
_LEASE_ID = rb"([A-Za-z0-9][A-Za-z0-9_.-]{0,63})\0"
_IN_ENVIRONMENT = re.compile(re.escape(f"\0{names.LEASE_VARIABLE}=".encode()) + _LEASE_ID)
_IN_ARGUMENTS = re.compile(re.escape(f"\0{names.LEASE_ARGUMENT_PREFIX}".encode()) + _LEASE_ID)
_UID = re.compile(rb"\nUid:\s+([0-9]+)")
_RESIDENT = re.compile(rb"\nRssAnon:\s+([0-9]+) kB\nRssFile:\s+([0-9]+) kB\nRssShmem:\s+([0-9]+) kB")
_PSS = re.compile(rb"\nPss_(?:Anon|Shmem):\s+([0-9]+) kB")


@dataclass(frozen=True, slots=True)
class ProcessInfo:
    """What one scan read about one process."""

    pid: int
    parent: int
    uid: int
    lease_tag: str
    """The lease id in the process's own arguments or environment, or empty if there is none."""
    started: float
    """When the process started, in seconds after boot."""
    cpu_seconds: float
    reaped_cpu_seconds: float
    """The CPU time of the exited children that it has waited for."""
    forked: bool
    """Whether it has not called exec, and so may share anonymous pages with its relatives."""
    anonymous_bytes: int
    shared_bytes: int
    resident_bytes: int
    stat: bytes
    """The text of /proc/PID/stat, kept to tell whether the process has changed."""
    program: Program
    environment_unreadable: bool = False
    """Whether its environment could not be read. If so, it may have a tag although `lease_tag` is empty."""


class ProcessTable:
    """Reads processes from /proc, and reuses the last result for any that has not run since."""

    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._ticks_per_second = os.sysconf("SC_CLK_TCK")
        # Remembered so that scans can skip them, as a large server has thousands. The inode of /proc/PID
        # shows when a pid has been reused.
        self._kernel_threads: set[tuple[str, int]] = set()
        self._latest: dict[int, ProcessInfo] = {}

    def scan(self) -> dict[int, ProcessInfo]:
        """Returns every live process that the exporter may see, by pid, without kernel threads."""
        with os.scandir(self._proc) as entries:
            listed = {(entry.name, entry.inode()) for entry in entries if entry.name.isdecimal()}
        self._kernel_threads &= listed
        processes = (self._read_process(entry) for entry in listed - self._kernel_threads)
        self._latest = {process.pid: process for process in processes if process}
        return self._latest

    def with_ancestors(self, pids: Iterable[int]) -> dict[int, ProcessInfo]:
        """Reads only these processes and their ancestors, which costs much less than a scan."""
        found: dict[int, ProcessInfo] = {}
        for pid in pids:
            while pid not in found and (process := self._read_process((str(pid), 0))):
                found[pid], pid = process, process.parent
        self._latest = found
        return found

    def has_host_pids(self) -> bool:
        """Returns False in a container with its own pid namespace, where the driver may hide processes."""
        try:
            return Path(self._proc, "self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE
        except OSError:
            return False

    def environment(self, pid: int) -> dict[str, str]:
        """Returns a process's environment, which is empty if the exporter may not read it."""
        entries = _read(f"{self._proc}/{pid}/environ").decode(errors="replace").split("\0")
        return {key: value for key, _, value in (entry.partition("=") for entry in entries) if key}

    def uptime(self) -> float:
        return float(_read(f"{self._proc}/uptime").partition(b" ")[0])

    def pss_bytes(self, pid: int) -> int:
        """Returns the PSS of the process's anonymous and shared memory, or 0 if it cannot be read."""
        return 1024 * sum(map(int, _PSS.findall(_read(f"{self._proc}/{pid}/smaps_rollup"))))

    def _read_process(self, entry: tuple[str, int]) -> ProcessInfo | None:
        directory = f"{self._proc}/{entry[0]}"
        line = _read(f"{directory}/stat")
        # The line includes CPU time and page faults, so if it is unchanged, the process has not run.
        if (cached := self._latest.get(int(entry[0]))) and cached.stat == line:
            return cached
        # The name before these fields may itself hold spaces and brackets.
        pid_and_name, _, fields = line.rpartition(b")")
        stat = fields.split(maxsplit=20)
        if len(stat) < 20:
            return None
        state, parent, flags, threads = stat[0], int(stat[1]), int(stat[6]), int(stat[17])
        if flags & _KERNEL_THREAD:
            self._kernel_threads.add(entry)
            return None
        if state in b"ZX" and threads <= 1:
            return None
        status = _read(f"{directory}/status")
        if not (uid := _UID.search(status)):
            return None
        resident = _RESIDENT.search(status)
        anonymous, file_backed, shared = map(int, resident.groups()) if resident else (0, 0, 0)
        arguments, environment = _read(f"{directory}/cmdline"), _read(f"{directory}/environ")
        return ProcessInfo(
            pid=int(entry[0]),
            parent=parent,
            uid=int(uid[1]),
            lease_tag=find_lease_tag(arguments, environment),
            started=int(stat[19]) / self._ticks_per_second,
            cpu_seconds=(int(stat[11]) + int(stat[12])) / self._ticks_per_second,
            reaped_cpu_seconds=(int(stat[13]) + int(stat[14])) / self._ticks_per_second,
            forked=bool(flags & _FORKED_WITHOUT_EXEC),
            anonymous_bytes=1024 * anonymous,
            shared_bytes=1024 * shared,
            resident_bytes=1024 * (anonymous + file_backed + shared),
            stat=line,
            program=Program.parse(pid_and_name.partition(b"(")[2], arguments),
            environment_unreadable=not environment,
        )


def find_lease_tag(arguments: bytes, environment: bytes) -> str:
    """Returns the lease id in a process's arguments or else its environment, or an empty string.

    The argument comes first, because a launcher started inside one lease inherits that lease's variable.
    """
    match = _IN_ARGUMENTS.search(arguments) or _IN_ENVIRONMENT.search(b"\0" + environment)
    return match[1].decode() if match else ""


def _read(path: str) -> bytes:
    """Returns the start of a file in /proc, or nothing if the process has gone or may not be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            start = os.read(descriptor, _FIRST_READ_BYTES)
            return (
                start if len(start) < _FIRST_READ_BYTES else start + os.read(descriptor, _SECOND_READ_BYTES)
            )
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
