"""The weekly hours of a node."""

from datetime import datetime
from math import inf
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc.model.hours import Hours, parse_span

BERLIN = ZoneInfo("Europe/Berlin")


def hours(*spans):
    return Hours(tuple(map(parse_span, spans)), BERLIN)


def moment(text):
    return datetime.fromisoformat(text).replace(tzinfo=BERLIN).timestamp()


@pytest.mark.parametrize(
    "text", ["monday to FRIDAY 19-7", "Mon\u2013Fri, 19.00 - 07.00", "Mo,Tu,We,Th,Fr: 19:00-7:00"]
)
def test_hours_mean_the_same_however_they_are_typed(text):
    assert parse_span(text) == parse_span("Mon-Fri 19:00-07:00")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "cannot be read"),
        ("7pm-7am", "cannot be read"),
        ("Mun", "not a day"),
        ("9-9", "whole day"),
        ("9-25", "24:00"),
    ],
)
def test_bad_hours_are_explained(text, advice):
    with pytest.raises(ValueError, match=advice):
        parse_span(text)


def test_hours_that_touch_are_one_stretch():
    nights = hours("Mon-Fri 19:00-07:00", "Sat-Sun")
    assert nights.window(moment("2027-01-15T12:00")) == (
        moment("2027-01-15T19:00"),
        moment("2027-01-18T00:00"),
    )
    assert hours("Mon-Sun").window(moment("2027-01-15T12:00")) == (-inf, inf)


@pytest.mark.parametrize(("saturday", "length"), [("2027-03-20", 12), ("2027-03-27", 11), ("2027-10-30", 13)])
def test_a_night_follows_daylight_saving_time(saturday, length):
    opens_at, closes_at = hours("19:00-07:00").window(moment(f"{saturday}T12:00"))
    assert (opens_at, closes_at - opens_at) == (moment(f"{saturday}T19:00"), length * 3600)


@given(st.integers(1_700_000_000, 1_900_000_000))
def test_a_moment_is_in_the_hours_if_the_wall_clock_says_so(now):
    clock = datetime.fromtimestamp(now, BERLIN)
    is_open = (clock.weekday() == 5 and clock.hour >= 19) or (clock.weekday() == 6 and clock.hour < 7)
    assert (hours("Sat 19:00-07:00").window(now).opens_at <= now) == is_open
