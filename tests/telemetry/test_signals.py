"""Signals and the shipped examples, on a real Prometheus that holds twenty minutes of made-up history."""

import subprocess
import time

import pytest

from promalloc.model.units import GIB
from tests.support.cluster import indices, node, nodes_of
from tests.support.prometheus import PROGRAM
from tests.support.tools import REPOSITORY, tool
from tests.telemetry.nodes import scraped
from tests.telemetry.proxy import Query, error
from tests.telemetry.reader import rules_for

NODES = {"a": node("a", 5), "b": node("b"), "c": node("c")}


def history():
    """Yields each series with a function from minutes ago to its value. GPU 4 has no history."""
    gpu = '{{job="promalloc",instance="a:10835",uuid="GPU-a-{}"}}'.format
    for index, busy_at in enumerate([None, 15, 5, None]):
        yield f"promalloc_gpu_memory_used_bytes{gpu(index)}", lambda ago, at=busy_at: 40 * GIB * (ago == at)
    yield f"promalloc_gpu_utilization_ratio{gpu(3)}", lambda ago: 0.9 * (ago == 5)
    yield 'up{job="promalloc",instance="a:10835"}', lambda ago: ago % 2
    yield 'up{job="promalloc",instance="b:10835"}', lambda _: 1
    yield 'up{job="promalloc",instance="c:10835"}', lambda ago: int(not 5 < ago < 16 or ago % 2 == 1)
    yield 'node_cooling{job="node",instance="b:9100"}', lambda _: 7


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    directory, now = tmp_path_factory.mktemp("prometheus"), int(time.time())
    lines = [f"{name} {value(ago)} {now - 60 * ago}" for name, value in history() for ago in range(20, 0, -1)]
    (directory / "history.txt").write_text("\n".join([*lines, "# EOF\n"]))
    backfill = [tool("promtool"), "tsdb", "create-blocks-from", "openmetrics", "history.txt", "data"]
    subprocess.run(backfill, cwd=directory, check=True, capture_output=True)
    fleet = [(machine, {"instance": f"{name}:10835"}) for name, machine in NODES.items()]
    with scraped(directory, {"promalloc": fleet}, scrape_interval=1) as server:
        server.wait_for("count(promalloc_node_info) == 3")
        yield server


def example(name):
    return (REPOSITORY / "rules/examples" / name).read_text() + "telemetry: {steady_for: 0s}\n"


def requiring(query, test="{min: 1}", missing=""):
    signal = f"signals: {{mine: {{query: '{query}'{missing}}}}}\n"
    return rules_for(more=signal + f"rules: [{{name: mine, require: {{signal.mine: {test}}}}}]")


@pytest.fixture
def ready_reader(proxy, make_reader):
    def make(rules):
        reader = make_reader(proxy.url, rules)
        reader.until_states(a="ready", b="ready", c="ready")
        return reader

    return make


def test_only_gpus_that_were_idle_for_ten_minutes_are_granted(ready_reader):
    reader = ready_reader(example("idle-ten-minutes.yaml"))
    reader.until(lambda: "members" in reader.dry_run(gpus=1))
    assert reader.gpus("a") == ["free"] * 5
    assert indices(reader.dry_run(gpus=2)) == [0, 1]
    refusal = reader.dry_run(gpus=3)
    assert (refusal["code"], refusal["nearest"][0]["rule"]) == ("busy", "idle-for-ten-minutes")


def test_nodes_that_flapped_come_last(ready_reader):
    reader = ready_reader(example("steady-nodes-first.yaml"))
    assert nodes_of(reader.dry_run(cpus=1)) == ["b"]
    assert set(nodes_of(reader.dry_run(cpus=1, workers=2))) == {"b", "c"}
    assert len(nodes_of(reader.dry_run(cpus=1, workers=3))) == 3


def test_another_exporters_series_finds_its_node_by_host(ready_reader):
    reader = ready_reader(requiring("last_over_time(node_cooling[1h])", "{min: 7, max: 7}"))
    assert nodes_of(reader.dry_run(cpus=1)) == ["b"]
    assert "members" not in reader.dry_run(cpus=1, workers=2)


