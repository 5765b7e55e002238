from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Python has `itertools.batched` only from 3.12."""
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))
