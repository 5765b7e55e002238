"""Measures the allocator's CPU time for each node and scrape, beside that of an earlier revision.

A real Prometheus scrapes simulated nodes of 8 GPUs, and each revision's `promalloc serve` reads them in turn.
The time is that of the whole process, so it includes the rebuilt cluster state and the idle background loops.
Those loops cost the same for any number of nodes, so they weigh more in a small run.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.exporters import equal_nodes
from benchmarks.rig import Caller, checked_out, machine, paced, running_from
from benchmarks.scraped import Site, scraped
from promalloc.model.units import GIB
from promalloc.site.demo import Process, SimulatedNode
from tests.support.allocator import Allocator
from tests.support.tools import REPOSITORY

TARGET_RATIO = 0.5
_POLLS_PER_SCRAPE = 5
_NODES_PER_WATCHED_NODE = 1000  # so few that answering for them adds next to nothing to the CPU time


class ReadCost(NamedTuple):
    """Holds one allocator's results. The CPU times are in microseconds for each node and scrape."""

    allocator: float
    prometheus: float  # its own scraping included
    share_read: float  # of the scrapes: less than 1 if the allocator falls behind and skips some
    lag: float  # the most seconds from a scrape until it was read


def partly_busy_nodes(count: int) -> list[SimulatedNode]:
    """Returns nodes of which every third has two jobs of four GPUs each."""
    nodes = equal_nodes(count)
    for number, node in list(enumerate(nodes))[::3]:
        users = [f"user{(number + job) % 50}" for job in range(2)]
        node.processes = [Process(user, 200 * GIB, cpus=30, gpu_job=True) for user in users]
        for index, gpu in enumerate(node.gpus):
            gpu.processes = [Process(users[index // 4], 60 * GIB + number * 8 + index)]
            gpu.utilization, gpu.temperature = 0.9, 70
    return nodes


def measure(site: Site, sources: Sequence[Path], scrapes: int) -> list[ReadCost]:
    """Runs an allocator from each source folder at once, and times them for some scrapes."""
    with ExitStack() as stack:
        allocators = []
        for source in sources:
            with running_from(source):
                allocators.append(stack.enter_context(site.allocator()))
        for allocator in allocators:
            site.wait_until_read(allocator)
        time.sleep(site.interval)  # skips the work that follows only the first read
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda allocator: _watch(site, allocator, scrapes), allocators))


def _watch(site: Site, allocator: Allocator, scrapes: int) -> ReadCost:
    """Times a running allocator, and polls a few nodes to learn which of their scrapes it reads, and when."""
    assert allocator.process
    caller, lag = Caller(allocator.address), 0.0
    seen: dict[str, set[float]] = {node.name: set() for node in site.nodes[::_NODES_PER_WATCHED_NODE]}
    pids = allocator.process.pid, site.prometheus.pid
    started, before = time.monotonic(), [_cpu_seconds(pid) for pid in pids]
    for _ in paced(scrapes * _POLLS_PER_SCRAPE, site.interval / _POLLS_PER_SCRAPE):
        for name, times in seen.items():
            last_seen = datetime.fromisoformat(caller.get(f"/nodes/{name}")["last_seen"]).timestamp()
            times.add(last_seen)
            lag = max(lag, time.time() - last_seen - site.interval)
    own, prometheus = (_cpu_seconds(pid) - then for pid, then in zip(pids, before, strict=True))
    made = len(site.nodes) * (time.monotonic() - started) / site.interval
    spanned = sum(round((max(times) - min(times)) / site.interval) for times in seen.values())
    if not spanned:
        sys.exit("The allocator read no new scrape of the watched nodes: give more --scrapes.")
    share_read = sum(len(times) - 1 for times in seen.values()) / spanned
    return ReadCost(own / (made * share_read) * 1e6, prometheus / made * 1e6, share_read, lag)


def _cpu_seconds(pid: int) -> float:
    """Returns the user and system time of a process and its children."""
    parent = psutil.Process(pid)
    times = [each.cpu_times() for each in (parent, *parent.children(recursive=True))]
    return float(sum(each.user + each.system for each in times))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.telemetry", description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--interval", type=int, default=15, help="in seconds; default: %(default)s")
    parser.add_argument("--scrapes", type=int, default=8, help="how many to time; default: %(default)s")
    parser.add_argument("--revision", default="fb1efa2", help="to compare with; default: %(default)s")
    parser.add_argument(
        "--together",
        action="store_true",
        help="run both allocators at the same time, so that other load on the machine slows both alike",
    )
    options = parser.parse_args()
    if min(options.nodes, options.interval, options.scrapes - 2) < 1:
        parser.error("--nodes and --interval must be at least 1, and --scrapes at least 3")

    print(f"{options.nodes:,} nodes, scraped every {options.interval} s, on {machine()}")
    with (
        checked_out(options.revision) as earlier,
        scraped(partly_busy_nodes(options.nodes), options.interval) as site,
    ):
        rounds = [[earlier, REPOSITORY]] if options.together else [[earlier], [REPOSITORY]]
        old, new = (cost for sources in rounds for cost in measure(site, sources, options.scrapes))
    print("| | CPU for each node and scrape | Prometheus's CPU | Scrapes read | Longest wait for a read |")
    print("|---|---|---|---|---|")
    for name, cost in ((options.revision, old), ("This checkout", new)):
        times = f"{cost.allocator:.0f} µs | {cost.prometheus:.0f} µs"
        print(f"| {name} | {times} | {cost.share_read:.0%} | {cost.lag:.1f} s |")
    if options.together:
        print("Prometheus's CPU includes the queries of both.")
    ratio, keeps_up = new.allocator / old.allocator, new.share_read >= 1 and new.lag <= options.interval
    verdict = "met" if ratio <= TARGET_RATIO else "missed"
    print(f"The ratio of the allocator's CPU times is {ratio:.2f}. The aim of {TARGET_RATIO} is {verdict}.")
    print(f"This checkout {'keeps' if keeps_up else 'does not keep'} up with the scrapes.")
    sys.exit(not keeps_up)


if __name__ == "__main__":
    main()
