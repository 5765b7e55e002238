"""The CPU time that each owner spent between two scans of the process table."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from promalloc_exporter.host.owners import ProcessOwner, self_and_ancestors
from promalloc_exporter.host.processes import ProcessInfo

K = TypeVar("K", bound=Hashable)

WINDOW_SECONDS = 60.0
MIN_INTERVAL_SECONDS = 1.0  # shorter ones are joined, so that eager scraping cannot fill memory


def cpu_seconds_by_owner(
    before: Mapping[int, ProcessInfo],
    before_uptime: float,
    now: Mapping[int, ProcessInfo],
    owners: Mapping[int, ProcessOwner],
) -> dict[ProcessOwner, float]:
    survivors = {pid for pid, old in before.items() if pid in now and now[pid].started == old.started}
    counted = _already_counted_by_reaper(before, survivors)
    spent: dict[ProcessOwner, float] = defaultdict(float)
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


def _already_counted_by_reaper(before: Mapping[int, ProcessInfo], survivors: set[int]) -> dict[int, float]:
    """By surviving ancestor: time that earlier scans saw, and that reappears as its reaped time."""
    counted: dict[int, float] = defaultdict(float)
    for pid in before.keys() - survivors:
        exited = before[pid]
        reaper = next(
            (relative for relative in self_and_ancestors(exited, before) if relative.pid in survivors), None
        )
        if reaper:
            counted[reaper.pid] += exited.cpu_seconds + exited.reaped_cpu_seconds
    return counted


@dataclass
class _Interval(Generic[K]):
    seconds: float
    amounts: Counter[K]


class RollingRate(Generic[K]):
    def __init__(self) -> None:
        self._intervals: deque[_Interval[K]] = deque()

    def add(self, seconds: float, amounts: Mapping[K, float]) -> dict[K, float]:
        """Adds what accrued in the last `seconds`. Returns the rates over the span nearest to a minute."""
        intervals = self._intervals
        if not intervals or intervals[-1].seconds >= MIN_INTERVAL_SECONDS or seconds >= MIN_INTERVAL_SECONDS:
            intervals.append(_Interval(0.0, Counter()))
        intervals[-1].seconds += seconds
        intervals[-1].amounts.update(amounts)

        span = sum(interval.seconds for interval in intervals)
        while len(intervals) > 1 and span - intervals[0].seconds / 2 > WINDOW_SECONDS:
            span -= intervals.popleft().seconds
        totals: Counter[K] = Counter()
        for interval in intervals:
            totals.update(interval.amounts)
        return {key: total / span for key, total in totals.items()} if span > 0 else {}
