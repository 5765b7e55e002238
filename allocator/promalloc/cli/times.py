"""Reads times as people type them, and shows times with their zone."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

import click

from promalloc.model.units import parse_duration, quoted

_MAX_LENGTH = 100
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WEEKDAY = "(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_TIME_OF_DAY = (
    r"(?:\d{1,2}(?::\d\d){1,2}(?: ?[ap]m)?|\d{1,2} ?[ap]m|noon|midnight)(?: ?[a-z]{1,5}| ?[+-][\d:]+)?"
)
_WEEKLY = re.compile(rf"(?:(?:this |on )?({_WEEKDAY})[.,]* ?)?(?:at )?({_TIME_OF_DAY})?")
_BARE_HOUR = re.compile(rf"(?:(?:this |on )?(?:{_WEEKDAY}|today|tomorrow)[.,]* (?:at )?)?\d+(?:\.\d+)?")


def parse_time(text: str, now: datetime | None = None) -> datetime:
    """Returns the moment that the text names. With no zone it is on the clock of `now`, or our own."""
    from tzlocal import get_localzone  # most commands read no time, and must start fast

    now, text = now or datetime.now(get_localzone()), " ".join(text.lower().split())
    if ahead := re.fullmatch(r"(?:in |(?:now ?)?\+ ?)(.*)", text):
        # A length of time is real time, even across a change of the clocks.
        with suppress(ValueError):
            return now.astimezone(UTC) + timedelta(seconds=parse_duration(ahead[1]))
        if re.search("hour|min|sec", text):
            return _in_words(text, now.astimezone(UTC)).replace(tzinfo=UTC)
    with suppress(ValueError):
        return _on_the_clock(datetime.fromisoformat(text.upper()), now.tzinfo)
    return _on_the_clock(_in_words(text, now), now.tzinfo)


def parse_past_time(text: str) -> datetime:
    """Reads a time that has passed. A duration such as 2d means that long ago."""
    with suppress(ValueError):
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text.lower().removesuffix("ago")))
    moment = parse_time(text)
    if moment > datetime.now(UTC) and not re.search(r"\d{4}", text):
        raise click.BadParameter(
            f"{quoted(text)} reads as {moment:%Y-%m-%d %H:%M}: write a date, or an age such as 2d"
        )
    return moment


def parse_future_time(text: str) -> datetime:
    """Reads a time that is to come, in UTC and whole seconds. A duration such as 90d counts from now."""
    now, moment = datetime.now(UTC), None
    with suppress(ValueError):
        moment = now + timedelta(seconds=parse_duration(text))
    if not now < (moment := moment or parse_time(text)) < now + timedelta(days=36525):
        raise click.BadParameter(
            f"{quoted(text)} is not in the next 100 years: give a later time, such as 90d"
        )
    return moment.astimezone(UTC).replace(microsecond=0)


def shown_time(timestamp: str) -> str:
    """Formats one of the API's times on this machine's clock, with the weekday and the zone."""
    return f"{datetime.fromisoformat(timestamp).astimezone():%a %Y-%m-%d %H:%M %Z}"


def _in_words(text: str, now: datetime) -> datetime:
    """Parses a time in English. One that recurs, such as "fri 20:00", means its next occurrence."""
    found = _WEEKLY.fullmatch(text)
    if not (found and any(found.groups())):
        return _parsed(text, now)
    # The library gets the next such day wrong at a month's end, and on that weekday itself.
    days = (now + timedelta(days=ahead) for ahead in range(8))
    named = (day for day in days if _WEEKDAYS[day.weekday()].startswith(found[1] or ""))
    moments = (_parsed(f"{day:%Y-%m-%d} {found[2] or '00:00'}", now, text) for day in named)
    coming = (each for each in moments if each.replace(tzinfo=each.tzinfo or now.tzinfo) > now)
    return next(coming, None) or _parsed("", now, text)


def _parsed(text: str, now: datetime, typed: str | None = None) -> datetime:
    """Has the library read a time. Refuses a date with two readings, and an hour that it would skip."""
    import dateparser  # it takes longer to load than most commands take to run

    settings = {"RELATIVE_BASE": now.replace(tzinfo=None), "PREFER_DATES_FROM": "future", "TIMEZONE": "UTC"}
    is_year_first = re.search(r"\d{4}[-/.]\d", text)
    orders = ["YMD"] if is_year_first else ["DMY", "MDY"] if re.search(r"\d[/-]\d", text) else ["DMY"]
    readable = orders if len(text) <= _MAX_LENGTH and not _BARE_HOUR.fullmatch(text) else []
    parsed = (
        dateparser.parse(text, languages=["en"], settings=settings | {"DATE_ORDER": each})
        for each in readable
    )
    found: list[datetime] = sorted(set(filter(None, parsed)))
    if not found:
        examples = "'tue 09:00', tomorrow, 'in 2h' or '2027-03-02 09:00'"
        raise click.BadParameter(f"{quoted(typed or text)} is not a time: write one such as {examples}")
    if found[1:]:
        raise click.BadParameter(
            f"{quoted(text)} could mean {found[0]:%Y-%m-%d} or {found[1]:%Y-%m-%d}: write it that way"
        )
    return found[0]


def _on_the_clock(moment: datetime, zone: tzinfo | None) -> datetime:
    """Gives a time its zone. Refuses one that a change of daylight saving time skips or repeats."""
    if moment.tzinfo:
        return moment
    first, second = moment.replace(tzinfo=zone, fold=0), moment.replace(tzinfo=zone, fold=1)
    if first.timestamp() > second.timestamp():
        raise click.BadParameter(f"the clocks skip {moment:%Y-%m-%d %H:%M} in {zone}: choose another time")
    if first.timestamp() < second.timestamp():
        either = " or ".join(each.isoformat(timespec="minutes") for each in (first, second))
        raise click.BadParameter(f"{moment:%H:%M} comes twice on that day in {zone}: write {either}")
    return first
