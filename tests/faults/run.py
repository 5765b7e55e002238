"""Carries out one fault run, from starting the servers to checking the history."""

import json
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from random import Random

from promalloc.client.api import Client
from tests.faults import figures, planted
from tests.faults.caller import Caller, read
from tests.faults.checker import check
from tests.faults.checker.history import Violation, read_calls
from tests.faults.clients import (
    BOOKING_RACE,
    COSTLY_REQUEST,
    QUEUE_RACE,
    Booker,
    CostlyClient,
    QueueRacer,
    RandomClient,
)
from tests.faults.outages import Outages
from tests.faults.recorder import Recorder
from tests.faults.servers import running
from tests.faults.site import SITE

RANDOM_CLIENTS = 32
_GRANTS_AFTER_OUTAGES = 50  # these show that the cluster recovered
_MIN_TAGGED_CALLS = 4  # of each tag; even a short run goes on until it has made them
_STALL_TIMEOUT = 150  # seconds without progress


@dataclass(frozen=True)
class Settings:
    operations: int
    seed: int = 1
    database: str = "postgres"  # or "sqlite"
    restarts: bool = True
    freezes: bool = True
    plant: str | None = None


@dataclass
class Verdict:
    violations: list[Violation]
    problems: list[str]  # errors that the run met, and reasons why it proves too little
    figures: dict


def fault_run(directory, settings, cut_short=lambda: False):
    """Runs the clients and the outages, leaves their history in `directory`, and returns the verdict."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "site.json").write_text(json.dumps(SITE, indent=1))
    history, finished = directory / "history.jsonl", threading.Event()
    with (
        history.open("w") as file,
        running(directory, settings.database) as servers,
        planted.in_the_allocators(settings.plant, servers),
    ):
        servers.start_allocators()
        recorder, started = Recorder(file), time.time()
        outages = Outages(servers, settings, recorder, finished)
        _drive(servers, settings, recorder, outages, finished, cut_short)
        seconds = round(time.time() - started)
        exited = [each.log[-2000:] for each in servers.allocators if each.process.poll() is not None]
        _list_all_leases(servers, recorder, finished)
        events = Client([each.address for each in servers.allocators], use_settings=False).events(
            kind="lease"
        )
    (directory / "events.json").write_text(json.dumps(events))
    (directory / "outages.json").write_text(json.dumps(outages.records, indent=1))
    calls = read_calls(history)
    violations, peaks = check(calls, SITE, outages.records, events)
    counts = {
        "seconds": seconds,
        "events of leases": len(events),
        **figures.summarize(calls, outages.records),
        "peak use, as a fraction of the limit": {kind: round(peak, 3) for kind, peak in peaks.items()},
    }
    problems = [
        *figures.shortfalls(counts, settings.operations, outages.planned, outages.planned_restarts),
        *(f"Unexpected answer: {each}, {times} times" for each, times in figures.unexpected(calls).items()),
        *(f"An allocator exited by itself:\n{log}" for log in exited),
    ]
    return Verdict(violations, problems, counts)


def _drive(servers, settings, recorder, outages, finished, cut_short):
    """Runs the clients until the outages are over, the cluster has recovered, and enough calls are made."""
    context = settings.seed, [each.address for each in servers.allocators], recorder, finished
    clients = [RandomClient(number, *context) for number in range(RANDOM_CLIENTS)]
    clients += [QueueRacer(*context), Booker(*context), CostlyClient(*context)]
    tasks = outages.tasks()
    with ThreadPoolExecutor(len(clients) + len(tasks)) as pool:
        try:
            outage_threads = [pool.submit(task) for task in tasks]
            threads = [pool.submit(client.run) for client in clients] + outage_threads

            def until(condition, progress=lambda: recorder.operations):
                _wait(lambda: condition() or cut_short(), progress, threads)

            def fewest_tagged():
                return min(recorder.tagged[each] for each in (QUEUE_RACE, BOOKING_RACE, COSTLY_REQUEST))

            until(lambda: recorder.operations >= settings.operations // 2)
            planted.in_the_database(settings.plant, servers)
            until(lambda: all(each.done() for each in outage_threads))
            if outages.planned:
                enough = recorder.grants + _GRANTS_AFTER_OUTAGES
                until(lambda: recorder.grants >= enough, lambda: recorder.grants)
                until(lambda: fewest_tagged() >= _MIN_TAGGED_CALLS, fewest_tagged)
            until(lambda: recorder.operations >= settings.operations)
        finally:
            finished.set()
    for thread in threads:
        thread.result()


def _wait(condition, progress, threads):
    """Waits for the condition as long as `progress` keeps changing, so that a slow machine is no failure."""
    mark, since = progress(), time.monotonic()
    while not condition():
        for ended in wait(threads, 0.1, FIRST_EXCEPTION).done:
            ended.result()
        if progress() != mark:
            mark, since = progress(), time.monotonic()
        assert time.monotonic() - since < _STALL_TIMEOUT, f"The run made no progress for {_STALL_TIMEOUT} s"


def _list_all_leases(servers, recorder, finished):
    addresses, path = [each.address for each in servers.allocators], "/leases?state=all"
    with closing(Caller("lister", addresses, recorder, Random(0), finished)) as caller:
        while path:
            answer = caller.call(read("list", path))
            assert answer["status"] == 200, answer
            path = answer["reply"]["next"]
