"""Runs calls that may hang, such as those to a GPU driver, in threads that the caller can give up on."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class TaskRunner:
    """Runs one task at a time in a thread, so that a hung source ties up one thread and not one per scrape.

    Unlike those of a ThreadPoolExecutor, the threads are daemons, so a hung one does not block the exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.busy = False

    def start(self, task: Callable[[], T]) -> Future[T]:
        """Starts the task, and returns the future of its result.

        While an earlier task still runs, the future fails at once with TimeoutError. The earlier task's
        result is not reused, because it would be too old to serve.
        """
        future: Future[T] = Future()
        if self.busy:
            future.set_exception(TimeoutError())
            return future
        self.busy = True
        try:
            threading.Thread(target=self._run, args=(task, future), name=self._name, daemon=True).start()
        except RuntimeError as error:  # the machine is out of threads
            self.busy = False
            future.set_exception(error)
        return future

    def _run(self, task: Callable[[], T], future: Future[T]) -> None:
        try:
            result = task()
        except Exception as error:
            self.busy = False
            future.set_exception(error)
        else:
            self.busy = False
            future.set_result(result)


def wait_for_result(future: Future[T], deadline: float) -> T:
    """Returns the future's result, or raises TimeoutError at the deadline, a `time.monotonic` value."""
    return future.result(max(0.0, deadline - time.monotonic()))
