"""Reads times as people type them, and shows times with their zone."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

import click

from promalloc.model.units import parse_duration, quoted

_MAX_LENGTH = 100
_WEEKDAY = "(?=mon|tue|wed|thu|fri|sat|sun)"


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


def shown_time(timestamp: str) -> str:
    """Formats one of the API's times on this machine's clock, with the weekday and the zone."""
    return f"{datetime.fromisoformat(timestamp).astimezone():%a %Y-%m-%d %H:%M %Z}"


def _in_words(text: str, now: datetime) -> datetime:
    """Reads a day and a time in English, as the next such moment. Refuses a date with two readings."""
    import dateparser  # it takes longer to load than most commands take to run

    settings = {"RELATIVE_BASE": now.replace(tzinfo=None), "PREFER_DATES_FROM": "future", "TIMEZONE": "UTC"}
    plain, is_year_first = re.sub(f"^(this|on) {_WEEKDAY}", "", text), re.search(r"\d{4}[-/.]\d", text)
    orders = ["YMD"] if is_year_first else ["DMY", "MDY"] if re.search(r"\d[/-]\d", text) else ["DMY"]
    readable = orders if len(text) <= _MAX_LENGTH and not text.isdecimal() else []
    parsed = (
        dateparser.parse(plain, languages=["en"], settings=settings | {"DATE_ORDER": each})
        for each in readable
    )
    found: list[datetime] = sorted(set(filter(None, parsed)))
    if not found:
        examples = "'tue 09:00', tomorrow, 'in 2h' or '2027-03-02 09:00'"
        raise click.BadParameter(f"{quoted(text)} is not a time: write one such as {examples}")
    if found[1:]:
        raise click.BadParameter(
            f"{quoted(text)} could mean {found[0]:%Y-%m-%d} or {found[1]:%Y-%m-%d}: write it that way"
        )
    # The library takes today's weekday for next week's, even if that time of day is still to come.
    today = found[0] - timedelta(days=7)
    is_today = re.match(_WEEKDAY, plain) and not today.tzinfo and today.date() == now.date()
    return (
        today if is_today and today.time() > now.time() and not re.search(r"\d[^\d:]+\d", plain) else found[0]
    )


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
