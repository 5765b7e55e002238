"""Running calls that may never return."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class TaskRunner:
    """Runs one job at a time, so a source that hangs costs one thread however often it is asked.

    The threads are daemons: unlike an executor's, they do not keep the process from ending.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.busy = False

    def start(self, task: Callable[[], T]) -> Future[T]:
        """Fails at once while an earlier job runs: that job's result would be too old to serve."""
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
    """Raises TimeoutError at the deadline, which is on the monotonic clock."""
    return future.result(max(0.0, deadline - time.monotonic()))


def describe_error(error: Exception) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
