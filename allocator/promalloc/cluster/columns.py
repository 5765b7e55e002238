"""One field's values for every node or every GPU, to be tested in one step."""

from collections.abc import Iterable
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from promalloc.model.selectors import Mask, Numbers, Selector, Value, ValueKind, as_number


class NumberColumn:
    def __init__(self, numbers: Numbers, per_gpu: bool) -> None:
        self.numbers = numbers
        self.per_gpu = per_gpu
        self._tested: dict[Selector, Mask] = {}  # only the rules test numbers, so this stays small

    @classmethod
    def of(cls, values: Iterable[float | None], per_gpu: bool) -> "NumberColumn":
        return cls(np.array(list(values), dtype=np.float64), per_gpu)

    def value(self, position: int) -> Value:
        return float(self.numbers[position])

    def test(self, selector: Selector) -> Mask:
        """Results are kept: callers must not change them."""
        if (passed := self._tested.get(selector)) is None:
            passed = self._tested[selector] = selector.accepts_each(self.numbers)
        return passed


class TextColumn:
    """Each distinct text is tested once, and results are kept: callers must not change them."""

    def __init__(self, values: Iterable[str | None], per_gpu: bool) -> None:
        code_of: dict[str | None, int] = {}
        self._codes = np.array([code_of.setdefault(value, len(code_of)) for value in values], dtype=np.intp)
        self._distinct = list(code_of)
        self.per_gpu = per_gpu
        self.test = lru_cache(maxsize=64)(self._test)

    @cached_property
    def numbers(self) -> Numbers:
        return np.array([as_number(text) for text in self._distinct], dtype=np.float64)[self._codes]

    @cached_property
    def classes(self) -> NDArray[np.intp]:
        """One number for each text, whatever its letter case, and -1 where there is none."""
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

    def _test(self, selector: Selector) -> Mask:
        if selector.kind is ValueKind.LITERAL:
            wanted = {str(text).casefold() for text in selector.any_of}
            passed = [text is not None and text.casefold() in wanted for text in self._distinct]
        else:
            passed = [selector.accepts(text) for text in self._distinct]
        return np.array(passed, dtype=np.bool_)[self._codes]


Column = NumberColumn | TextColumn
