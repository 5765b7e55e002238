"""Measures whether one user's costly requests, or a long queue, can slow another user's calls.

The fleet is full of batch jobs, some of which end every second. A bystander has a few nodes to itself, and
there it renews leases and asks for one GPU.
"""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPException
from pathlib import Path
from statistics import median

import click

from benchmarks.costly_caller import THREADS, costly_caller
from benchmarks.exporters import equal_nodes
from benchmarks.rig import (
    CALL_TIMEOUT,
    Caller,
    Json,
    at_fixed_rate,
    machine,
    percentile,
    rounded,
    verdict,
)
from benchmarks.scraped import release, scraped
from promalloc.model.lease import queued as queued_lease
from promalloc.store.store import Store
from promalloc.web.schemas.lease_request import AllocateBody

MAX_RENEWAL_P99_MS, MAX_GRANT_MS = 250, 1000
SCRAPE_INTERVAL = 15
RENEWALS_PER_SECOND, GRANTS_PER_SECOND, ENDINGS_PER_SECOND = 50, 5, 5
LONG_POLLS = 100
_TEAMS, _USERS = 10, 200
_BYSTANDER = {"user": "bystander", "team": "bystander", "gpus": 1, "select": {"pool": "bystander"}}
_BYSTANDER_NODES, _BYSTANDER_LEASES = 10, 20
_CASES = 4
_LEASE_TERMS = ("priority", "max_runtime")


