"""Runs work in background threads. `Service.loops` is the table of what is repeated."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from promalloc.store.errors import StoreError

log = logging.getLogger(__name__)


class Loop(NamedTuple):
    """Some work that is repeated for as long as the allocator runs."""

    name: str
    run: Callable[[], object]
    pause: float | Callable[[], float]  # seconds between two runs
    wake: threading.Event | None = None  # ends the pause early
    reads_telemetry: bool = False  # such a loop is stopped while the clock is being set


class LoopThreads:
    """Repeats each loop in a thread of its own, so that one that hangs holds up no other."""

    def __init__(self, loops: Iterable[Loop]) -> None:
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[loop], name=loop.name, daemon=True) for loop in loops
        ]
        for thread in self._threads:
            thread.start()

    def stop(self, timeout: float | None = None) -> None:
        """Waits for each thread to finish its present run, for at most `timeout` seconds."""
        self._stop.set()
        for thread in self._threads:
            thread.join(timeout)

    def _repeat(self, loop: Loop) -> None:
        """Runs the loop until `stop`. No failure ends it, and one that repeats is logged once."""
        last_failure = None
        while not self._stop.is_set():
            if loop.wake:
                loop.wake.clear()
            try:
                loop.run()
                last_failure = None
            except Exception as error:
                if repr(error) != last_failure:
                    log.error("%s failed: %s", loop.name, error, exc_info=not isinstance(error, StoreError))
                last_failure = repr(error)
            (loop.wake or self._stop).wait(loop.pause() if callable(loop.pause) else loop.pause)
