"""Helpers that the benchmarks share: an HTTP client, child processes, pacing and formatting."""

import http.client
import json
import math
import os
import platform
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil

from tests.support.tools import REPOSITORY, TOOLS
from tests.support.waiting import wait_until

Json = dict[str, Any]
TIMEOUT = 300
CALL_TIMEOUT = 15  # seconds; a write fails by itself after 10
_MAX_CALLS_IN_FLIGHT = 32  # of each kind
_MAX_IDLE_SECONDS = 20
# These namespaces have no network but loopback, and no process in them outlives the run. The shell stays,
# to reap orphans.
IN_NAMESPACES = (
    *("unshare", "--net", "--pid", "--mount-proc", "--kill-child"),
    *(("--map-current-user", "--keep-caps") if os.geteuid() else ()),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && "$@"; exit', "sh"),
)


class WrongReply(Exception):
    """A server answered with a status that the benchmark did not expect."""


class Reply(NamedTuple):
    status: int
    content: bytes
    milliseconds: float
    ended_at: float  # a time of `time.perf_counter`

    @property
    def json(self) -> Any:
        return json.loads(self.content)


class Caller:
    """A minimal HTTP client, which adds little to the times. Each thread keeps its own connection."""

    def __init__(
        self,
        address: str,
        tls: ssl.SSLContext | None = None,
        token: str | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        self._address, self._tls, self._kept = address, tls, threading.local()
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def call(self, method: str, path: str, body: object = None, expect: Sequence[int] = (200, 201)) -> Reply:
        """Makes a call, and times it until the last byte of the reply."""
        content = None if body is None else json.dumps(body).encode()
        connection, used_at = vars(self._kept).pop("last", (None, -math.inf))
        if time.perf_counter() > used_at + _MAX_IDLE_SECONDS:  # a server may have closed it by now
            connection = self._connect()
        started = time.perf_counter()
        connection.request(method, path, content, self._headers)
        response = connection.getresponse()
        answer, ended = response.read(), time.perf_counter()
        self._kept.last = connection, ended
        if response.status not in expect:
            raise WrongReply(f"{method} {path} {body} answered {response.status}: {answer[:500]!r}")
        return Reply(response.status, answer, (ended - started) * 1000, ended)

    def get(self, path: str) -> Any:
        return self.call("GET", path).json

    def stream(self, path: str) -> Iterable[bytes]:
        connection = self._connect()
        connection.request("GET", path, headers=self._headers)
        return connection.getresponse()

    def _connect(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(self._address, timeout=self._timeout, context=self._tls)
        return http.client.HTTPConnection(self._address, timeout=self._timeout)


class Program:
    """A child process that runs inside `with`. It gets only HOME, so no proxy or credential reaches it."""

    def __init__(self, directory: Path, program: Path, *arguments: str) -> None:
        self._log_file = directory / f"{program.name}.log"
        with self._log_file.open("wb") as log:
            self._process = subprocess.Popen(
                [program, *arguments], stdout=log, stderr=log, cwd=directory, env={"HOME": str(directory)}
            )
        self.pid = self._process.pid

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()

    def wait_for(self, condition: Callable[[], object], interval: float = 0.2) -> None:
        def holds() -> object:
            if self._process.poll() is not None:
                raise RuntimeError(f"{self._log_file.name} ends with:\n{self._log_file.read_text()[-1500:]}")
            with suppress(OSError, http.client.HTTPException, WrongReply):
                return condition()
            return None

        wait_until(holds, TIMEOUT, what=f"{self._log_file.stem} to be ready", interval=interval)


def paced(rounds: int, seconds: float) -> Iterator[int]:
    """Yields the numbers of the rounds, each at least `seconds` after the one before."""
    for number in range(rounds):
        end = time.monotonic() + seconds
        yield number
        time.sleep(max(0, end - time.monotonic()))


def at_fixed_rate(
    action: Callable[[], float], rate: int, seconds: int, failures: list[Exception]
) -> list[float]:
    """Returns the milliseconds from when each call was due until `action` says that it was answered.

    No call waits for the one before, so a stall shows in every call that falls into it. A call that fails
    counts as infinitely slow.
    """

    def timed(due: float) -> float:
        try:
            if time.perf_counter() > due + CALL_TIMEOUT:
                raise TimeoutError("too many earlier calls were still unanswered")
            return (action() - due) * 1000
        except (OSError, http.client.HTTPException, WrongReply) as error:
            failures.append(error)
            return math.inf

    with ThreadPoolExecutor(_MAX_CALLS_IN_FLIGHT) as pool:
        start, calls = time.perf_counter(), []
        for number in range(rate * seconds):
            due = start + number / rate
            time.sleep(max(0, due - time.perf_counter()))
            calls.append(pool.submit(timed, due))
    return [call.result() for call in calls]


def percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[math.ceil(percent * len(values) / 100) - 1]


def resident_mib(*pids: int) -> float:
    """Returns the resident memory of these processes and all their children."""
    parents = [psutil.Process(pid) for pid in pids]
    children = [child for parent in parents for child in parent.children(recursive=True)]
    return float(sum(each.memory_info().rss for each in parents + children) / 2**20)


def stolen_since(before: Any) -> float:
    """Returns the share of busy CPU time that the hypervisor took since `before`, a `psutil.cpu_times()`."""
    now = psutil.cpu_times()
    steal, user, system = (getattr(now, name) - getattr(before, name) for name in ("steal", "user", "system"))
    return float(steal / max(steal + user + system, 0.01))


def rounded(value: float, digits: int = 3) -> str:
    """Formats a figure with this many significant digits, or as a whole number if it is larger."""
    return f"{value:,.0f}" if value >= 10**digits - 1 else f"{value:.{digits}g}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


@contextmanager
def scratch() -> Iterator[Path]:
    """Yields a temporary folder in the checkout. /tmp may be in RAM, where a commit would cost nothing."""
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as directory:
        yield Path(directory)


@contextmanager
def checked_out(revision: str) -> Iterator[Path]:
    """Yields a temporary folder with the files of a git revision."""
    with scratch() as directory:
        archive = subprocess.run(["git", "archive", revision], cwd=REPOSITORY, capture_output=True)
        if archive.returncode:
            raise SystemExit(f"Cannot read the revision {revision}: {archive.stderr.decode().strip()}")
        subprocess.run(["tar", "-x"], cwd=directory, input=archive.stdout, check=True)
        yield directory


@contextmanager
def running_from(source: Path) -> Iterator[None]:
    """Makes the allocators that start inside the block import promalloc from this checkout."""
    if not (source / "allocator" / "promalloc").is_dir():
        raise SystemExit("That revision has no allocator/promalloc, so the installed one would be measured.")
    path = os.pathsep.join(str(source / package) for package in ("allocator", "exporter"))
    with patch.dict(os.environ, PYTHONPATH=path):
        yield
