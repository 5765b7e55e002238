import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc.model import units
from promalloc.model.units import GIB, MAX_DURATION, MAX_SIZE, parse_duration, parse_number, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "80GB", 80 * 10**9),
        (parse_size, "80Gi", 80 * GIB),
        (parse_size, " 1.5 gib ", 3 * GIB // 2),
        (parse_size, "4.35kB", 4350),
        (parse_size, "512M", 512 * 10**6),
        (parse_size, "7B", 7),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "5 min", 300),
        (parse_duration, "1w 1D", 8 * 86400),
        (parse_duration, "1.5s250ms", 1.75),
        (parse_duration, "0", 0),
        (parse_duration, "2:00:00", 7200),
        (parse_duration, "48:00:30", 48 * 3600 + 30),
        (parse_duration, "1-12", 36 * 3600),
        (parse_duration, "1-12:30", 36 * 3600 + 1800),
        (parse_duration, "1-12:00:05", 36 * 3600 + 5),
        (parse_number, "-.5", -0.5),
        (parse_number, "1e3", 1000),
        (parse_number, "\x1c2\x1f", 2),  # spaces to strip(), though not to float()
    ],
)
def test_values_as_people_write_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_size, text) for text in ("", "80", "1,5GB", "-1GB", "1e3GB", "GB", "5iB", "1025PiB")),
        *(
            (parse_duration, text)
            for text in ("", "30", "1:30", "-1s", "1h30", "1y", "367d", "1:2:3:4", "1-", "367-0")
        ),
        *((parse_number, text) for text in ("", "nan", "inf", "1,5", "1_000", "0x10", "1e999", "true")),
    ],
)
def test_doubtful_values_are_refused_by_name(parse, text):
    with pytest.raises(ValueError, match=f"^'{text}' is "):
        parse(text)


@given(st.text() | st.text("0123456789.eE-+ kmgibshd"))
def test_any_text_gives_a_value_in_range_or_a_short_message(text):
    for parse, least, most in (
        (parse_size, 0, MAX_SIZE),
        (parse_duration, 0, MAX_DURATION),
        (parse_number, -1e120, 1e120),
    ):
        try:
            assert least <= parse(text) <= most
        except ValueError as error:
            assert str(error).isprintable() and len(str(error)) < 700


@given(st.builds(lambda size, shift: size >> shift, st.integers(0, MAX_SIZE), st.integers(0, 60)))
def test_a_size_reads_back_exactly_or_a_little_less(size):
    assert parse_size(units.exact_size(size)) == size
    assert 0.99 * size - 1 <= parse_size(units.format_size(size)) <= size


@given(st.integers(0, MAX_DURATION * 1000))
def test_a_duration_reads_back(milliseconds):
    assert parse_duration(units.format_duration(milliseconds / 1000)) == milliseconds / 1000


@given(st.integers(0, 10**8))
def test_thousandths_are_exact(thousandths):
    assert units.to_thousandths(units.from_thousandths(thousandths)) == thousandths


def test_large_numbers_are_written_out():
    assert units.counted(1_000_000, "core") == "1000000 cores"
    assert units.format_size(MAX_SIZE) == "1048576TiB"
