"""Times each view of the status page in a real Chromium, and a grant beside many open pages.

The fleet is simulated in the allocator's memory, so no CPU time goes to scrapes.
"""

import multiprocessing
import random
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click

from benchmarks.isolation import enqueue
from benchmarks.rig import TIMEOUT, Caller, machine, paced, rounded, scratch, verdict
from benchmarks.scraped import release
from promalloc import server
from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.policy import Policy
from promalloc.model.snapshot import GpuSample, NodeSample, Report, Snapshot
from promalloc.model.units import GIB, MILLI
from promalloc.rules.file import RulesFile
from promalloc.store.store import Store
from promalloc.telemetry.source import SignalTrial
from tests.support.browser import chromium
from tests.support.waiting import wait_until

MAX_DRAW_MS, MAX_SLOWDOWN = 1000, 2
LOADS, TURNS, GRANTS_PER_TURN, REFRESH_SECONDS = 7, 3, 75, 5
# Each view's title, and its route and query as the page's script sends them.
VIEWS = {
    "Map": ("map", ""),
    "Map, filtered by user": ("map", "q=user-7"),
    "Queue": ("queue", ""),
    "Queue, sorted by size": ("queue", "sort=-gpus&page=3"),
    "Leases": ("leases", ""),
    "Timeline": ("timeline", ""),
    "Trouble": ("trouble", ""),
    "Usage": ("usage", ""),
}
_RULES = """version: 1
telemetry: {probe: disabled, warm_up: 10s}
rules: [{when: {user: {not: bystander}}, require: {label.pool: batch}}]"""
_BYSTANDER = {"user": "bystander", "gpus": 1, "select": {"pool": "bystander"}}
# Resolves to the time since the page began to load, once the view is there and the next frame is drawn.
_WHEN_DRAWN = """() => new Promise((done) => {
  const check = () => document.querySelector("main .toolbar")
    ? requestAnimationFrame(() => setTimeout(() => done(performance.now())))
    : requestAnimationFrame(check);
  check();
})"""


class _StillFleet:
    """A telemetry source of nodes on which nothing runs, so every lease soon counts as waste."""

    description = "nodes in memory"
    pause = 15.0

    def __init__(self, nodes: int) -> None:
        self.signal_problems: Mapping[str, str] = {}
        self._specs = [_spec(number) for number in range(nodes)]

    def read(self, policy: Policy, on_part: object = None) -> Snapshot:
        now, unused = time.time(), GpuSample(healthy=True, used=0, processes=0, utilization=0, temperature=35)
        samples = (NodeSample(now, 0, GIB, {gpu.uuid: unused for gpu in each.gpus}) for each in self._specs)
        pairs = zip(self._specs, samples, strict=True)
        return Snapshot(tuple(Report(spec, sample, True, now, self.pause) for spec, sample in pairs))

    def try_signals(self, queries: object, reports: object) -> SignalTrial:
        return SignalTrial({}, {})

    def start_over(self) -> None:
        """Does nothing, since it keeps nothing between reads."""


def _spec(number: int) -> NodeSpec:
    gpus = tuple(
        GpuSpec(f"GPU-{number:08x}-0000-4000-8000-{index:012x}", index, "NVIDIA H100", 80 * GIB, 79 * GIB)
        for index in range(8)
    )
    name, labels = f"node-{number:05}", {"pool": "batch" if number else "bystander"}
    return NodeSpec(name, name, "127.0.0.1", labels=labels, cpus=96 * MILLI, memory=1024 * GIB, gpus=gpus)


@click.command()
@click.option("--nodes", type=click.IntRange(2), default=5000, show_default=True)
@click.option("--queued", type=click.IntRange(1), default=10_000, show_default=True)
@click.option("--pages", type=click.IntRange(1), default=50, show_default=True)
def main(nodes: int, queued: int, pages: int) -> None:
    """Times the views and the grants. Exits with 1 if either misses its target."""
    with scratch() as directory:
        with _allocator(directory, nodes) as address, ThreadPoolExecutor(8) as pool:
            leases = list(pool.map(partial(_take_a_node, Caller(address)), range(nodes - 1)))
        enqueue(directory / "leases.db", random.Random(1), queued)
        with _allocator(directory, nodes) as address:
            caller = Caller(address)
            wait_until(lambda: caller.get("/waste?limit=1")["count"] == len(leases), TIMEOUT, interval=1)
            print(f"{nodes:,} nodes, {len(leases):,} idle leases, {queued:,} queued jobs; {machine()}\n")
            met = [_time_views(address, leases[0]), _time_grants(address, pages)]
    raise SystemExit(not all(met))