def test_a_node_with_no_value_gets_the_missing_value(ready_reader):
    reader = ready_reader(requiring("last_over_time(node_cooling[1h])", "{max: 1}", ", missing: 0"))
    assert set(nodes_of(reader.dry_run(cpus=1, workers=2))) == {"a", "c"}


def test_nan_meets_no_requirement(ready_reader):
    reader = ready_reader(requiring("up * 0 / 0", "{max: 1}"))
    assert reader.dry_run(cpus=1)["code"] == "busy"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("no_such_function(up)", "answered 400"),
        ("sum(up)", "one value for each"),
        ("up[1m]", "one value for each"),
        ("time()", "scalar where series were needed"),
    ],
)
def test_a_signal_that_cannot_be_used_is_unknown_and_named(ready_reader, query, cause):
    reader = ready_reader(requiring(query, missing=", missing: 1"))
    assert reader.dry_run(cpus=1)["code"] == "busy"
    (warning,) = reader.readiness()["warnings"]
    assert warning.startswith("signal mine: ") and cause in warning


HINTS = [
    'PromQL info: metric might not be a counter, name does not end in _total/_sum/_count/_bucket: "up" (1:6)',
    "PromQL warning: quantile value should be between 0 and 1, got 2 (1:10)",
    "3 more annotations omitted",
]


@pytest.mark.parametrize("field", ["warnings", "infos"])
def test_a_promql_annotation_is_not_a_partial_answer(ready_reader, proxy, field):
    proxy.answer = lambda query: (200, query.forward()[1] | {field: HINTS})
    reader = ready_reader(requiring("sum by (instance) (up)"))
    assert "members" in reader.dry_run(cpus=1)
    assert reader.readiness()["warnings"] == []


def test_a_query_with_a_promql_annotation_gives_its_values(ready_reader, proxy):
    query = "rate(up[1h]) or quantile_over_time(2, up[1h])"
    if PROGRAM == "prometheus3":
        assert {"infos", "warnings"} <= Query({"query": query}, {}, proxy.upstream).forward()[1].keys()
    reader = ready_reader(requiring(query, "{min: 0}"))
    assert "members" in reader.dry_run(cpus=1)
    assert reader.readiness()["warnings"] == []


def test_a_signal_that_starts_to_fail_loses_its_old_values(ready_reader, proxy):
    reader = ready_reader(requiring("sum by (instance) (up)"))
    assert "members" in reader.dry_run(cpus=1)
    proxy.answer = lambda query: error(422, "timed out") if "sum by" in query.text else query.forward()
    reader.until(lambda: reader.readiness().get("warnings"))
    assert "members" not in reader.dry_run(cpus=1)
    assert reader.metric("failing_signals") == 1
    proxy.answer = Query.forward
    reader.until(lambda: "members" in reader.dry_run(cpus=1))
    assert reader.readiness()["warnings"] == []


def test_slow_signals_take_turns_so_that_readings_stay_fresh(proxy, make_reader):
    signals = "".join(f"\n  s{number}: {{query: 'up + {number}'}}" for number in range(6))
    reader = make_reader(proxy.url, rules_for(more=f"signals:{signals}"))

    def nine_seconds_each(query):
        reader.skew += 9 * ("up + " in query.text)
        return query.forward()

    proxy.answer = nine_seconds_each
    for _ in range(6):
        proxy.queries.clear()
        reader.refresh()
        assert sum("up + " in query.text for query in proxy.queries) == 1
    assert reader.service.refresher.source.read(reader.service.refresher.rules.policy).signals.keys() == {
        f"s{number}" for number in range(6)
    }


def test_readings_and_signals_are_read_anew_after_the_clock_is_set_back(ready_reader, proxy):
    reader = ready_reader(requiring("sum by (instance) (up)"))
    source, policy = reader.service.refresher.source, reader.service.refresher.rules.policy
    reader.skew -= 86_400
    source.start_over()
    proxy.queries.clear()
    snapshot = source.read(policy)
    assert [report.scraped_at <= reader.clock() for report in snapshot.reports] == [True] * 3
    assert any("sum by" in query.text for query in proxy.queries)
