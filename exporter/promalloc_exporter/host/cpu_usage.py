"""Measures the CPU time used between scans of the process table, and averages it over a minute."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from promalloc_exporter.host.owners import ProcessOwner, self_and_ancestors
from promalloc_exporter.host.processes import ProcessInfo

K = TypeVar("K", bound=Hashable)

WINDOW_SECONDS = 60.0
MIN_INTERVAL_SECONDS = 1.0  # shorter intervals are merged, so that rapid scrapes cannot fill memory


def cpu_seconds_by_owner(
    before: Mapping[int, ProcessInfo],
    before_uptime: float,
    now: Mapping[int, ProcessInfo],
    owners: Mapping[int, ProcessOwner],
) -> dict[ProcessOwner, float]:
    """Returns the CPU seconds that each owner used between the scans `before` and `now`."""
    survivors = {pid for pid, old in before.items() if pid in now and now[pid].started == old.started}
    counted = _already_counted_by_reaper(before, survivors)
    spent: dict[ProcessOwner, float] = defaultdict(float)
    for pid, process in now.items():
        own, reaped = process.cpu_seconds, process.reaped_cpu_seconds
        if pid in survivors:
            own -= before[pid].cpu_seconds
            reaped -= before[pid].reaped_cpu_seconds + counted[pid]
        elif process.started < before_uptime - 1:
            continue  # the earlier scan missed it, so its CPU time may date from long before
        # Reaped time covers children too short-lived for any scan. It is left out for untagged
        # processes, as init reaps orphans whose time was counted elsewhere.
        spent[owners[pid]] += max(0.0, own) + (max(0.0, reaped) if owners[pid].lease else 0.0)
    return spent


def _already_counted_by_reaper(before: Mapping[int, ProcessInfo], survivors: set[int]) -> dict[int, float]:
    """Returns the CPU time already counted for processes that have exited, by nearest surviving ancestor.

    The kernel adds an exited child's time to its parent's reaped time, where it would be counted again.
    """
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
    """Turns the amounts that accrue between scrapes into rates per second over the last minute, by key."""

    def __init__(self) -> None:
        self._intervals: deque[_Interval[K]] = deque()

    def add(self, seconds: float, amounts: Mapping[K, float]) -> dict[K, float]:
        """Adds the amounts of the last `seconds`, and returns the rates over about the last minute."""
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
