import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from promalloc.telemetry.prometheus_api import read_reply
from promalloc.telemetry.scrape import number
from promalloc.telemetry.source import TelemetryError

FIELDS = ["status", "data", "resultType", "result", "metric", "value", "values", "warnings", "error"]
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["success", "vector", "matrix", "1", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=8,
)
POINTS = st.lists(st.tuples(st.integers(0, 2**41).map(lambda ms: ms / 1000), st.floats()), max_size=3)
SERIES = st.lists(st.tuples(st.dictionaries(st.text(max_size=5), st.text(max_size=5)), POINTS), max_size=3)


def reply(result):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}}).encode()


def matrix(series):
    def text(value):
        return repr(value).replace("nan", "NaN").replace("inf", "Inf" if value < 0 else "+Inf")

    return reply([{"metric": labels, "values": [[at, text(v)] for at, v in each]} for labels, each in series])


def outcome(status, body):
    with suppress(TelemetryError):
        return list(read_reply(status, body))
    return None


@given(SERIES)
def test_labels_times_and_values_come_through_exactly(series):
    read = [
        (s.metric, [(at, number(text)) for at, text in s.values]) for s in read_reply(200, matrix(series))
    ]
    assert repr(read) == repr(series)  # NaN equals NaN only as text


@given(SERIES, st.integers(0, 400))
def test_a_reply_that_is_cut_short_is_an_error(series, length):
    assert outcome(200, matrix(series)[:-1][:length]) is None


@given(SERIES, st.integers(201, 599))
def test_only_status_200_gives_series(series, status):
    assert outcome(status, matrix(series)) is None


@given(st.binary(max_size=40) | JSON.map(lambda each: json.dumps(each).encode()) | JSON.map(reply))
def test_any_body_gives_labelled_series_or_a_telemetry_error(body):
    assert all(isinstance(series.metric, dict) for series in outcome(200, body) or [])


def test_deep_nesting_is_an_error():
    assert outcome(200, b'{"status":"success","other":' + b"[" * 100_000) is None
