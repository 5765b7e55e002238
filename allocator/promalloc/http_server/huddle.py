"""Keeps the threads of busy connections on one core.

They take turns at one interpreter, so a second core only makes its data travel: a quarter of their time.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil

TURNS, WITHIN_SECONDS = 16, 0.1  # this many changes of connection, in so short a time, are a crowd
STAY_SECONDS = 0.5  # then the kernel may choose again, since others may want that core


class Huddle:
    """A race between threads costs no more than a move to another core."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._turns: deque[float] = deque([-WITHIN_SECONDS] * TURNS, maxlen=TURNS)
        self._last_thread = 0
        self._core: int | None = None
        self._until = 0.0
        self._own = threading.local()

    def follow(self) -> None:
        """Each connection's thread calls it before each request."""
        now, thread = self._clock(), threading.get_native_id()
        with suppress(OSError, psutil.Error):  # a sandbox may forbid it
            if now >= self._until:
                self._core = None
                if thread != self._last_thread:
                    self._last_thread = thread
                    self._turns.append(now)
                if now - self._turns[0] < WITHIN_SECONDS:
                    self._until, self._core = now + STAY_SECONDS, psutil.Process(thread).cpu_num()
            if (core := self._core) != getattr(self._own, "core", None):
                self._own.core = core
                os.sched_setaffinity(thread, os.sched_getaffinity(os.getpid()) if core is None else {core})
