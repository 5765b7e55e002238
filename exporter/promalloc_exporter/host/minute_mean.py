"""Turns amounts that accrue between readings into rates over the last minute."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

WINDOW = 60.0
SHORTEST_INTERVAL = 1.0  # shorter ones are joined, so that eager scraping cannot fill memory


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
