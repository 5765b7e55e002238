"""Lets the caller of a long search pause it for more urgent work.

Python runs one thread at a time and has no thread priorities, so a busy thread slows all the others. The
scheduler's long loops therefore call `checkpoint`, which runs whatever the caller has put in `on_checkpoint`.
"""

from collections.abc import Callable
from contextvars import ContextVar

on_checkpoint: ContextVar[Callable[[], None] | None] = ContextVar("on_checkpoint", default=None)


def checkpoint() -> None:
    if callback := on_checkpoint.get():
        callback()
