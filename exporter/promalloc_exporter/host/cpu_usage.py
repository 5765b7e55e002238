"""The CPU time that each owner spent between two scans of the process table."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from promalloc_exporter.host.owners import Owner, lineage
from promalloc_exporter.host.processes import Process

K = TypeVar("K", bound=Hashable)

WINDOW = 60.0
SHORTEST_INTERVAL = 1.0  # shorter ones are joined, so that eager scraping cannot fill memory


def cpu_spent(
    before: Mapping[int, Process],
    before_uptime: float,
    now: Mapping[int, Process],
    owners: Mapping[int, Owner],
) -> dict[Owner, float]:
    survivors = {pid for pid, old in before.items() if pid in now and now[pid].started == old.started}
    counted = _counted_for_the_dead(before, survivors)
    spent: dict[Owner, float] = defaultdict(float)
    for pid, process in now.items():
        own, reaped = process.cpu_seconds, process.reaped_cpu_seconds
        if pid in survivors:
            own -= before[pid].cpu_seconds
            reaped -= before[pid].reaped_cpu_seconds + counted[pid]
        elif process.started < before_uptime - 1:
            continue  # an earlier scan missed it, so its time may be of any age
        # Reaped time covers children too short-lived for any scan. It is left out for untagged
        # processes, as init reaps orphans whose time was counted elsewhere.
        spent[owners[pid]] += max(0.0, own) + (max(0.0, reaped) if owners[pid].lease else 0.0)
    return spent


def _counted_for_the_dead(before: Mapping[int, Process], survivors: set[int]) -> dict[int, float]:
    """By surviving ancestor: time that earlier scans saw, and that reappears as its reaped time."""
    counted: dict[int, float] = defaultdict(float)
    for pid in before.keys() - survivors:
        dead = before[pid]
        heir = next((relative for relative in lineage(dead, before) if relative.pid in survivors), None)
        if heir:
            counted[heir.pid] += dead.cpu_seconds + dead.reaped_cpu_seconds
    return counted


@dataclass
class _Interval(Generic[K]):
    seconds: float
    amounts: Counter[K]


class MinuteMean(Generic[K]):
    def __init__(self) -> None:
        self._intervals: deque[_Interval[K]] = deque()

    def add(self, seconds: float, amounts: Mapping[K, float]) -> dict[K, float]:
        """Adds what accrued in the last `seconds`. Returns the rates over the span nearest to a minute."""
        intervals = self._intervals
        if not intervals or intervals[-1].seconds >= SHORTEST_INTERVAL or seconds >= SHORTEST_INTERVAL:
            intervals.append(_Interval(0.0, Counter()))
        intervals[-1].seconds += seconds
        intervals[-1].amounts.update(amounts)

        span = sum(interval.seconds for interval in intervals)
        while len(intervals) > 1 and span - intervals[0].seconds / 2 > WINDOW:
            span -= intervals.popleft().seconds
        totals: Counter[K] = Counter()
        for interval in intervals:
            totals.update(interval.amounts)
        return {key: total / span for key, total in totals.items()} if span > 0 else {}