def _take_a_node(caller: Caller, number: int) -> str:
    user = number % 200
    request = {"gpus": 8, "user": f"user-{user}", "team": f"team-{user % 10}", "job": f"job-{number}"}
    return str(
        caller.call("POST", "/allocate", request | {"max_runtime": f"{2 + number % 46}h"}).json["lease"]
    )


@contextmanager
def _allocator(directory: Path, nodes: int) -> Iterator[str]:
    """Runs an allocator in a process of its own, and yields its address once it has read the nodes."""
    (directory / "rules.yaml").write_text(_RULES)
    with server.listen("127.0.0.1", 0) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(listener, directory, nodes)
        )
        process.start()
        try:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            wait_until(lambda: Caller(address).get("/cluster")["ready_nodes"] == nodes, TIMEOUT, interval=0.5)
            yield address
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, directory: Path, nodes: int) -> None:
    store, rules = Store(directory / "leases.db"), RulesFile(directory / "rules.yaml")
    with (
        patch.object(server, "DirectSource", lambda *_: _StillFleet(nodes)),
        server.allocator(listener, store, rules, []),
    ):
        signal.pause()


def _time_views(address: str, lease: str) -> bool:
    queries = {title: f"view={view}&{query}" for title, (view, query) in VIEWS.items()} | {
        "One lease": f"lease={lease}"
    }
    times: dict[str, list[float]] = {title: [] for title in queries}
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        for _ in paced(LOADS, REFRESH_SECONDS):
            # In a new order each time, so that every view sometimes pays for the shared one.
            for title in random.sample(list(queries), len(queries)):
                page.goto(f"http://{address}/?{queries[title]}", wait_until="commit")
                times[title].append(page.evaluate(_WHEN_DRAWN))
    print("| View | Median | Slowest | Target |\n" + "|---" * 4 + "|")
    for title, each in times.items():
        figures = f"{rounded(median(each))} ms | {rounded(max(each))} ms"
        print(f"| {title} | {figures} | {verdict(median(each) < MAX_DRAW_MS)} |")
    return all(median(each) < MAX_DRAW_MS for each in times.values())


def _time_grants(address: str, pages: int) -> bool:
    caller, times = Caller(address), {0: list[float](), pages: list[float]()}
    for count in (0, pages) * TURNS:
        with _open_pages(address, count):
            for _ in paced(GRANTS_PER_TURN, 0.2):
                reply = caller.call("POST", "/allocate", _BYSTANDER, [201])
                times[count].append(reply.milliseconds)
                release(caller, reply.json["lease"])
    alone, beside = median(times[0]), median(times[pages])
    print(f"\nMedian grant: {rounded(alone)} ms alone, and {rounded(beside)} ms beside {pages} open pages.")
    print(f"That is {beside / alone:.2f} times as long: {verdict(beside <= MAX_SLOWDOWN * alone)}.")
    return beside <= MAX_SLOWDOWN * alone


@contextmanager
def _open_pages(address: str, count: int) -> Iterator[None]:
    """Makes the calls that this many browsers would, spread over the views."""
    caller, is_closed, routes = Caller(address), threading.Event(), list(VIEWS.values())

    def refresh(number: int) -> None:
        (view, query), pause = routes[number % len(routes)], REFRESH_SECONDS * number / count
        while not is_closed.wait(pause):
            caller.call("GET", f"/page/{view}?{query}")
            pause = REFRESH_SECONDS

    with ThreadPoolExecutor(count or 1) as pool, ExitStack() as stack:
        for number in range(count):
            stack.callback(pool.submit(refresh, number).result)
        stack.callback(is_closed.set)
        yield


if __name__ == "__main__":
    main()
