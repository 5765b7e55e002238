"""The process table, straight from /proc.

psutil tells neither anonymous memory nor whether a process has called exec, and host.footprint needs both.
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
_SECOND_READ_BYTES = 1 << 18  # an environment may be megabytes, and it is another user's to choose

# A lease id becomes a label value, so anything else is not taken for one.
_LEASE_ID = rb"([A-Za-z0-9][A-Za-z0-9_.-]{0,63})\0"
_IN_ENVIRONMENT = re.compile(re.escape(f"\0{names.LEASE_VARIABLE}=".encode()) + _LEASE_ID)
_IN_ARGUMENTS = re.compile(re.escape(f"\0{names.LEASE_ARGUMENT_PREFIX}".encode()) + _LEASE_ID)
_UID = re.compile(rb"\nUid:\s+([0-9]+)")
_RESIDENT = re.compile(rb"\nRssAnon:\s+([0-9]+) kB\nRssFile:\s+([0-9]+) kB\nRssShmem:\s+([0-9]+) kB")
_PSS = re.compile(rb"\nPss_(?:Anon|Shmem):\s+([0-9]+) kB")


@dataclass(frozen=True, slots=True)
class ProcessInfo:
    pid: int
    parent: int
    uid: int
    lease_tag: str
    """The lease that the process itself names, if any."""
    started: float
    """Seconds after boot."""
    cpu_seconds: float
    reaped_cpu_seconds: float
    forked: bool
    """It has not called exec, so it may share anonymous pages with its relatives."""
    anonymous_bytes: int
    shared_bytes: int
    resident_bytes: int
    stat: bytes
    program: Program
    environment_unreadable: bool = False
    """The exporter may not read its variables, so it may name a lease although `lease_tag` is empty."""


class ProcessTable:
    def __init__(self, proc: str = "/proc") -> None:
        self._proc = proc
        self._ticks_per_second = os.sysconf("SC_CLK_TCK")
        # A large server has thousands. The inode tells a reused pid from the thread that had it.
        self._kernel_threads: set[tuple[str, int]] = set()
        self._latest: dict[int, ProcessInfo] = {}

    def scan(self) -> dict[int, ProcessInfo]:
        """Every live user process that this user may see."""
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
        """Returns False in a container with pids of its own, where the driver may hide other processes."""
        try:
            return Path(self._proc, "self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE
        except OSError:
            return False

    def environment(self, pid: int) -> dict[str, str]:
        """Returns a process's variables, or none if this user may not read them."""
        entries = _read(f"{self._proc}/{pid}/environ").decode(errors="replace").split("\0")
        return {key: value for key, _, value in (entry.partition("=") for entry in entries) if key}

    def uptime(self) -> float:
        return float(_read(f"{self._proc}/uptime").partition(b" ")[0])

    def pss_bytes(self, pid: int) -> int:
        """The process's fair part of its anonymous and shared memory; 0 where that may not be read."""
        return 1024 * sum(map(int, _PSS.findall(_read(f"{self._proc}/{pid}/smaps_rollup"))))

    def _read_process(self, entry: tuple[str, int]) -> ProcessInfo | None:
        directory = f"{self._proc}/{entry[0]}"
        line = _read(f"{directory}/stat")
        # The line counts CPU time, page faults and resident pages: if it is the same, the process slept.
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
    """The argument wins: a launcher that runs inside one lease inherits that lease's variable."""
    match = _IN_ARGUMENTS.search(arguments) or _IN_ENVIRONMENT.search(b"\0" + environment)
    return match[1].decode() if match else ""


def _read(path: str) -> bytes:
    """Empty if the process has gone or is not ours to read."""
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
