"""Times a system. Every system gets the same jobs, at the same pace, from the same client."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from benchmarks.rig import TIMEOUT, Json, paced, percentile, resident_mib

CLIENTS = 16
GANG_WORKERS = 64
JOBS_PER_ROUND = 20
_ROUNDS, _BURSTS = 15, 3
_FULL_SIZE, _GANGS, _JOBS_PER_BURST = 5000, 9, 500  # a smaller fleet gets fewer, in proportion


class Job(NamedTuple):
    name: str
    gpus: int = 1  # for each worker
    workers: int = 1

    @property
    def cpus(self) -> int:
        return 8 * self.gpus

    @property
    def memory_gib(self) -> int:
        return 64 * self.gpus


class Placements:
    """Records when the client first learned that each worker's placement is on disk."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, float]] = defaultdict(dict)
        self._changed = threading.Condition()

    def note(self, job: str, workers: list[str], at: float) -> None:
        with self._changed:
            self._seen[job] = dict.fromkeys(workers, at) | self._seen[job]
            self._changed.notify_all()

    def wait_for(self, job: Job) -> float:
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._seen[job.name]) >= job.workers, TIMEOUT):
                raise TimeoutError(f"{job.name} was not placed")
            return max(self._seen[job.name].values())


class System(NamedTuple):
    """A running scheduler."""

    version: str
    submit: Callable[[Job], object]
    placements: Placements
    pids: list[int]
    has_gangs: bool = True  # if not, each worker of a job is submitted as a job of its own


def measure(system: System, nodes: int) -> Json:
    """Times large jobs, then single jobs, then bursts from many clients. Nothing is released."""
    scale, numbers = nodes / _FULL_SIZE, itertools.count()
    with ThreadPoolExecutor(CLIENTS) as clients:

        def place(count: int, gpus: int = 1, workers: int = 1) -> float:
            """Submits `count` jobs, and returns the milliseconds until the last one is placed."""
            if not system.has_gangs:
                count, workers = count * workers, 1
            jobs = [Job(f"job-{next(numbers)}", gpus, workers) for _ in range(count)]
            started = time.perf_counter()
            list(clients.map(system.submit, jobs) if count > 1 else map(system.submit, jobs))
            return (max(map(system.placements.wait_for, jobs)) - started) * 1000

        place(2 * CLIENTS)  # opens the connections
        place(1)
        # Gangs go first, since Kubernetes spreads small jobs and leaves few nodes whole.
        gangs = [place(1, 8, GANG_WORKERS) for _ in paced(max(1, round(_GANGS * scale)), 0.3)]
        singles = [place(1) for _ in paced(_ROUNDS, 1) for _ in range(JOBS_PER_ROUND)]
        burst = max(2 * CLIENTS, round(_JOBS_PER_BURST * scale))
        bursts = [place(burst) for _ in paced(_BURSTS, 1.5)]
    return {
        "version": system.version,
        "median_ms": median(singles),
        "p99_ms": percentile(singles, 99),
        "slowest_ms": max(singles),
        "jobs_per_second": _BURSTS * burst / sum(bursts) * 1000,
        "gang_ms": median(gangs),
        "memory_mib": resident_mib(*system.pids),
        "counts": {"singles": len(singles), "gangs": len(gangs), "in_bursts": _BURSTS * burst},
    }
