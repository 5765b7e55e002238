"""Parses and formats sizes, durations and thousandths. Parsers raise a ValueError that says what to write."""

import re
from decimal import Decimal
from functools import lru_cache

MILLI = 1000  # GPUs and cores are counted in exact thousandths
MIB = 2**20
GIB = 2**30
MAX_SIZE = 2**60
MAX_DURATION = 366 * 86400

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:b|([kmgtp])(i?)b?)")
_SECONDS: dict[str, Decimal | int]
_SECONDS = {"ms": Decimal("0.001"), "min": 60, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(rf"({_NUMBER})\s*({'|'.join(_SECONDS)})\s*")
_DURATION = re.compile(rf"(?:{_SPAN.pattern}){{1,6}}")
# Slurm's forms that are unambiguous: DAYS-HOURS[:MINUTES[:SECONDS]] and HOURS:MINUTES:SECONDS.
_CLOCK = re.compile(r"(?:([0-9]{1,9})-|(?=.*:.*:))([0-9]{1,9})(?::([0-9]{1,2})(?::([0-9]{1,2}))?)?")


def quoted(text: str) -> str:
    """Returns a user's text in quotes for a message, escaped and cut to a safe length."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def printable(value: object) -> str:
    """Returns a user's text on one line, with control characters escaped."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))


@lru_cache(maxsize=64)
def parse_size(text: str) -> int:
    """Returns the bytes in a size such as 1.5GiB or 80GB."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"{quoted(text)} is not a size: write a number and a unit, such as 1.5GiB or 80GB")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if size > MAX_SIZE:
        raise ValueError(f"{quoted(text)} is too large: the limit is 1024PiB")
    return size


def parse_duration(text: str) -> float:
    """Returns the seconds in a duration such as 1h30m, or in a Slurm time such as 1-12:00:00."""
    clean = text.strip().lower()
    if clock := _CLOCK.fullmatch(clean):
        spans = list(zip(clock.groups("0"), "dhms", strict=True))
    elif clean == "0" or _DURATION.fullmatch(clean):
        spans = _SPAN.findall(clean)
    else:
        raise ValueError(f"{quoted(text)} is not a duration: {_duration_advice(clean)}")
    seconds = sum(Decimal(number) * _SECONDS[unit] for number, unit in spans)
    if seconds > MAX_DURATION:
        raise ValueError(f"{quoted(text)} is too long: the limit is 366d")
    return float(seconds)


def _duration_advice(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,9}", text):
        return f"it could mean minutes, as in Slurm, or seconds. Write {text}m or {text}s"
    if pair := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,2})", text):
        first, second = map(int, pair.groups())
        minutes, hours = (
            f"{first}{units[0]}" + (f"{second}{units[1]}" if second else "") for units in ("ms", "hm")
        )
        return f"it could be minutes:seconds, as in Slurm, or hours:minutes. Write {minutes} or {hours}"
    return "write a number and a unit, such as 30s, 10m or 1h30m, or a time such as 2:00:00 or 1-12:00:00"


def parse_number(text: str) -> float:
    if not re.fullmatch(rf"[-+]?{_NUMBER}(?:[eE][-+]?[0-9]{{1,2}})?", text.strip()):
        raise ValueError(f"{quoted(text)} is not a number: write one such as 2 or 0.5")
    return float(text.strip())


def to_thousandths(amount: float) -> int:
    """Converts an amount with at most three decimals to exact thousandths."""
    if 0 <= amount < 2**53 and amount % 1 == 0:
        return int(amount) * MILLI
    exact = Decimal(repr(amount)) * MILLI
    if amount < 0 or exact != exact.to_integral_value():
        raise ValueError(f"{amount} must be 0 or more, with at most three decimals")
    return int(exact)


def to_gpu_thousandths(amount: float) -> int:
    """Converts a whole number of GPUs, or a share of one, to thousandths."""
    thousandths = to_thousandths(amount)
    if thousandths > MILLI and thousandths % MILLI:
        raise ValueError(f"{amount} is neither a whole number of GPUs nor a share of one below 1")
    return thousandths


def from_thousandths(thousandths: int) -> float:
    """Converts thousandths to a number. A whole number is an int, so that JSON shows 8 and not 8.0."""
    return thousandths / MILLI if thousandths % MILLI else thousandths // MILLI


def format_number(number: float) -> str:
    """Formats a number with 12 digits, which is enough for bytes and hides floating-point noise."""
    return f"{number:.12g}"


def format_size(size: float) -> str:
    """Formats a size for people. It rounds down, so that a shortfall never looks like enough."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{format_number(int(size) * 100 // 2**power / 100)}{unit}"
    return f"{int(size)}B"


def exact_size(size: int) -> str:
    """Returns the shortest text that parses back to exactly this size."""
    units = {"GiB": GIB, "MiB": MIB, "GB": 10**9, "MB": 10**6, "B": 1}
    return min((f"{size // factor}{unit}" for unit, factor in units.items() if size % factor == 0), key=len)


def format_duration(seconds: float) -> str:
    parts, rest = [], round(seconds * 1000)
    for unit, length in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)):
        count, rest = divmod(rest, length)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def rough_duration(seconds: float) -> str:
    """Formats a duration in at most two units. It rounds down, so that a job of that length still fits."""
    step = 1 if seconds < 3600 else 60 if seconds < 86400 else 3600
    return format_duration(max(0, seconds) // step * step)


def counted(count: float, noun: str) -> str:
    """Returns a count with its noun, such as "1 node" or "2 nodes"."""
    return f"{format_number(count)} {noun}{'' if count == 1 else 's'}"
