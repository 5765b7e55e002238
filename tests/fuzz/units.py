"""Sizes, durations and numbers: a value that exact fractions confirm, or a short ValueError."""

from fractions import Fraction
from itertools import groupby
from math import isclose

from promalloc.model import units
from tests.fuzz.bounded import cpu_seconds

MAX_LENGTH = 300
BYTES = {"b": 1} | {
    prefix + ending: (1024 if "i" in ending else 1000) ** power
    for power, prefix in enumerate("kmgtp", start=1)
    for ending in ("", "b", "i", "ib")
}
SECONDS = {"ms": Fraction(1, 1000), "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
WORDS = [
    *BYTES,
    *SECONDS,
    *"0.e-+: ",
    "9" * 10,
    "0" * 10,
    "1024",
    "366",
    "\N{KELVIN SIGN}",
    "\N{NO-BREAK SPACE}",
]
SEEDS = [
    b"1.5GiB",
    b"80 GB",
    b"1024PiB",
    b"1w 2d3h4min5.5s6ms",
    b"366d",
    b"1-12:30:00",
    b"0",
    b"-1.25e3",
    b".001",
]


def check(data):
    text = data.decode(errors="surrogateescape")
    with cpu_seconds(0.2):
        size, seconds, number = (
            _parsed(parse, text) for parse in (units.parse_size, units.parse_duration, units.parse_number)
        )
    if size is not None:
        assert size == int(_exactly(text, BYTES)) <= units.MAX_SIZE
        assert units.parse_size(units.exact_size(size)) == size
        assert 0.99 * size - 1 <= units.parse_size(units.format_size(size)) <= size
    if seconds is not None:
        assert isclose(seconds, _seconds(text)) and 0 <= seconds <= units.MAX_DURATION
        assert abs(units.parse_duration(units.format_duration(seconds)) - seconds) < 0.00051
    if number is not None:
        assert number == float(Fraction(text.strip()))
        if (thousandths := _parsed(units.to_thousandths, number)) is not None:
            assert float(Fraction(thousandths, 1000)) == number


def _parsed(parse, given):
    try:
        return parse(given)
    except ValueError as error:
        message = str(error)
        assert type(error) is ValueError and message.isprintable() and len(message) < 800
        assert message.startswith(units.quoted(given) if isinstance(given, str) else str(given)), message
        return None


def _seconds(text):
    if ":" not in text and "-" not in text:
        return _exactly(text, SECONDS)
    days, _, clock = text.strip().rpartition("-")
    parts = zip(clock.split(":"), (3600, 60, 1), strict=False)
    return int(days or 0) * 86400 + sum(int(part) * length for part, length in parts)


def _exactly(text, factors):
    runs = ["".join(run) for _, run in groupby("".join(text.lower().split()), str.isalpha)]
    return sum(Fraction(number) * factors[unit] for number, unit in zip(runs[::2], runs[1::2], strict=False))
