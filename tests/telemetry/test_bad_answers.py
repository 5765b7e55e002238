"""A bad or incomplete answer is ignored: the last good reading stays until it is stale."""

import time

import pytest

from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient
from tests.support.cluster import node
from tests.support.waiting import wait_until
from tests.telemetry.nodes import scraped
from tests.telemetry.proxy import Query, error, with_series, with_values
from tests.telemetry.reader import rules_for


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    jobs = {"promalloc": [node("a", 2)], "many": [node(f"n{number}") for number in range(10)]}
    with scraped(tmp_path_factory.mktemp("prometheus"), jobs) as server:
        yield server


@pytest.fixture
def reader(proxy, make_reader):
    reader = make_reader(proxy.url)
    reader.until(lambda: reader.gpus("a") == ["free", "free"])
    return reader


def with_fields(**fields):
    return lambda query: (200, query.forward()[1] | fields)


def without(prefix):
    return with_series(lambda result: [s for s in result if not s["metric"]["__name__"].startswith(prefix)])


BAD_ANSWERS = {
    "500": (lambda _: error(500, "out of memory"), "answered 500: out of memory"),
    "503 as text": (lambda _: (503, b"Service Unavailable"), "starting or overloaded"),
    "422": (lambda _: error(422, "query timed out"), "answered 422: query timed out"),
    "login page": (lambda _: (200, b"<html>Sign in</html>"), "not with a query result"),
    "cut short": (lambda _: (200, b'{"status":"success","data":{"resu'), "not with a query result"),
    "redirect": (lambda _: (302, b""), "scheme and path prefix"),
    "empty": (with_series(lambda _: []), "telemetry.selector"),
    "warnings": (with_fields(warnings=["a store is away"]), "partial answer: a store is away"),
    "warnings beside a hint": (
        with_fields(warnings=["PromQL info: metric might not be a counter", "remote read failed"]),
        "partial answer: remote read failed",
    ),
    "isPartial": (with_fields(isPartial=True), "partial answer"),
    "all NaN": (with_values("NaN"), "a is stale"),
    "readings NaN": (with_values("NaN", "promalloc_"), "a is stale"),
    "memory +Inf": (
        with_values("+Inf", "promalloc_memory_available"),
        "no usable promalloc_memory_available",
    ),
    "only up": (without("promalloc_"), "none of the exporter's series"),
}


@pytest.mark.parametrize(("answer", "cause"), BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_grants_stop_once_the_last_good_reading_is_too_old(prometheus, reader, proxy, answer, cause):
    last_good = reader.sampled_at("a")
    prometheus.wait_for(f'timestamp(promalloc_node_info{{node="a"}}) > {time.time()}')
    proxy.answer = answer
    reader.skew += 46
    reader.until(lambda: cause in reader.readiness().get("detail", ""))
    assert reader.sampled_at("a") == last_good
    assert reader.dry_run(gpus=1)["code"] == "telemetry_stale"

    proxy.answer = Query.forward
    reader.until(lambda: "members" in reader.dry_run(gpus=2))


def test_a_failed_read_is_only_a_warning_while_the_last_reading_is_fresh(reader, proxy):
    proxy.answer = lambda _: error(500, "out of memory")
    reader.refresh()
    assert "out of memory" in reader.readiness()["warnings"][0]
    assert "members" in reader.dry_run(gpus=2)


def test_a_scrape_that_arrives_in_pieces_does_not_remove_gpus(reader, proxy):
    seen_at = reader.sampled_at("a")
    for missing in ("promalloc_", "promalloc_gpu_", "promalloc_gpu_info"):
        proxy.answer = without(missing)
        proxy.queries.clear()
        reader.until(lambda: any(query.is_for_readings for query in proxy.queries))
        assert (reader.sampled_at("a"), len(reader.gpus("a"))) == (seen_at, 2), missing


def test_a_service_that_forbids_a_pattern_on_the_name_is_asked_name_by_name(proxy, make_reader):
    def patterns():
        return sum("__name__=~" in query.text for query in proxy.queries)

    proxy.answer = lambda query: error(400, "unsupported") if "__name__=~" in query.text else query.forward()
    reader = make_reader(proxy.url)
    reader.until_states(a="ready")
    reader.until_newer_scrape("a")
    assert (reader.gpus("a"), patterns()) == (["free", "free"], 1)

    reader.skew += 601  # the refusal may have been a passing timeout
    reader.until(lambda: patterns() == 2)


def test_a_server_with_a_small_sample_limit_is_asked_name_by_name(tmp_path, make_reader):
    options = {"flags": ["--query.max-samples=100"], "scrape_interval": 1}
    with scraped(tmp_path / "prometheus", {"promalloc": [node("a", 16)]}, **options) as limited:
        with pytest.raises(AssertionError, match="too many samples"):
            limited.query('{__name__=~"promalloc_.+"}[5s]')
        reader = make_reader(limited.url)
        reader.until_states(a="ready")
    assert reader.gpus("a") == ["free"] * 16


def test_a_selector_that_prometheus_rejects_is_named(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for(selector='job=~"a{2000}"'))
    reader.refresh()
    assert "answered 400: invalid parameter" in reader.readiness()["detail"]


def test_a_long_history_of_up_is_read_in_slices_and_shows_every_outage(proxy, make_reader, monkeypatch):
    def with_one_failed_scrape(query):
        status, reply = query.forward()
        for series in reply["data"]["result"] if query.text.startswith("up") else ():
            for point in series.get("values", ()):
                point[1] = "0" if point[0] == failed_at else point[1]
        return status, reply

    history = PrometheusClient(PrometheusAccess(proxy.url)).query
    stamps = wait_until(lambda: next(history('up{job="promalloc"}[1h]')).values[1:-6])
    failed_at, proxy.answer = stamps[-1][0], with_one_failed_scrape
    monkeypatch.setattr("promalloc.telemetry.prometheus._LIVENESS_PER_QUERY", 2)
    monkeypatch.setattr("promalloc.telemetry.prometheus._LOOKBACK", 20)
    proxy.queries.clear()
    reader = make_reader(proxy.url, rules_for(steady_for="30s"))
    reader.refresh()
    assert [query.text for query in proxy.queries[1:16]] == ['up{job="promalloc"}[3s]'] * 15
    reader.until_states(a="flapping")


def test_queries_ask_for_whole_uncached_answers_and_name_no_node(proxy, make_reader):
    reader = make_reader(proxy.url, rules_for("many"))
    reader.until(lambda: list(reader.states().values()) == ["ready"] * 10)
    assert {(query.form["nocache"], query.form["partial_response"]) for query in proxy.queries} == {
        ("1", "false")
    }
    assert not [query.text for query in proxy.queries if "127.0.0.1" in query.text or "n9" in query.text]


def test_a_read_that_crashes_shows_in_readiness(reader, monkeypatch):
    monkeypatch.setattr(reader.service.refresher.source, "read", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reader.refresh()
    assert "see the allocator's log" in reader.readiness()["warnings"][0]
