"""The two experiments: filling a fleet with jobs that never end, and replaying a trace as it happened."""

from itertools import accumulate
from random import Random

import numpy as np

from benchmarks.packing.books import Books, Grant
from benchmarks.packing.placers import Placer
from benchmarks.packing.traces import Job, Node, capacity
from promalloc.model.units import MILLI

MAX_ASKED = 130  # per cent of the fleet's GPU
SHRUNK_TO = 0.75  # of the most GPU that the trace's jobs hold at once


def fill(placer_type: type[Placer], nodes: list[Node], jobs: list[Job], seed: int) -> list[float]:
    """Returns the per cent of all GPU that is granted when 0, 1, ... 130 per cent has been asked for."""
    random, books, in_all = Random(seed), Books(nodes), capacity(nodes)
    placer, shuffled = placer_type(books), random.sample(jobs, len(jobs))
    asked, given = [0], [0]
    while asked[-1] * 100 <= in_all * MAX_ASKED:
        job = shuffled.pop() if shuffled else random.choice(jobs)
        books.enter(job, grant := placer.offer(len(asked), job))
        asked.append(asked[-1] + job.gpus)
        given.append(given[-1] + job.gpus * bool(grant))
    last = np.searchsorted(asked, np.arange(MAX_ASKED + 1) * in_all / 100, side="right") - 1
    return [100 * given[at] / in_all for at in last]


def replay(
    placer_type: type[Placer], nodes: list[Node], jobs: list[Job], seed: int, shrunk_to: float = SHRUNK_TO
) -> list[float]:
    """Returns the per cent that is granted of the GPU, the GPU time and the jobs that were asked for."""
    events = _events(jobs)
    peak = max(accumulate(jobs[number].gpus * (1 if arrives else -1) for _, arrives, number in events))
    books = Books(_some_nodes(nodes, shrunk_to * peak, seed))
    placer = placer_type(books)
    grants: dict[int, Grant] = {}
    for _, arrives, number in events:
        if arrives:
            books.enter(jobs[number], grant := placer.offer(number, jobs[number]))
            if grant:
                grants[number] = grant
        elif number in grants:
            books.give_back(jobs[number], grants[number])
            placer.end(number)
    amounts = np.array(
        [(job.gpus, job.gpus * (end - start), 1) for job in jobs for start, end in [_span(job)]]
    )
    per_cent: list[float] = (100 * amounts[list(grants)].sum(axis=0) / amounts.sum(axis=0)).tolist()
    return per_cent


def _span(job: Job) -> tuple[int, int]:
    start, end = job.times or (0, 0)
    return start, max(end, start + 1)


def _events(jobs: list[Job]) -> list[tuple[int, bool, int]]:
    """Returns arrivals and departures in order of time. Within one second, departures come first."""
    return sorted(
        (time, arrives, number)
        for number, job in enumerate(jobs)
        for time, arrives in zip(_span(job), (True, False), strict=True)
    )


def _some_nodes(nodes: list[Node], gpus: float, seed: int) -> list[Node]:
    shuffled = Random(seed).sample(nodes, len(nodes))
    return shuffled[: np.searchsorted(np.cumsum([node.gpus * MILLI for node in shuffled]), gpus) + 1]
