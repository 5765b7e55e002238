"""Times renewals on a full fleet where jobs end and start, with no queue and then with 10,000 jobs in it.

Run as `python -m benchmarks.queue`. It exits with 1 if the queue makes the p99 over 3 times as long.
"""

import random
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from statistics import median

import click

from benchmarks.exporters import equal_nodes
from benchmarks.rig import Caller, Json, machine, paced, percentile
from benchmarks.scraped import release, scraped
from promalloc.model.lease import queued as queued_lease
from promalloc.store.store import Store
from promalloc.web.schemas.lease_request import AllocateBody
from tests.support.allocator import Allocator

TARGET_RATIO = 3
SCRAPE_INTERVAL = 15
RENEWALS_A_SECOND, ENDINGS_A_SECOND = 100, 5
LONG_POLLS = 100
_TEAMS, _USERS = 10, 200


@click.command()
@click.option("--nodes", type=click.IntRange(100), default=1000, show_default=True)
@click.option("--queued", type=click.IntRange(1000, 50_000), default=10_000, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=30, show_default=True, help="For each case.")
def main(nodes: int, queued: int, seconds: int) -> None:
    """Times renewals with and without a long queue."""
    chance = random.Random(1)
    quotas = [{"team": "*", "gpus": 8 * nodes * 2 // _TEAMS}]  # twice an even share
    with (
        scraped(equal_nodes(nodes), SCRAPE_INTERVAL) as site,
        site.allocator({"quotas": quotas}) as allocator,
    ):
        site.wait_until_read(allocator)
        caller = Caller(allocator.address)
        running = list(_fill(caller, chance))
        chance.shuffle(running)
        endings = ENDINGS_A_SECOND * seconds
        if len(running) <= 2 * endings:
            raise click.UsageError(
                "Too few jobs would be left to renew: give more --nodes or fewer --seconds."
            )
        kept = [lease for lease, _ in running[2 * endings :]]
        print(f"{nodes} nodes x 8 GPUs, full with {len(running)} jobs; {machine()}")
        (without,) = _case(caller, running[:endings], {"running": kept})
        waiting = _enqueue(allocator, chance, queued)
        site.wait_until_read(allocator)
        caller = Caller(allocator.address)
        for lease in waiting[-LONG_POLLS:]:
            threading.Thread(target=_poll, args=(caller, lease), daemon=True).start()
        renewed = {"running": kept, "queued": waiting[queued // 2 :]}
        ratios = [each / without for each in _case(caller, running[endings : 2 * endings], renewed)]
    for kind, ratio in zip(renewed, ratios, strict=True):
        print(
            f"p99 of a {kind} job's renewal: {ratio:.2f}x that with no queue (target: at most {TARGET_RATIO})"
        )
    raise SystemExit(max(ratios) > TARGET_RATIO)


def _case(caller: Caller, ending: list[tuple[str, Json]], renewed: dict[str, list[str]]) -> list[float]:
    """The p99 for each kind of lease in `renewed`. Each job that ends is asked for again."""

    def turn_over() -> Iterator[float]:
        for number in paced(len(ending), 1 / ENDINGS_A_SECOND):
            lease, request = ending[number]
            release(caller, lease)
            yield caller.call("POST", "/allocate", request | {"wait": True}, [201, 202]).milliseconds

    times: dict[str, list[float]] = {kind: [] for kind in renewed}
    kinds, before = list(renewed), caller.get("/cluster")["queued"]
    with ThreadPoolExecutor(1) as other_client:
        turning = other_client.submit(median, turn_over())
        for number in paced(sys.maxsize, 1 / RENEWALS_A_SECOND):
            kind = kinds[number % len(kinds)]
            times[kind].append(
                caller.call("POST", f"/leases/{random.choice(renewed[kind])}/renew").milliseconds
            )
            if turning.done():
                break
    asking = turning.result()
    started = before + len(ending) - caller.get("/cluster")["queued"]
    print(f"{before} queued; {len(ending)} jobs ended and {started} started")
    print(f"  asking again: median {asking:.2f} ms")
    for kind, taken in times.items():
        figures = (
            f"median {median(taken):.2f} ms, p99 {percentile(taken, 99):.1f} ms, slowest {max(taken):.0f} ms"
        )
        print(f"  {len(taken)} renewals of {kind} jobs: {figures}")
    return [percentile(taken, 99) for taken in times.values()]


def _request(chance: random.Random) -> Json:
    gpus, user = chance.choice([0.25, 0.5, 1, 1, 1, 2, 2, 4, 8]), chance.randrange(_USERS)
    return {
        "gpus": gpus,
        "workers": chance.choice([1, 1, 2, 4]) if gpus >= 4 else 1,
        "cpus": gpus * chance.randint(2, 10),
        "memory": f"{round(gpus * chance.randint(8, 80))}GiB",
        "user": f"user-{user}",
        "team": f"team-{user % _TEAMS}",
        "priority": chance.choice([0] * 9 + [1]),
        "max_runtime": chance.choice([None, "1h", "4h", "1d"]),
    }


def _fill(caller: Caller, chance: random.Random) -> Iterator[tuple[str, Json]]:
    refusals = 0
    while refusals < 100:
        request = _request(chance)
        reply = caller.call("POST", "/allocate", request, [201, 409])
        refusals += reply.status == 409
        if reply.status == 201:
            yield reply.json["lease"], request


def _enqueue(allocator: Allocator, chance: random.Random, count: int) -> list[str]:
    """Straight into the database, which saves minutes."""
    allocator.stop()
    now, leases = time.time(), [f"{number:010}" for number in range(count)]
    with closing(Store(allocator.database)) as store, store.write() as transaction:
        for number, lease_id in enumerate(leases):
            request = AllocateBody.model_validate(_request(chance)).to_request()
            transaction.add(queued_lease(lease_id, request, now - (count - number) / 100, now), None)
    allocator.start()
    return leases


def _poll(caller: Caller, lease: str) -> None:
    with suppress(OSError, HTTPException):  # the allocator was stopped
        while caller.get(f"/leases/{lease}?wait=60")["state"] == "queued":
            pass


if __name__ == "__main__":
    main()
