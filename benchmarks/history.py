"""Measures `rules diff` and the event log on a long history, and whether they hold up renewals."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

import click
import yaml
from msgspec.structs import replace

from benchmarks.exporters import equal_nodes
from benchmarks.isolation import MAX_RENEWAL_P99_MS, RENEWALS_PER_SECOND, batch_request
from benchmarks.rig import Caller, Json, at_fixed_rate, machine, percentile, resident_mib, rounded, verdict
from benchmarks.scraped import release, scraped
from promalloc.model.batches import batches
from promalloc.model.event import Event, EventKind
from promalloc.model.periods import DAY
from promalloc.store.store import Store
from tests.support.allocator import Allocator

_NODES, _SHAPES, _ROWS_PER_WRITE = 200, 200, 10_000
_LEAST_SECONDS = 5  # for each case, which is repeated if it is quicker
_EDIT: Json = {
    "quotas": [{"team": "team-*", "gpus": 64}, {"team": "team-1", "gpu_hours": 5000, "per": "week"}],
    "rules": [{"when": {"team": "team-2"}, "require": {"gpu.index": {"max": 3}}}, {"max_runtime": "2h"}],
}
_EVENT_QUERIES = {
    "The newest 1,000 events": "newest=true",
    "1,000 events of one user": "user=user-7",
    "A filter that matches nothing, so all are read": "actor=nobody",
}


@click.command()
@click.option("--requests", type=click.IntRange(1), default=100_000, show_default=True)
@click.option("--events", type=click.IntRange(1), default=1_000_000, show_default=True)
def main(requests: int, events: int) -> None:
    """Times each call beside a steady stream of renewals. Exits with 1 if the renewals miss their target."""
    with scraped(equal_nodes(_NODES), 15) as site, site.allocator() as allocator:
        site.wait_until_read(allocator)
        _add_history(allocator, requests, events)
        site.wait_until_read(allocator)
        caller, rules = Caller(allocator.address), yaml.safe_load(allocator.rules_file.read_text()) | _EDIT
        lease = caller.call("POST", "/allocate", {"gpus": 1}).json["lease"]

        def diff() -> None:
            examined = caller.call("POST", "/rules/diff", {"rules": yaml.safe_dump(rules)}).json[
                "examined_requests"
            ]
            if examined < requests:
                raise SystemExit(f"The diff looked at only {examined:,} requests.")

        print(f"{_NODES} nodes, {requests:,} stored requests and {events:,} events; {machine()}\n")
        print(
            "| Call | Time | Memory before | at most | Renewal: p99 | slowest | Target |\n" + "|---" * 7 + "|"
        )
        met = [_case("None", lambda: time.sleep(1), allocator, lease)]
        for title, query in _EVENT_QUERIES.items():
            met.append(_case(title, partial(caller.get, f"/events?{query}"), allocator, lease))
        met.append(_case("`rules diff`", diff, allocator, lease))
    raise SystemExit(not all(met))


def _case(title: str, call: Callable[[], object], allocator: Allocator, lease: str) -> bool:
    """Prints one row of the table, and returns whether the renewals met their target."""
    assert allocator.process
    caller, pid, is_over, failures = (
        Caller(allocator.address),
        allocator.process.pid,
        threading.Event(),
        list[Exception](),
    )
    memory, renewals, seconds = [resident_mib(pid)], list[float](), list[float]()

    def renew() -> None:
        while not is_over.is_set():
            renewals.extend(
                at_fixed_rate(
                    lambda: caller.call("POST", f"/leases/{lease}/renew").ended_at,
                    RENEWALS_PER_SECOND,
                    1,
                    failures,
                )
            )
            memory.append(resident_mib(pid))

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.callback(pool.submit(renew).result)
        stack.callback(is_over.set)
        while sum(seconds) < _LEAST_SECONDS:
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
    met = (p99 := percentile(renewals, 99)) < MAX_RENEWAL_P99_MS and not failures
    figures = f"{rounded(median(seconds))} s | {memory[0]:.0f} MiB | {max(memory):.0f} MiB"
    print(
        f"| {title} | {figures} | {rounded(p99)} ms | {rounded(max(renewals))} ms | {verdict(met)} |",
        flush=True,
    )
    return met


def _add_history(allocator: Allocator, requests: int, events: int) -> None:
    """Writes copies of some real leases straight to the database, spread over the last six days."""
    caller, rng, samples = Caller(allocator.address), random.Random(1), []
    for _ in range(_SHAPES):
        samples.append(caller.call("POST", "/allocate", batch_request(rng)).json["lease"])
        release(caller, samples[-1])
    allocator.stop()
    start = time.time() - 6 * DAY
    with closing(Store(allocator.database)) as store:
        leases = [lease for lease in map(store.lease, samples) if lease]
        for numbers in batches(range(max(requests, events)), _ROWS_PER_WRITE):
            with store.write() as transaction:
                for number in numbers:
                    lease, name = rng.choice(leases), f"{number:010}"
                    if number < requests:
                        at = start + 5.5 * DAY * number / requests
                        request = replace(lease.request, job=f"job-{number}")
                        copy = replace(
                            lease,
                            id=name,
                            request=request,
                            granted_at=at,
                            ended_at=at + rng.uniform(60, 3 * 3600),
                        )
                        transaction.add(copy, None)
                    if number < events:
                        at, user = start + 6 * DAY * number / events, lease.request.user
                        transaction.record(
                            Event(at, EventKind.LEASE, "granted", name, actor=user, user_name=user)
                        )
    allocator.start()


if __name__ == "__main__":
    main()
