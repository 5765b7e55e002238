"""One fault run, from starting the servers to the verdict."""

import json
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from random import Random

from tests.faults import mix, planted
from tests.faults.caller import Caller
from tests.faults.checker import check
from tests.faults.checker.history import Violation, read_calls
from tests.faults.client import Client
from tests.faults.outages import disrupt, rounds_for, servers_of
from tests.faults.recorder import Recorder
from tests.faults.rig import running, start_allocators
from tests.faults.site import SITE

CLIENTS = 32
_GRANTS_AFTER_OUTAGES = 50  # the run shows that the cluster recovered
_TIMEOUT = 150  # seconds without progress


@dataclass
class Verdict:
    violations: list[Violation]
    complaints: list[str]  # why the run proves too little, or met errors
    figures: dict


def fault_run(directory, operations, seed, plant=None, cut_short=lambda: False):
    """With a planted fault there are no outages, so that what the checker finds has that one cause."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "site.json").write_text(json.dumps(SITE, indent=1))
    history = directory / "history.jsonl"
    with history.open("w") as file, running(directory) as rig:
        with planted.in_the_allocators(plant, rig):
            start_allocators(rig)
        recorder, started = Recorder(file), time.time()
        outages = _drive(rig, recorder, operations, seed, plant, cut_short)
        seconds = round(time.time() - started)
        exited = [each.log[-2000:] for each in rig.allocators if each.process.poll() is not None]
        _list_everything(rig, recorder)
    (directory / "outages.json").write_text(json.dumps(outages, indent=1))
    calls = read_calls(history)
    violations, peaks = check(calls, SITE)
    figures = {
        "seconds": seconds,
        **mix.mix_of(calls),
        "events": mix.events_of(calls),
        "outages": mix.outage_counts(outages),
        "most surely held, as a part of the limit": {kind: round(peak, 3) for kind, peak in peaks.items()},
    }
    complaints = [
        *mix.shortfalls(figures, operations, 0 if plant else rounds_for(operations) * len(servers_of(rig))),
        *(f"Unexpected answer: {answer}, {times} times" for answer, times in mix.surprises(calls).items()),
        *(f"An allocator exited by itself:\n{log}" for log in exited),
    ]
    return Verdict(violations, complaints, figures)


def _drive(rig, recorder, operations, seed, plant, cut_short):
    finished, addresses = threading.Event(), [each.address for each in rig.allocators]
    servers = {} if plant else servers_of(rig)
    with ThreadPoolExecutor(CLIENTS + len(servers)) as pool:
        try:
            clients = [
                pool.submit(Client(n, seed, addresses, recorder, finished).run) for n in range(CLIENTS)
            ]
            disruptors = [
                pool.submit(disrupt, name, server, seed, operations, recorder, finished)
                for name, server in servers.items()
            ]

            def until(condition, progress):
                _wait(lambda: condition() or cut_short(), progress, [*clients, *disruptors])

            until(lambda: recorder.operations >= operations // 2, lambda: recorder.operations)
            planted.in_the_database(plant, rig)
            until(lambda: all(each.done() for each in disruptors), lambda: recorder.operations)
            if disruptors:
                enough = recorder.grants + _GRANTS_AFTER_OUTAGES
                until(lambda: recorder.grants >= enough, lambda: recorder.grants)
            until(lambda: recorder.operations >= operations, lambda: recorder.operations)
        finally:
            finished.set()
    for client in clients:
        client.result()
    return [outage for each in disruptors for outage in each.result()]


def _wait(condition, progress, threads):
    """A slow machine is no failure, but a stall is."""
    mark, since = progress(), time.monotonic()
    while not condition():
        for ended in wait(threads, 0.1, FIRST_EXCEPTION).done:
            ended.result()
        if progress() != mark:
            mark, since = progress(), time.monotonic()
        assert time.monotonic() - since < _TIMEOUT, f"The run has made no progress for {_TIMEOUT} s"


def _list_everything(rig, recorder):
    no_retries = threading.Event()
    no_retries.set()
    caller = Caller("lister", [each.address for each in rig.allocators], recorder, Random(0), no_retries)
    path = "/leases?state=all"
    while path:
        call = caller.call("GET", path, op="list")
        assert call["status"] == 200, call
        path = call["reply"]["next"]
    caller.close()
