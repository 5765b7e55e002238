"""Counts the marked cards of every node, eight at a time. A sum per node takes ten times as long."""

import numpy as np
from numpy.typing import NDArray

from promalloc.core.selectors import Mask

_WORD = np.dtype("<u8")  # eight marks, a byte each
_ONE_IN_EACH_BYTE = np.uint64(0x0101010101010101)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], dtype=_WORD)
_TOP_BYTE = np.uint64(56)


class CardCounter:
    def __init__(self, starts: NDArray[np.intp]) -> None:
        """`starts` has each node's first slot, and then the number of slots."""
        sizes = np.diff(starts)
        further = [
            (row, skipped)
            for row in np.flatnonzero(sizes > 8).tolist()
            for skipped in range(8, sizes[row], 8)
        ]
        self._nodes = len(sizes)
        self._further_rows, skipped = np.array(further, dtype=np.intp).reshape(-1, 2).T
        self._starts = np.concatenate((starts[:-1], starts[self._further_rows] + skipped))
        self._own = _FIRST_BYTES[np.concatenate((sizes, sizes[self._further_rows] - skipped)).clip(0, 8)]
        self._aligned = bool((sizes == 8).all())

    def count(self, cards: Mask) -> NDArray[np.int64]:
        # The product's top byte is the sum of a word's bytes.
        sums = self._words(cards) * _ONE_IN_EACH_BYTE
        sums >>= _TOP_BYTE
        counts = sums.view(np.int64)
        if len(counts) > self._nodes:
            np.add.at(counts, self._further_rows, counts[self._nodes :].copy())
        return counts[: self._nodes]

    def _words(self, cards: Mask) -> NDArray[np.uint64]:
        if self._aligned:
            return cards.view(_WORD)
        from_each_slot: NDArray[np.uint64] = np.ndarray(
            len(cards) + 1, _WORD, cards.tobytes() + bytes(8), strides=(1,)
        )
        return from_each_slot[self._starts] & self._own
