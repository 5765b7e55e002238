"""Drives one part of a task on its node: it prepares, starts, polls and stops it, and copies its log."""

import time
from enum import StrEnum
from math import ceil, inf
from pathlib import Path

from promalloc.launch.run import wrapper
from promalloc.launch.run.parts import JobPart
from promalloc.launch.run.spec import JobSpec
from promalloc.runner.logs import LAST_SEGMENTS, SEGMENT_SIZE, LogCopy
from promalloc.runner.task.node import NodeError, NodeLink
from promalloc_exporter.names import LEASE_ARGUMENT_PREFIX

MAX_RESULT_SIZE = 1 << 16
_MAX_REPORTS_SIZE = 1 << 24


class PartState(StrEnum):
    """What node.sh says of a part."""

    UNKNOWN = "unknown"  # it has not been polled since the runner began, or since its start
    PREPARED = "prepared"
    RUNNING = "running"
    ENDED = "ended"
    ABANDONED = "abandoned"  # it was stopped before it started
    REBOOTED = "rebooted"
    VANISHED = "vanished"  # its wrapper was killed
    MISSING = "missing"  # its folder was deleted
    UNREACHABLE = "unreachable"  # the runner has given up on its node


class DetachedPart:
    """One part of one attempt. Every method may raise NodeError, and is safe to repeat."""

    def __init__(self, part: JobPart, job: JobSpec, lease: str, number: int, link: NodeLink) -> None:
        self.part = part
        self.name = f"{lease}.{number}"  # of its folder on the node
        self.boot = ""
        self.state = PartState.UNKNOWN
        self.exit_code: int | None = None
        self.cause: str | None = None  # once it has ended: exited, stopped, preempted or time_limit
        self.is_cleaned_up = True
        self.files: set[str] = set()
        self.problem: str | None = None  # why its node cannot be reached
        self.reached_at = time.monotonic()
        self._job, self._lease, self._link = job, lease, link
        self._log: LogCopy | None = None
        self._node_clock = 0  # in hundredths of a second, at the last reply

    def __str__(self) -> str:
        return self.part.member.node

    @property
    def is_over(self) -> bool:
        return self.state not in (PartState.UNKNOWN, PartState.PREPARED, PartState.RUNNING)

    def prepare(self) -> None:
        reply = self._call("prepare", "yes" * self.part.starts_mpi_daemon).decode(errors="replace")
        if not (len(words := reply.split()) == 2 and words[1].isdecimal()):
            raise NodeError(f"{self}: it cannot run jobs: {reply.strip()}")
        self.boot, self._node_clock, self.state = words[0], int(words[1]), PartState.PREPARED

    def copy_log_to(self, folder: Path, restarts: int, label: str) -> None:
        self._log = LogCopy(folder, restarts, label)

    def start(self, within: float, max_runtime: float, seconds_left: float) -> None:
        """Starts the part, unless more than `within` seconds have passed on the node since its last reply."""
        limit_in, warn_in = self._times(max_runtime, seconds_left)
        settings = {
            "expected_boot": self.boot,
            "start_by": self._node_clock + round(100 * within),
            "limit_in": limit_in,
            "warn_in": warn_in,
            "has_input": "yes" * self.part.starts_mpi_daemon,
            "segment_size": SEGMENT_SIZE,
            "last_segments": LAST_SEGMENTS,
        }
        code = wrapper.shell_variables(settings) + wrapper.definitions(
            self.part, self._job, self._link.is_local
        )
        self.state = PartState.UNKNOWN  # even a call that fails may start it
        self._call("start", code, LEASE_ARGUMENT_PREFIX + self._lease)

    def poll(self) -> None:
        """Reads the part's state, and copies a chunk of its log. Once it is over, it copies all the rest."""
        assert self._log
        has_more = True
        while has_more:
            reply = self._call("poll", self.boot, self.part.tag, self._log.segment, self._log.size)
            listing, status, data = reply.split(b"\n", 2)
            clock, *files = listing.decode(errors="replace").split()
            state, *ending = status.decode().split()
            segments = [int(each[4:]) for each in files if each.startswith("log.") and each[4:].isdecimal()]
            has_more = self._log.add(data, segments) and state != PartState.RUNNING
        self._node_clock, self.files = int(clock), set(files)
        if state not in (PartState.PREPARED, PartState.RUNNING):
            self._log.sync()
        if ending:
            self.is_cleaned_up = int(ending[0]) in (wrapper.CLEAN_EXIT, wrapper.CLEAN_EXIT + wrapper.KILLED)
            self.exit_code, self.cause = int(ending[1]), ending[2]
        self.is_cleaned_up &= state != PartState.MISSING
        self.state = PartState(state)

    def set_time_limit(self, max_runtime: float, seconds_left: float) -> None:
        for event, seconds in zip(("limit", "warn"), self._times(max_runtime, seconds_left), strict=True):
            if seconds:
                self._call("tell", "events", f"{event} {seconds}")

    def preempt(self, seconds: float) -> None:
        self._call("tell", "events", f"preempt {max(0, round(seconds) - 1)}")

    def stop(self) -> None:
        self._call("stop")

    def send_input(self, line: str) -> None:
        self._call("tell", "input", line)

    def mpi_launches(self) -> dict[str, str]:
        """Returns the daemon command that mpirun wants started at each address."""
        reports = self._call("show", "reports", _MAX_REPORTS_SIZE).decode(errors="surrogateescape")
        launches = (line.split(" ", 3) for line in reports.split("\n")[:-1])
        return {each[2].lower(): each[3] for each in launches if each[1:2] == ["launch"] and each[3:]}

    def result(self) -> str | None:
        if "result" not in self.files:
            return None
        return self._call("show", "result", MAX_RESULT_SIZE).decode(errors="replace")

    def remove(self) -> None:
        self._call("remove")

    def _times(self, max_runtime: float, seconds_left: float) -> tuple[str, str]:
        """Returns the seconds until the part is stopped and until it is warned, or "" for never."""
        if max_runtime == inf:
            return "", ""
        # A service outlasts the job by the grace period, so that the job can checkpoint.
        limit = ceil(seconds_left) + (self._job.grace if self.part.is_service else 0)
        is_warned = self._job.signal and self.part.gets_signals
        return str(limit), str(self._job.seconds_to_warning(max_runtime, seconds_left)) if is_warned else ""

    def _call(self, function: str, *arguments: object) -> bytes:
        try:
            reply = self._link.call(self._job.link_timeout, function, self.name, *arguments)
        except NodeError as error:
            self.problem = f"{self}: {error}"
            raise NodeError(self.problem) from None
        self.problem, self.reached_at = None, time.monotonic()
        return reply