@click.command()
@click.option("--nodes", type=click.IntRange(100), default=1000, show_default=True)
@click.option("--queued", type=click.IntRange(LONG_POLLS, 40_000), default=10_000, show_default=True)
@click.option("--reservations", type=click.IntRange(0, 10_000), default=1000, show_default=True)
@click.option(
    "--seconds", type=click.IntRange(1), default=30, show_default=True, help="For each of four cases."
)
def main(nodes: int, queued: int, reservations: int, seconds: int) -> None:
    """Times the bystander's calls in four cases. Exits with 1 if any case misses a target."""
    fleet, rng = equal_nodes(nodes), random.Random(1)
    for number, node in enumerate(fleet):
        node.labels["pool"] = "bystander" if number < _BYSTANDER_NODES else "batch"
    rules = {
        "quotas": [{"team": "team-*", "gpus": 8 * nodes * 2 // _TEAMS}],  # twice an even share
        "rules": [
            {"name": "pack", "strategy": "pack"},
            {
                "name": "batch-pool",
                "when": {"user": {"not": "bystander"}},
                "require": {"label.pool": "batch"},
            },
        ],
        "reservations": {"max_share": "100%"},
    }
    with scraped(fleet, SCRAPE_INTERVAL) as site, site.allocator(rules) as allocator:
        site.wait_until_read(allocator)
        caller = Caller(allocator.address)
        own = [caller.call("POST", "/allocate", _BYSTANDER).json["lease"] for _ in range(_BYSTANDER_LEASES)]
        _reserve(caller, rng, reservations)
        running = list(_fill(caller, rng))
        rng.shuffle(running)
        if len(running) < _CASES * ENDINGS_PER_SECOND * seconds:
            raise click.UsageError(
                "The fleet would run out of jobs to end: give more --nodes or fewer --seconds."
            )
        print(f"{nodes:,} nodes of 8 GPUs, full with {len(running):,} jobs; {machine()}")
        print(f"There are {reservations:,} reservations in the next two weeks.\n")
        print("| Case | Renewal: median | p99 | slowest | One-GPU grant: median | slowest | Targets |")
        print("|---" * 7 + "|")
        case = _Case(allocator.address, own, running, seconds)
        met = [case.run("Undisturbed"), case.run("The costly caller", costly=True)]

        allocator.stop()
        waiting = enqueue(allocator.database, rng, queued)
        allocator.start()
        site.wait_until_read(allocator)
        for lease in waiting[-LONG_POLLS:]:
            threading.Thread(target=_poll, args=(Caller(allocator.address), lease), daemon=True).start()
        met += [case.run(f"{queued:,} jobs queued"), case.run("Both", costly=True)]
    print(f"\nTargets: renewal p99 under {MAX_RENEWAL_P99_MS} ms, and every grant under {MAX_GRANT_MS} ms.")
    print(*case.notes, sep="\n")
    raise SystemExit(not all(met))


class _Case:
    """Runs the bystander's calls and the batch jobs' turnover, for some seconds at a time."""

    def __init__(self, address: str, own: list[str], running: list[tuple[str, Json]], seconds: int) -> None:
        self.notes: list[str] = []
        self._address, self._own, self._running, self._seconds = address, own, running, seconds

    def run(self, title: str, costly: bool = False) -> bool:
        """Prints one row of the table, and returns whether it meets the targets."""
        caller, failures = Caller(self._address, timeout=CALL_TIMEOUT), list[Exception]()

        def renew() -> float:
            return caller.call("POST", f"/leases/{random.choice(self._own)}/renew").ended_at

        def grant() -> float:
            reply = caller.call("POST", "/allocate", _BYSTANDER, [201])
            release(caller, reply.json["lease"])
            return reply.ended_at

        def end_a_job_and_ask_again() -> float:
            lease, request = self._running.pop()
            release(caller, lease)
            return caller.call("POST", "/allocate", request | {"wait": True}, [201, 202]).ended_at

        actions = renew, grant, end_a_job_and_ask_again
        rates = RENEWALS_PER_SECOND, GRANTS_PER_SECOND, ENDINGS_PER_SECOND
        disturbance = costly_caller(self._address) if costly else nullcontext(Counter[str]())
        with disturbance as answers, ThreadPoolExecutor(len(actions)) as pool:
            before = caller.get("/cluster")["queued"]
            renewals, grants, endings = pool.map(
                lambda action, rate: at_fixed_rate(action, rate, self._seconds, failures), actions, rates
            )
            after = caller.get("/cluster")["queued"]
        p99 = percentile(renewals, 99)
        met = p99 < MAX_RENEWAL_P99_MS and max(grants) < MAX_GRANT_MS and not failures
        figures = median(renewals), p99, max(renewals), median(grants), max(grants)
        print(
            f"| {title} | {' | '.join(f'{rounded(ms)} ms' for ms in figures)} | {verdict(met)} |", flush=True
        )
        self.notes.append(
            f"{title}: {len(endings)} batch jobs ended and were asked for again, in a median of "
            f"{rounded(median(endings))} ms. The queue went from {before:,} jobs to {after:,}."
        )
        if costly:
            self.notes.append(f"  The costly caller's {THREADS} threads got {dict(sorted(answers.items()))}")
        if failures:
            self.notes.append(f"  {len(failures)} calls FAILED, the first with {failures[0]!r}")
        return met


def batch_request(rng: random.Random) -> Json:
    gpus, user = rng.choice([0.25, 0.5, 1, 1, 1, 2, 2, 4, 8]), rng.randrange(_USERS)
    return {
        "gpus": gpus,
        "workers": rng.choice([1, 1, 2, 4]) if gpus >= 4 else 1,
        "cpus": gpus * rng.randint(2, 10),
        "memory": f"{round(gpus * rng.randint(8, 80))}GiB",
        "user": f"user-{user}",
        "team": f"team-{user % _TEAMS}",
        "priority": rng.choice([0] * 9 + [1]),
        "max_runtime": rng.choice([None, "1h", "4h", "1d"]),
    }


def _reserve(caller: Caller, rng: random.Random, count: int) -> None:
    """Books batch jobs' shapes at random times in the next two weeks."""
    for _ in range(count):
        request = {name: value for name, value in batch_request(rng).items() if name not in _LEASE_TERMS}
        start = datetime.now(UTC) + timedelta(hours=rng.uniform(1, 13 * 24))
        when = {"start": start.isoformat(), "duration": rng.choice(["2h", "8h", "2d"])}
        caller.call("POST", "/reservations", request | when, [201])


def _fill(caller: Caller, rng: random.Random) -> Iterator[tuple[str, Json]]:
    """Asks for batch jobs until 100 have been refused, and yields each lease with its request."""
    refusals = 0
    while refusals < 100:
        request = batch_request(rng)
        reply = caller.call("POST", "/allocate", request, [201, 409])
        refusals += reply.status == 409
        if reply.status == 201:
            yield reply.json["lease"], request


def enqueue(database: Path | str, rng: random.Random, count: int) -> list[str]:
    """Writes queued jobs straight to the database of a stopped allocator, which saves minutes."""
    now, leases = time.time(), [f"{number:010}" for number in range(count)]
    with closing(Store(database)) as store, store.write() as transaction:
        for number, lease_id in enumerate(leases):
            request = AllocateBody.model_validate(batch_request(rng)).to_request()
            transaction.add(queued_lease(lease_id, request, now - (count - number) / 100, now), None)
    return leases


def _poll(caller: Caller, lease: str) -> None:
    with suppress(OSError, HTTPException):  # the allocator was stopped
        while caller.get(f"/leases/{lease}?wait=60")["state"] == "queued":
            pass


if __name__ == "__main__":
    main()
