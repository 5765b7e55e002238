"""Limits how often each caller may call."""

import threading
import time
from collections.abc import Callable, Hashable

DEFAULT_RATE = 5000
BURST_SECONDS = 2
MAX_CALLERS = 20_000


class RateLimiter:
    """Keeps a leaky bucket for each caller, stored as the time at which it will be empty."""

    def __init__(self, per_second: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_second = per_second
        self._clock = clock
        self._lock = threading.Lock()
        self._empty_at: dict[Hashable, float] = {}

    def __len__(self) -> int:
        return len(self._empty_at)

    def delay(self, caller: Hashable) -> float:
        """Counts the call and returns 0, or returns the seconds to wait if the caller is over the limit."""
        with self._lock:
            now = self._clock()
            empty_at = max(self._empty_at.get(caller, now), now) + 1 / self.per_second
            if (excess := empty_at - now - BURST_SECONDS) > 1e-6:
                return excess
            self._empty_at[caller] = empty_at
            if len(self._empty_at) > MAX_CALLERS:  # forget the callers furthest from their limit
                by_load = sorted(self._empty_at.items(), key=lambda each: each[1])
                self._empty_at = dict(by_load[MAX_CALLERS // 2 :])
            return 0
