"""Two allocators on one database, each with telemetry of its own."""

from contextlib import closing

import pytest

from promalloc.site.demo import SimulatedGpu
from tests.support.cluster import Cluster, node


@pytest.fixture
def pair(tmp_path):
    with (
        closing(Cluster(tmp_path, [node("a", 1), node("b", 1)])) as one,
        closing(Cluster(tmp_path, [node("a", 1), node("b", 1)])) as other,
    ):
        yield one, other


def states(cluster):
    return {each["name"]: each["state"] for each in cluster.get("/nodes")["nodes"]}


def stored(cluster):
    return sorted(spec.name for spec, _ in cluster.service.store.inventory())


def forget_b(cluster):
    del cluster.nodes["b"]
    cluster.scrape()
    assert cluster.http.delete("/nodes/b").status_code == 200


def test_a_node_that_one_sees_first_is_known_to_the_other(pair):
    one, other = pair
    one.nodes["c"] = node("c", 8)
    one.scrape()
    other.refusal("never_fits", gpus=8)
    other.outage = "Prometheus is away"
    other.scrape()
    assert states(other) == {"a": "ready", "b": "ready", "c": "lost"}
    other.refusal("busy", gpus=8)


@pytest.mark.parametrize("other_lags", [False, True])
def test_a_node_that_one_forgets_is_forgotten_by_the_other(pair, other_lags):
    one, other = pair
    gone = other.nodes.pop("b")
    if not other_lags:
        other.scrape()
    forget_b(one)
    for cluster in (other, one, other):
        cluster.scrape()
        assert (states(cluster), stored(cluster)) == ({"a": "ready"}, ["a"])

    other.nodes["b"] = gone
    other.scrape()
    assert (states(other)["b"], stored(one)) == ("ready", ["a", "b"])


def test_an_old_scrape_does_not_write_a_forgotten_node_back(pair):
    one, other = pair
    forget_b(one)
    other.frozen = {"b"}
    other.scrape()
    other.scrape()
    assert stored(other) == ["a"]


def test_nor_does_a_read_during_which_it_was_forgotten(pair, monkeypatch):
    one, other = pair
    other.nodes["b"].gpus.append(SimulatedGpu("GPU-new"))
    read = other.read
    with monkeypatch.context() as patch:
        patch.setattr(other, "read", lambda *given: forget_b(one) or read(*given))
        other.scrape()
    assert stored(other) == ["a"]
    del other.nodes["b"]
    other.scrape()
    assert (states(other), stored(other)) == ({"a": "ready"}, ["a"])


def test_a_node_that_the_other_still_scrapes_keeps_working_and_is_stored_again(pair):
    one, other = pair
    forget_b(one)
    other.scrape(after=0)
    assert states(other)["b"] == "ready"
    other.scrape()
    assert stored(one) == ["a", "b"]
