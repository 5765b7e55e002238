"""The one loop that times every system: the same jobs, counts, pace and client."""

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
JOBS_A_ROUND = 20
_FULL_SIZE, _GANGS, _BURSTS, _JOBS_A_BURST = 5000, 15, 4, 500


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
    """When each worker's placement was first seen to be on disk."""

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
    version: str
    submit: Callable[[Job], object]
    placements: Placements
    pids: list[int]
    has_gangs: bool = True


def measure(system: System, nodes: int, seconds: int) -> Json:
    """Single jobs go on for `seconds`. Nothing is released."""
    scale, numbers = nodes / _FULL_SIZE, itertools.count()
    with ThreadPoolExecutor(CLIENTS) as clients:

        def place(count: int, gpus: int = 1, workers: int = 1) -> float:
            """Milliseconds from the first submission until the last placement."""
            if not system.has_gangs:
                count, workers = count * workers, 1
            jobs = [Job(f"job-{next(numbers)}", gpus, workers) for _ in range(count)]
            started = time.perf_counter()
            list(clients.map(system.submit, jobs) if count > 1 else map(system.submit, jobs))
            return (max(map(system.placements.wait_for, jobs)) - started) * 1000

        place(2 * CLIENTS)  # opens the connections
        place(1)
        # Gangs go first, since Kubernetes spreads small jobs and leaves few nodes whole.
        gangs = [place(1, 8, GANG_WORKERS) for _ in paced(max(1, round(_GANGS * scale)), 0.5)]
        singles = [place(1) for _ in paced(seconds, 1) for _ in range(JOBS_A_ROUND)]
        burst = max(2 * CLIENTS, round(_JOBS_A_BURST * scale))
        bursts = [place(burst) for _ in paced(_BURSTS, 2)]
    return {
        "version": system.version,
        "median_ms": median(singles),
        "p99_ms": percentile(singles, 99),
        "slowest_ms": max(singles),
        "jobs_a_second": _BURSTS * burst / sum(bursts) * 1000,
        "gang_ms": median(gangs),
        "memory_mib": resident_mib(*system.pids),
        "counts": {"singles": len(singles), "gangs": len(gangs), "in_bursts": _BURSTS * burst},
    }
