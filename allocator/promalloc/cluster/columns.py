"""An attribute's values for every node or every GPU, as arrays that can be tested in one step."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.memo import memoized
from promalloc.model.selectors import Mask, Numbers, Selector, Value, ValueKind, as_number

_MAX_TESTS_KEPT = 64
_WORD = np.dtype("<u8")  # eight booleans, a byte each
_ONE_IN_EACH_BYTE = np.uint64(0x0101010101010101)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=_WORD)
_TOP_BYTE = np.uint64(56)
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class NumberColumn:
    """An immutable column of numbers, with NaN where a value is unknown."""

    def __init__(self, numbers: Numbers, per_gpu: bool) -> None:
        self._numbers = numbers
        self.per_gpu = per_gpu

    def numbers(self) -> Numbers:
        return self._numbers

    def value(self, position: int) -> Value:
        return float(self._numbers[position])

    @memoized(_MAX_TESTS_KEPT)
    def test(self, selector: Selector) -> Mask:
        """Marks the values that the selector accepts. Callers must not change the result."""
        return selector.accepts_each(self._numbers)


class TextColumn:
    """An immutable column of texts. Each distinct text is stored, and tested, only once."""

    def __init__(self, values: Iterable[str | None], per_gpu: bool) -> None:
        code_of: dict[str | None, int] = {}
        self._codes = np.array([code_of.setdefault(value, len(code_of)) for value in values], dtype=np.intp)
        self._distinct = list(code_of)
        self.per_gpu = per_gpu

    @memoized()
    def numbers(self) -> Numbers:
        """Returns each text as a number, or NaN where it is not one."""
        return np.array([as_number(text) for text in self._distinct], dtype=np.float64)[self._codes]

    @memoized()
    def classes(self) -> NDArray[np.intp]:
        """Numbers the texts so that those that differ only in letter case are equal. No text is -1."""
        number_of: dict[str, int] = {}
        numbers = [
            number_of.setdefault(text.casefold(), len(number_of)) if text else -1 for text in self._distinct
        ]
        return np.array(numbers, dtype=np.intp)[self._codes]

    def value(self, position: int) -> Value:
        return self._distinct[int(self._codes[position])]

    def equal_to(self, text: str) -> Mask:
        equal: Mask = self._codes == self._distinct.index(text)
        return equal

    @memoized(_MAX_TESTS_KEPT)
    def test(self, selector: Selector) -> Mask:
        """Marks the values that the selector accepts. Callers must not change the result."""
        if selector.kind is ValueKind.LITERAL:
            wanted = {str(text).casefold() for text in selector.any_of}
            passed = [text is not None and text.casefold() in wanted for text in self._distinct]
        else:
            passed = [selector.accepts(text) for text in self._distinct]
        return np.array(passed, dtype=np.bool_)[self._codes]


Column = NumberColumn | TextColumn


def column_of(kind: ValueKind, values: Iterable[Any], per_gpu: bool) -> Column:
    """Returns the values as a column of the type that suits their kind."""
    if kind.textual:
        return TextColumn(values, per_gpu)
    return NumberColumn(np.array(list(values), dtype=np.float64), per_gpu)


class GpuLayout:
    """Sums a value per GPU into a value per node.

    It reads eight booleans as one 64-bit word, which is several times as fast as `np.add.reduceat`. A node
    with more than eight GPUs takes further words, which come after those of all the nodes.
    """

    def __init__(self, starts: NDArray[np.intp]) -> None:
        """Takes each node's first slot, followed by the number of slots."""
        sizes = np.diff(starts)
        further = [
            (row, skipped)
            for row in np.flatnonzero(sizes > 8).tolist()
            for skipped in range(8, sizes[row], 8)
        ]
        self._nodes, self._sizes = len(sizes), sizes
        self._skipped = np.arange(sizes.max(initial=0))[:, None]
        self._further_rows, skipped = np.array(further, dtype=np.intp).reshape(-1, 2).T
        self._starts = np.concatenate((starts[:-1], starts[self._further_rows] + skipped))
        self._own = _FIRST_BYTES[np.concatenate((sizes, sizes[self._further_rows] - skipped)).clip(0, 8)]
        self._further_factors = _HASH_FACTOR ** skipped.astype(np.uint64)
        self._aligned = bool((sizes == 8).all())

    def count(self, marked: Mask) -> NDArray[np.int64]:
        """Returns how many of each node's GPUs are marked."""
        sums = self._words(marked) * _ONE_IN_EACH_BYTE  # the product's top byte is the sum of the bytes
        sums >>= _TOP_BYTE
        return self._summed(sums)

    def pattern(self, marked: Mask) -> NDArray[np.int64]:
        """Returns, for each node, a hash of which of its GPUs are marked."""
        words = self._words(marked) * _HASH_FACTOR
        if len(words) > self._nodes:
            words[self._nodes :] *= self._further_factors
        return self._summed(words)

    def grid(self, rows: NDArray[np.intp]) -> tuple[NDArray[np.intp], Mask]:
        """Returns a column of slots for each of these nodes, and a mask that is false for the padding."""
        own = self._skipped < self._sizes[rows]
        return (self._starts[rows] + self._skipped) * own, own

    def _summed(self, of_words: NDArray[np.uint64]) -> NDArray[np.int64]:
        sums = of_words.view(np.int64)
        if len(sums) > self._nodes:
            np.add.at(sums, self._further_rows, sums[self._nodes :].copy())
        return sums[: self._nodes]

    def _words(self, marked: Mask) -> NDArray[np.uint64]:
        if self._aligned:
            return marked.view(_WORD)
        from_each_slot: NDArray[np.uint64] = np.ndarray(
            len(marked) + 1, _WORD, marked.tobytes() + bytes(8), strides=(1,)
        )
        words: NDArray[np.uint64] = from_each_slot[self._starts] & self._own
        return words
