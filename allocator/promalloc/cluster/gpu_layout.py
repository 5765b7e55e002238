"""Looks at the GPUs of many nodes at once. NumPy's own sum for each node takes several times as long."""

import numpy as np
from numpy.typing import NDArray

from promalloc.model.selectors import Mask

_WORD = np.dtype("<u8")  # eight marks, a byte each
_ONE_IN_EACH_BYTE = np.uint64(0x0101010101010101)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=_WORD)
_TOP_BYTE = np.uint64(56)
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


class GpuLayout:
    def __init__(self, starts: NDArray[np.intp]) -> None:
        """`starts` has each node's first slot, and then the number of slots."""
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
        self._further_factors = _SCRAMBLE ** skipped.astype(np.uint64)
        self._aligned = bool((sizes == 8).all())

    def count(self, cards: Mask) -> NDArray[np.int64]:
        """How many of each node's GPUs are marked."""
        sums = self._words(cards) * _ONE_IN_EACH_BYTE  # the product's top byte is the sum of the bytes
        sums >>= _TOP_BYTE
        return self._summed(sums)

    def pattern(self, cards: Mask) -> NDArray[np.int64]:
        """A hash for each node of which of its GPUs are marked."""
        words = self._words(cards) * _SCRAMBLE
        if len(words) > self._nodes:
            words[self._nodes :] *= self._further_factors
        return self._summed(words)

    def grid(self, rows: NDArray[np.intp]) -> tuple[NDArray[np.intp], Mask]:
        """A column of slots for each of these nodes, and which slots are its own and no padding."""
        own = self._skipped < self._sizes[rows]
        return (self._starts[rows] + self._skipped) * own, own

    def _summed(self, of_words: NDArray[np.uint64]) -> NDArray[np.int64]:
        sums = of_words.view(np.int64)
        if len(sums) > self._nodes:
            np.add.at(sums, self._further_rows, sums[self._nodes :].copy())
        return sums[: self._nodes]

    def _words(self, cards: Mask) -> NDArray[np.uint64]:
        if self._aligned:
            return cards.view(_WORD)
        from_each_slot: NDArray[np.uint64] = np.ndarray(
            len(cards) + 1, _WORD, cards.tobytes() + bytes(8), strides=(1,)
        )
        words: NDArray[np.uint64] = from_each_slot[self._starts] & self._own
        return words
