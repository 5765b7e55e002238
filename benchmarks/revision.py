"""Compares the speed of this checkout with that of an earlier git revision.

Both allocators run at once, on the same interpreter and Prometheus. They are timed in alternating rounds, so
that a change in the machine's speed affects both alike.
"""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import click

from benchmarks.exporters import equal_nodes
from benchmarks.rig import Caller, checked_out, machine, paced, rounded, running_from, verdict
from benchmarks.scraped import scraped
from benchmarks.speed.ours import request_for
from benchmarks.speed.timing import CLIENTS, Job
from tests.support.tools import REPOSITORY

MAX_MEDIAN_RATIO, MIN_RATE_RATIO = 1.5, 0.6
_ROUNDS, _SECONDS_PER_ROUND = 20, 1.5
_ONE_GPU = request_for(Job("one"))


class _Timings:
    """The times of one allocator's grants."""

    def __init__(self, address: str) -> None:
        self._caller = Caller(address)
        self._single_ms: list[float] = []
        self._burst_grants, self._burst_seconds = 0, 0.0

    @property
    def median_ms(self) -> float:
        return median(self._single_ms)

    @property
    def rate(self) -> float:
        return self._burst_grants / self._burst_seconds

    def grant(self, _: object = None) -> float:
        return self._caller.call("POST", "/allocate", _ONE_GPU, [201]).milliseconds

    def add_round(self, clients: ThreadPoolExecutor, singles: int, burst: int) -> None:
        self._single_ms += [self.grant() for _ in range(singles)]
        started = time.perf_counter()
        self._burst_grants += len(list(clients.map(self.grant, range(burst))))
        self._burst_seconds += time.perf_counter() - started


@click.command()
@click.option("--revision", default="fb1efa2", show_default=True)
@click.option("--nodes", type=click.IntRange(200, 20_000), default=2000, show_default=True)
@click.option(
    "--interval", type=click.IntRange(2, 60), default=15, show_default=True, help="Seconds between scrapes."
)
def main(revision: str, nodes: int, interval: int) -> None:
    """Times one-GPU grants on both allocators. Exits with 1 if this checkout is too much slower."""
    gc.disable()  # a pause of the client would count against one side
    singles, burst = nodes // 40, nodes // 5  # nothing is released, so the fleet ends a little over half full
    with ExitStack() as stack:
        earlier = stack.enter_context(checked_out(revision))
        site = stack.enter_context(scraped(equal_nodes(nodes), interval))
        clients, sides = stack.enter_context(ThreadPoolExecutor(CLIENTS)), []
        for source in (earlier, REPOSITORY):
            with running_from(source):
                allocator = stack.enter_context(site.allocator())
            site.wait_until_read(allocator)
            sides.append(_Timings(allocator.address))
        for side in sides:
            list(clients.map(side.grant, range(4 * CLIENTS)))  # opens the connections
        for number in paced(_ROUNDS, _SECONDS_PER_ROUND):
            for side in reversed(sides) if number % 2 else sides:
                side.add_round(clients, singles, burst)
    old, new = sides
    median_ratio, rate_ratio = new.median_ms / old.median_ms, new.rate / old.rate
    met = median_ratio <= MAX_MEDIAN_RATIO, rate_ratio >= MIN_RATE_RATIO
    print(f"{nodes:,} nodes of 8 GPUs, scraped every {interval} s; {machine()}\n")
    print(f"| | {revision} | This checkout | Ratio | Target |\n|---|---|---|---|---|")
    print(
        f"| Median grant | {rounded(old.median_ms)} ms | {rounded(new.median_ms)} ms "
        f"| {median_ratio:.2f} | at most {MAX_MEDIAN_RATIO}: {verdict(met[0])} |"
    )
    print(
        f"| Grants a second, {CLIENTS} clients | {rounded(old.rate)} | {rounded(new.rate)} "
        f"| {rate_ratio:.2f} | at least {MIN_RATE_RATIO}: {verdict(met[1])} |"
    )
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
