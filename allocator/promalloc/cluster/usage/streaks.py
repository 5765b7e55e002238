"""Remembers since when something has been true of a node's readings, from one look at them to the next."""

from collections.abc import Hashable

from promalloc.cluster.usage.measured import MAX_GAP


class Streaks:
    """Tracks since when each condition, such as a GPU being idle, has held without a break.

    A streak ends unless `continued` or `keep` is called for it before each `end_look`. Use one thread.
    """

    def __init__(self) -> None:
        self._before: dict[Hashable, tuple[float, float]] = {}  # when each was first seen, and last
        self._current: dict[Hashable, tuple[float, float]] = {}

    def continued(self, key: Hashable, seen_at: float) -> float:
        """Notes that a sample of this time shows the condition, and returns since when samples have."""
        since, last = self._current.get(key) or self._before.get(key, (seen_at, seen_at))
        since = since if seen_at <= last + MAX_GAP else seen_at
        self._current[key] = since, seen_at
        return since

    def keep(self, key: Hashable) -> None:
        """Lets a streak go on although there is no reading for it, as when a node is briefly down."""
        if key in self._before:
            self._current.setdefault(key, self._before[key])

    def end_look(self) -> None:
        self._before, self._current = self._current, {}
