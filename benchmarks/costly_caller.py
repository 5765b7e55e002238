"""A user who sends the costliest requests that the API allows, from many threads of another process."""

import multiprocessing
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from itertools import cycle, islice
from multiprocessing.connection import Connection

from benchmarks.rig import TIMEOUT, Caller, Json
from benchmarks.scraped import release

THREADS = 32
_OWNER = {"user": "costly", "team": "costly"}
_HIGHEST_PRIORITY = 1_000_000
_LEGAL_STATUSES = (200, 201, 202, 409, 422, 429, 503)


def _groups(workers: int) -> list[Json]:
    return [
        {"name": f"group-{n}", "workers": workers, "gpus": (0.5, 1, 2, 4)[n % 4], "cpus": n + 1}
        for n in range(16)
    ]


_REQUESTS: tuple[Json, ...] = (
    {"gpus": 0.5, "workers": 4000, "colocate": True},
    {"groups": _groups(39), "colocate": True},  # with colocate, 16 groups may have 625 workers in all
    {"groups": _groups(50)},
    {"cpus": 0.1, "workers": 10_000, "colocate": True, "ports": 10},  # it fits even on a busy fleet
    {"gpus": 0.1, "workers": 10_000, "colocate": True},
    {"total": {"gpus": 4000, "cpus": 50_000, "memory": "300TiB"}, "uneven": True},
)
_MODES: tuple[Json, ...] = ({"dry_run": True}, {}, {"wait": True})


@contextmanager
def costly_caller(address: str) -> Iterator[Counter[str]]:
    """Sends the requests throughout the block. Afterwards the yielded counter has the answers by status."""
    context = multiprocessing.get_context("spawn")  # a fork would copy the locks of this process's threads
    pipe, far_end = context.Pipe()
    process = context.Process(target=_send_until_told, args=(address, far_end), daemon=True)
    process.start()
    far_end.close()
    answers = Counter[str]()
    try:
        pipe.recv()
        yield answers
        pipe.send("stop")
        answers.update(pipe.recv())
    finally:
        process.kill()
        process.join()


def _send_until_told(address: str, pipe: Connection) -> None:
    """Puts one job of each kind at the head of the queue. Then each thread sends every kind in every mode."""
    caller = Caller(address, timeout=TIMEOUT / 10)
    bodies = [request | mode | _OWNER for mode in _MODES for request in _REQUESTS]

    def send(body: Json, keep: bool = False) -> str:
        try:
            reply = caller.call("POST", "/allocate", body, _LEGAL_STATUSES)
            if reply.status == 201 or (reply.status == 202 and not keep):
                caller.call("DELETE", f"/leases/{reply.json['lease']}?stopped=true", expect=_LEGAL_STATUSES)
        except (OSError, HTTPException) as error:
            return type(error).__name__
        return f"{reply.status} {reply.json['code']}" if reply.status >= 400 else str(reply.status)

    def keep_sending(first: int) -> Counter[str]:
        answers = Counter[str]()
        for body in islice(cycle(bodies), first, None):
            answers[send(body)] += 1
            if pipe.poll():
                break
        return answers

    at_the_head = {"wait": True, "priority": _HIGHEST_PRIORITY}
    answers = Counter(send(request | at_the_head | _OWNER, keep=True) for request in _REQUESTS)
    with ThreadPoolExecutor(THREADS) as threads:
        counts = threads.map(keep_sending, range(THREADS))
        pipe.send("started")
        answers = sum(counts, answers)
    for lease in caller.get(f"/leases?user={_OWNER['user']}")["leases"]:
        release(caller, lease["lease"])
    pipe.send(answers)
