"""Times as people type them."""

from datetime import datetime
from zoneinfo import ZoneInfo

import click
import pytest

from promalloc.cli.times import parse_time

NOW = datetime(
    2027, 3, 26, 10, 30, tzinfo=ZoneInfo("Europe/Berlin")
)  # the Friday before the clocks go forward


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("tue 09:00", "2027-03-30T09:00+02:00"),
        ("  TUESDAY   9am ", "2027-03-30T09:00+02:00"),
        ("friday 5pm", "2027-03-26T17:00+01:00"),
        ("fri 08:00", "2027-04-02T08:00+02:00"),
        ("fri 17:00 UTC", "2027-03-26T17:00+00:00"),
        ("on thurs, at 9:15pm", "2027-04-01T21:15+02:00"),
        ("monday", "2027-03-29T00:00+02:00"),
        ("14:30", "2027-03-26T14:30+01:00"),
        ("09:00", "2027-03-27T09:00+01:00"),
        ("tomorrow", "2027-03-27T10:30+01:00"),
        ("tomorrow 08:00", "2027-03-27T08:00+01:00"),
        ("2027-04-02 09:00", "2027-04-02T09:00+02:00"),
        ("2027/04/02", "2027-04-02T00:00+02:00"),
        ("2 April 2027 9am", "2027-04-02T09:00+02:00"),
        ("2.4.2027 09:00", "2027-04-02T09:00+02:00"),
        ("30/03/2027", "2027-03-30T00:00+02:00"),
        ("now", "2027-03-26T10:30+01:00"),
        ("in 2h", "2027-03-26T12:30+01:00"),
        ("in 48h", "2027-03-28T11:30+02:00"),
        ("in 48 hours", "2027-03-28T11:30+02:00"),
        ("2027-04-02T09:00+09:00", "2027-04-02T09:00+09:00"),
        ("2027-04-02 09:00 UTC", "2027-04-02T09:00+00:00"),
    ],
)
def test_a_time_means_what_its_writer_meant(text, meant):
    assert parse_time(text, NOW).timestamp() == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("04/05/2027", "could mean 2027-04-05 or 2027-05-04"),
        ("2027-03-28 02:30", "the clocks skip"),
        ("sun 02:30", "the clocks skip"),
        ("2027-10-31 02:30", "write 2027-10-31T02:30.02:00 or 2027-10-31T02:30.01:00"),
        ("soonish", "is not a time"),
        ("tue 9", "is not a time"),
        ("tomorrow 8", "is not a time"),
        ("month", "is not a time"),
        ("25:00", "is not a time"),
        ("9", "is not a time"),
        ("", "is not a time"),
        ("tue " * 1000, "is not a time"),
    ],
)
def test_a_time_with_no_single_meaning_is_refused(text, advice):
    with pytest.raises(click.BadParameter, match=advice):
        parse_time(text, NOW)


def test_a_time_that_has_passed_on_a_years_last_day_is_the_next_days():
    assert parse_time("01:00", NOW.replace(month=12, day=31)).isoformat() == "2028-01-01T01:00:00+01:00"
