"""A real allocator on a real Prometheus that scrapes simulated nodes, each in a process of its own."""

import http.client
import json
import multiprocessing
import os
import platform
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from flask import Flask

from promalloc import server
from promalloc.demo.exporters import simulated_exporters
from promalloc.demo.simulated import SimulatedGpu, SimulatedNode
from promalloc.http_server import serving
from promalloc.local import programs
from tests.support.allocator import Allocator
from tests.support.tools import REPOSITORY, tool
from tests.support.waiting import wait_until

T = TypeVar("T")
RACK_SIZE = 100


class _StillNode(SimulatedNode):
    """It never changes, so it renders its metrics once and leaves the cores to what is measured."""

    _text = ""

    def exposition(self) -> str:
        self._text = self._text or super().exposition()
        return self._text


class Caller:
    """One kept connection, through the thinnest client, so that the client's own time hides little."""

    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=60)

    def timed(self, method: str, path: str, body: object, status: int) -> tuple[float, Any]:
        """Milliseconds until the last byte of the reply, and the reply."""
        content = None if body is None else json.dumps(body).encode()
        started = time.perf_counter()
        self._connection.request(method, path, content, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        reply = response.read()
        elapsed = time.perf_counter() - started
        if response.status != status:
            raise SystemExit(f"{method} {path} answered {response.status}: {reply[:500]!r}")
        return elapsed * 1000, json.loads(reply)


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


@contextmanager
def scratch() -> Iterator[Path]:
    """In the checkout, since a commit costs nothing where /tmp is in RAM."""
    (REPOSITORY / ".tools").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=REPOSITORY / ".tools") as directory:
        yield Path(directory)


@contextmanager
def allocator_on(nodes: int, directory: Path) -> Iterator[Caller]:
    """Equal nodes of 8 GPUs, under the shipped rules."""
    with ExitStack() as stack:
        targets = stack.enter_context(_elsewhere(lambda: simulated_exporters(_equal_nodes(nodes))))
        prometheus = stack.enter_context(
            programs.prometheus(str(tool("prometheus")), directory, targets, False)
        )
        rules = (REPOSITORY / "rules" / "default.yaml").read_text()
        allocator = stack.enter_context(Allocator(directory, "--prometheus", prometheus.address, rules=rules))
        wait_until(lambda: allocator.get("/cluster")["ready_nodes"] == nodes, 300, interval=1)
        yield Caller(allocator.address)


@contextmanager
def floor_in(directory: Path) -> Iterator[Caller]:
    """An empty Flask route with one SQLite commit, on the allocator's own HTTP server and settings."""

    @contextmanager
    def serve() -> Iterator[str]:
        database = sqlite3.connect(directory / "floor.db", isolation_level=None, check_same_thread=False)
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (n)")
        app = Flask("floor")

        @app.post("/allocate")
        def commit() -> tuple[dict[str, str], int]:
            database.execute("INSERT INTO t VALUES (1)")
            return {}, 201

        listener = server.listen("127.0.0.1", 0)
        with serving(app, listener):
            yield f"127.0.0.1:{listener.getsockname()[1]}"

    with _elsewhere(serve) as address:
        yield Caller(address)


def _equal_nodes(count: int) -> list[SimulatedNode]:
    return [
        _StillNode(
            f"node-{number:05}",
            [SimulatedGpu(f"GPU-{number:08x}-0000-4000-8000-{index:012x}") for index in range(8)],
            labels={"rack": f"r{number // RACK_SIZE}"},
        )
        for number in range(count)
    ]


@contextmanager
def _elsewhere(context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """Enters `context` in a child process, so that it shares no interpreter lock with the timing."""

    def hold(pipe: Connection) -> None:
        with context() as value:
            pipe.send(value)
            pipe.recv()

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=hold, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
