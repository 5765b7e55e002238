"""What the benchmarks share: one HTTP client, a pace, and the programs that they run."""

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
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.support.tools import TOOLS
from tests.support.waiting import wait_until

Json = dict[str, Any]
TIMEOUT = 300


class WrongReply(Exception):
    pass


class Reply(NamedTuple):
    status: int
    content: bytes
    milliseconds: float
    ended_at: float  # by perf_counter

    @property
    def json(self) -> Any:
        return json.loads(self.content)


class Caller:
    """The thinnest client, so that its own time hides little. Each thread keeps one connection."""

    def __init__(self, address: str, tls: ssl.SSLContext | None = None, token: str | None = None) -> None:
        self._address, self._tls, self._kept = address, tls, threading.local()
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def call(self, method: str, path: str, body: object = None, expect: Sequence[int] = (200, 201)) -> Reply:
        """Timed until the last byte of the reply."""
        content = None if body is None else json.dumps(body).encode()
        connection, used_at = vars(self._kept).pop("last", (None, -math.inf))
        if time.perf_counter() > used_at + 60:  # a server may have closed it by now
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
            return http.client.HTTPSConnection(self._address, timeout=TIMEOUT, context=self._tls)
        return http.client.HTTPConnection(self._address, timeout=TIMEOUT)


class Program:
    """Runs inside `with`, with no environment but a home, so that no proxy or credential reaches it."""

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
    """Each round starts at least `seconds` after the one before."""
    for number in range(rounds):
        end = time.monotonic() + seconds
        yield number
        time.sleep(max(0, end - time.monotonic()))


def percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[math.ceil(percent * len(values) / 100) - 1]


def resident_mib(*pids: int) -> float:
    """With every child process."""
    parents = [psutil.Process(pid) for pid in pids]
    children = [child for parent in parents for child in parent.children(recursive=True)]
    return float(sum(each.memory_info().rss for each in parents + children) / 2**20)


def stolen_since(before: Any) -> float:
    """Of the time that the cores wanted to run since these `cpu_times`, the part that a hypervisor took."""
    now = psutil.cpu_times()
    steal, user, system = (getattr(now, name) - getattr(before, name) for name in ("steal", "user", "system"))
    return float(steal / max(steal + user + system, 0.01))


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


@contextmanager
def scratch() -> Iterator[Path]:
    """In the checkout, since a commit costs nothing where /tmp is in RAM."""
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as directory:
        yield Path(directory)
