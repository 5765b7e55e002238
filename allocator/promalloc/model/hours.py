"""Parses the weekly hours at which a node is available, and says when they next begin and end."""

import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta, tzinfo
from functools import lru_cache
from math import inf
from typing import NamedTuple

from promalloc.model.units import quoted

_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_PER_DAY = 24 * 60
_CLOCK = r"([0-9]{1,2})(?:[:.]([0-9]{2}))?"
_SPAN = re.compile(rf"([a-z ,.-]*?)[ ,:]*(?:{_CLOCK} ?- ?{_CLOCK})?")
_ADVICE = "write days, times or both, such as Mon-Fri 19:00-07:00 or Sat-Sun"
_DAYS_LOOKED_AT = range(-8, 16)


class WeeklySpan(NamedTuple):
    """A time that begins on each of these days. It may run past midnight."""

    days: frozenset[int]  # Monday is 0
    first_minute: int
    minutes: int


class Window(NamedTuple):
    opens_at: float
    closes_at: float


class Hours(NamedTuple):
    """Weekly hours by the wall clock of a time zone, so they move with daylight saving time."""

    spans: tuple[WeeklySpan, ...]
    zone: tzinfo

    def window(self, moment: float) -> Window:
        """Returns the stretch of available time that `moment` is in, or else the next one."""
        return next(each for each in _windows(self, int(moment // 86400)) if moment < each.closes_at)

    def longest(self, moment: float) -> float:
        """Returns the seconds in the longest stretch of the weeks around `moment`."""
        return max(each.closes_at - each.opens_at for each in _windows(self, int(moment // 86400)))


def parse_span(text: str) -> WeeklySpan:
    """Parses text such as `Mon-Fri 19:00-07:00`. Raises ValueError with what to write."""
    match = _SPAN.fullmatch(re.sub(r"\s+to\s+|[\u2010-\u2015]", "-", " ".join(text.casefold().split())))
    if not match or not (match[1] or match[2]):
        raise ValueError(f"{quoted(text)} cannot be read: {_ADVICE}")
    days = frozenset(_days(match[1] or "mon-sun"))
    if not match[2]:
        return WeeklySpan(days, 0, _MINUTES_PER_DAY)
    first, last = (_minute(match[at], match[at + 1] or "0") for at in (2, 4))
    if first == last:
        raise ValueError(f"{quoted(text)} begins when it ends: for a whole day, leave the times out")
    return WeeklySpan(days, first, (last - first) % _MINUTES_PER_DAY or _MINUTES_PER_DAY)


def _days(text: str) -> Iterator[int]:
    for piece in re.split("[, ]+", re.sub(" ?- ?", "-", text.replace(".", ""))):
        first, _, last = piece.partition("-")
        start = _day(first)
        yield from (day % 7 for day in range(start, start + (_day(last or first) - start) % 7 + 1))


def _day(word: str) -> int:
    for number, name in enumerate(_DAY_NAMES):
        if len(word) >= 2 and name.startswith(word):
            return number
    raise ValueError(f"{quoted(word)} is not a day: {_ADVICE}")


def _minute(hours: str, minutes: str) -> int:
    if int(minutes) > 59 or (minute := 60 * int(hours) + int(minutes)) > _MINUTES_PER_DAY:
        raise ValueError(f"{hours}:{minutes:0>2} is not a time of day: write one from 00:00 to 24:00")
    return minute


@lru_cache(maxsize=256)
def _windows(hours: Hours, day_number: int) -> list[Window]:
    """Returns the stretches around a day in order. Those that touch are joined."""
    today, spans = datetime.fromtimestamp(day_number * 86400, hours.zone).date(), []
    for day in (today + timedelta(days) for days in _DAYS_LOOKED_AT):
        for span in hours.spans:
            if day.weekday() in span.days:
                opens = datetime.combine(day, time(), hours.zone) + timedelta(minutes=span.first_minute)
                spans.append(Window(opens.timestamp(), (opens + timedelta(minutes=span.minutes)).timestamp()))
    joined: list[Window] = []
    for each in sorted(spans):
        if joined and each.opens_at <= joined[-1].closes_at:
            joined[-1] = Window(joined[-1].opens_at, max(each.closes_at, joined[-1].closes_at))
        else:
            joined.append(each)
    return [Window(-inf, inf)] if len(joined) == 1 else joined
