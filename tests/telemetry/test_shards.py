"""A fleet that is too large for one query."""

from promalloc.telemetry.shards import shards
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
