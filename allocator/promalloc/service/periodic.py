import logging
import threading
from collections.abc import Callable

from promalloc.store.errors import StoreError

log = logging.getLogger(__name__)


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
