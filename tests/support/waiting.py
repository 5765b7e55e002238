"""Waiting on a condition, so that no test guesses how long to sleep."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None], timeout: float = 30, *, what: str = "", interval: float = 0.05
) -> T:
    """Returns the condition's first true value, or fails the test once `timeout` seconds have passed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what or condition.__qualname__}; got {value!r}")
        time.sleep(interval)
    return value
