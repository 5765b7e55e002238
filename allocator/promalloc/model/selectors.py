"""Tests values for rules and requests. Text is compared without regard to letter case."""

import re
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from math import inf

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from promalloc.model.units import format_duration, format_number, format_size, parse_number

Mask = NDArray[np.bool_]
Numbers = NDArray[np.float64]  # NaN where a reading is missing
Value = str | float | None


class ValueKind(StrEnum):
    """Says how an attribute's values are written, compared and shown."""

    TEXT = "text"  # a glob; min and max read it as a number
    LITERAL = "literal"  # text with no wildcards
    MODEL = "model"  # whole words, or a glob
    NUMBER = "number"
    RATIO = "ratio"  # a number from 0 to 1
    SIZE = "size"
    DURATION = "duration"

    @property
    def textual(self) -> bool:
        return self in (ValueKind.TEXT, ValueKind.LITERAL, ValueKind.MODEL)

    def show(self, value: Value) -> str:
        if value is None or value != value:
            return "unknown"
        if isinstance(value, str):
            return value
        if self is ValueKind.SIZE:
            return format_size(value)
        return format_duration(value) if self is ValueKind.DURATION else format_number(value)


class Selector(Struct, frozen=True):
    """A test of one value: a list of allowed or forbidden values, a range, or both."""

    kind: ValueKind
    any_of: tuple[str | float, ...] = ()
    none_of: tuple[str | float, ...] = ()
    least: float = -inf
    most: float = inf
    allow_missing: bool | None = None  # None where the rules do not say, which denies it

    def accepts(self, value: Value) -> bool:
        if value is None or value != value:
            return bool(self.allow_missing)
        if self.any_of and not any(self._equals(wanted, value) for wanted in self.any_of):
            return False
        if any(self._equals(unwanted, value) for unwanted in self.none_of):
            return False
        return (self.least, self.most) == (-inf, inf) or self.least <= as_number(value) <= self.most

    def accepts_each(self, values: Numbers) -> Mask:
        """Applies `accepts` to a whole array of numbers."""
        passed = (values >= self.least) & (values <= self.most)
        if self.any_of:
            passed &= np.isin(values, self.any_of)
        if self.none_of:
            passed &= ~np.isin(values, self.none_of)
        return passed | np.isnan(values) if self.allow_missing else passed

    def describe(self) -> str:
        """Returns the test in words, such as "at least 2 and not 3"."""
        parts = []
        if self.any_of:
            parts.append(self._listed(self.any_of))
        if self.least > -inf:
            parts.append(f"at least {self.kind.show(self.least)}")
        if self.most < inf:
            parts.append(f"at most {self.kind.show(self.most)}")
        if self.none_of:
            parts.append(f"not {self._listed(self.none_of)}")
        return " and ".join(parts) or "known"

    def _listed(self, values: tuple[str | float, ...]) -> str:
        return " or ".join(map(self.kind.show, values[:5])) + (" or ..." if values[5:] else "")

    def _equals(self, pattern: str | float, value: str | float) -> bool:
        if not (isinstance(pattern, str) and isinstance(value, str)):
            return pattern == value
        pattern, value = pattern.casefold(), value.casefold()
        if pattern == value or self.kind is ValueKind.LITERAL:
            return pattern == value
        return is_model(pattern, value) if self.kind is ValueKind.MODEL else fnmatchcase(value, pattern)


def as_number(value: Value) -> float:
    """Returns the value as a number, or NaN if it is not one."""
    with suppress(ValueError):
        if value is not None:
            return parse_number(value) if isinstance(value, str) else value
    return float("nan")


# People leave these out, or add one that the driver does not print.
_BRANDS = frozenset({"nvidia", "tesla", "geforce", "rtx", "gtx"})
_WORD = re.compile(r"[^\W_]+")
# Words that people run together with a number, as in "RTX4070Ti".
_AFFIX = re.compile(r"nvidia|tesla|geforce|rtx|gtx|(?<=\d)(?:ti|super|nvl|pcie|sxm\d?|ada)")
# "80G" stands for "80GB", and "SXM" for "SXM4".
_SHORT_FORM = re.compile(r"\d+g(?=b\b)|sxm(?=\d)")
_GLOB = re.compile(r"[*?\[]")
_MIG_PROFILE = re.compile(r"\b\d+g\.\d+g")


def split_models(text: str) -> list[str]:
    """Returns the models in a list such as "A100, 4090"."""
    return [name.strip() for name in text.split(",") if name.strip()] or [text]


def is_model(wanted: str, model: str) -> bool:
    """Tells whether `model` is one of those in `wanted`. Both must be in lower case."""
    return any(
        _matches_glob(name, model) if _GLOB.search(name) else _matches_words(name, model)
        for name in split_models(wanted)
    )


@lru_cache(maxsize=4096)
def names_model(wanted: str, model: str) -> bool:
    """Does the same as `is_model`, in any letter case."""
    return is_model(wanted.casefold(), model.casefold())


def closest_model(names: Iterable[str], model: str) -> str | None:
    """Returns the name that fits a model most closely: a MIG profile, then the longest name, then a glob."""

    def closeness(name: str) -> tuple[bool, bool, int]:
        return bool(_MIG_PROFILE.search(name)), not _GLOB.search(name), len(name)

    return max((name for name in names if names_model(name, model)), key=closeness, default=None)


def _matches_glob(pattern: str, model: str) -> bool:
    # From any word on, since nobody thinks of "NVIDIA" when they write "A100*".
    tails = [model[word.start() :] for word in _WORD.finditer(model)]
    return any(fnmatchcase(tail, pattern) or fnmatchcase(_run_together(tail), pattern) for tail in tails)


def _matches_words(name: str, model: str) -> bool:
    """Tells whether `name` is made of whole words of `model`, in any order and with any separators.

    Whole words keep an A10 apart from an A100 and an A10G.
    """
    if any(profile not in model for profile in _MIG_PROFILE.findall(name)):
        return False  # the size in "3g.40gb" is the slice's, and must not match its GPU's
    words = {*_WORD.findall(_AFFIX.sub(r" \g<0> ", model)), *_SHORT_FORM.findall(model)}
    if re.search(r"\d", name):
        words |= _BRANDS
    letters, ends = _run_together(name), {0}
    for start in range(len(letters)):
        if start in ends:
            ends.update(start + len(word) for word in words if letters.startswith(word, start))
    return bool(letters) and len(letters) in ends


def _run_together(text: str) -> str:
    return "".join(_WORD.findall(text))
