"""Splits a sequence into batches."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields the items in lists of at most `size`, as `itertools.batched` does from Python 3.12 on."""
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))
