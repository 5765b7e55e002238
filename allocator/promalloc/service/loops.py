import logging
import threading
from collections.abc import Callable, Iterable

from promalloc.store.errors import StoreError

log = logging.getLogger(__name__)
PeriodicTask = tuple[Callable[[], None], Callable[[], float]]  # some work, and the seconds to pause after it


class PeriodicTasks:
    """Repeats each task in a thread of its own, until `stop`."""

    def __init__(self, tasks: Iterable[PeriodicTask]) -> None:
        self._stop = threading.Event()
        self._threads = [repeat(work, pause, self._stop) for work, pause in tasks]

    def stop(self, timeout: float | None = None) -> None:
        """Waits for each thread to finish the work that it is doing, for at most `timeout` seconds."""
        self._stop.set()
        for thread in self._threads:
            thread.join(timeout)


def repeat(work: Callable[[], None], pause: Callable[[], float], stop: threading.Event) -> threading.Thread:
    """Runs `work` in a thread until `stop`. No failure ends it, and one that repeats is logged once."""

    def loop() -> None:
        last_failure = None
        while not stop.is_set():
            try:
                work()
                last_failure = None
            except Exception as error:
                if repr(error) != last_failure:
                    log.error(
                        "%s failed: %s", work.__name__, error, exc_info=not isinstance(error, StoreError)
                    )
                last_failure = repr(error)
            stop.wait(pause())

    thread = threading.Thread(target=loop, name=work.__name__, daemon=True)
    thread.start()
    return thread
