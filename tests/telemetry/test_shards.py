"""A fleet that is too large for one query."""

import threading

import pytest

from promalloc.telemetry.shards import CONCURRENT_QUERIES, prefetched, shards
from promalloc.telemetry.source import TelemetryError
from promalloc.telemetry.target import Target
from tests.support.cluster import node
from tests.telemetry.nodes import scraped

AWKWARD = ["[::1]:10835", "a.b|c", 'say "x"\\', "caf\u00e9 \U0001f680", "(*+?{1}^$", "two\nlines"]


def test_every_node_is_read_whatever_its_instance_is_called(tmp_path, make_reader):
    instances = AWKWARD + [f"host-{number}:10835" for number in range(100)]
    fleet = [(node(f"n{at}", 1), {"instance": instance}) for at, instance in enumerate(instances)]
    with scraped(tmp_path, {"promalloc": fleet}, scrape_interval=2) as prometheus:
        reader = make_reader(prometheus.url)
        reader.until_states(**{each.name: "ready" for each, _ in fleet})
        fleet[1][0].gpus[0].fault = "xid_79"
        reader.until(lambda: reader.gpus("n1") == ["faulty"])


def test_long_names_make_smaller_shards():
    targets = [Target({"instance": f"{number}{'.x' * 120}"}, False) for number in range(500)]
    found = list(shards(targets, 'job="promalloc"', 0))
    assert [target for shard in found for target in shard.targets] == targets
    assert max(len(shard.selector) for shard in found) < 10_000


def test_queries_run_concurrently_and_their_results_keep_their_order():
    all_started, numbers = threading.Barrier(CONCURRENT_QUERIES, timeout=30), range(CONCURRENT_QUERIES)

    def query(shard):
        all_started.wait()
        return -shard

    assert list(prefetched(query, numbers)) == [(number, -number) for number in numbers]


def test_no_further_query_starts_once_a_failure_is_seen():
    def query(shard):
        if shard == 1:
            raise TelemetryError("down")

    remaining = iter(range(100))
    results = prefetched(query, remaining)
    assert next(results) == (0, None)
    with pytest.raises(TelemetryError, match="down"):
        next(results)
    assert next(remaining) == 1 + CONCURRENT_QUERIES
