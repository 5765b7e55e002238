"""A drain follows its machine to another name, and stays behind when only a GPU moves."""

from contextlib import closing

import pytest

from promalloc.site.demo import SimulatedGpu
from promalloc.store.errors import StoreError
from promalloc.store.transaction import Transaction
from tests.support.cluster import Cluster, node, nodes_of


def states(cluster):
    return {each["name"]: each["state"] for each in cluster.get("/nodes")["nodes"]}


def rename(cluster, old, new):
    """Its scrape target changes with its name."""
    cluster.nodes[new] = cluster.nodes.pop(old)
    cluster.nodes[new].name = new


def drain(cluster, name):
    assert cluster.http.post(f"/nodes/{name}/drain", json={"reason": "fans"}).status_code == 200


def undrain(cluster, name):
    assert cluster.http.delete(f"/nodes/{name}/drain").status_code == 200


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_drained_machine_stays_drained_under_a_new_name_until_that_is_undrained(
    make_cluster, gpus, restarts
):
    cluster = make_cluster(node("a", gpus))
    drain(cluster, "a")
    rename(cluster, "a", "b")
    if restarts:
        cluster.restart()
    for step in (cluster.scrape, cluster.restart):
        step()
        assert (states(cluster)["b"], cluster.get("/nodes/b")["reason"]) == ("maintenance", "drained: fans")
        cluster.refusal("busy", cpus=1)
    undrain(cluster, "b")
    for step in (cluster.scrape, cluster.restart, cluster.scrape):
        step()
        assert states(cluster)["b"] == "ready"


def test_forgetting_the_former_name_lifts_no_drain(make_cluster):
    cluster = make_cluster(node("a", 2))
    drain(cluster, "a")
    rename(cluster, "a", "b")
    cluster.scrape()
    assert cluster.http.delete("/nodes/a").status_code == 200
    cluster.scrape()
    assert states(cluster) == {"b": "maintenance"}
    rename(cluster, "b", "a")
    cluster.scrape()
    assert states(cluster)["a"] == "maintenance"


def test_the_last_order_counts_whichever_name_it_was_given_under(make_cluster):
    cluster = make_cluster(node("a", 2))
    steps = [
        ("a", None, "b", "ready"),
        ("b", drain, "a", "maintenance"),
        ("a", undrain, "b", "ready"),
        ("b", drain, "c", "maintenance"),
        ("c", undrain, "d", "ready"),
    ]
    for old, order, new, state in steps:
        if order:
            order(cluster, old)
        rename(cluster, old, new)
        cluster.restart()
        cluster.scrape()
        assert states(cluster)[new] == state, new


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_same_scrape_target_shows_the_machine_where_its_gpus_cannot(make_cluster, gpus):
    cluster = make_cluster(node("a", gpus))
    drain(cluster, "a")
    cluster.nodes["a"].name = "b"
    cluster.nodes["a"].gpus[1:] = [SimulatedGpu("GPU-spare")] if gpus else []
    cluster.scrape()
    assert states(cluster) == {"a": "lost", "b": "maintenance"}


def test_another_machine_at_the_same_address_inherits_nothing(make_cluster):
    cluster = make_cluster(node("a", 2))
    drain(cluster, "a")
    cluster.nodes["a"] = node("b", 2, address=cluster.nodes["a"].address)
    cluster.scrape()
    assert states(cluster)["b"] == "ready"


def test_the_drain_follows_when_two_machines_swap_names(make_cluster):
    cluster = make_cluster(node("a", 2), node("b", 2))
    drain(cluster, "a")
    cluster.nodes["a"].name, cluster.nodes["b"].name = "b", "a"
    cluster.scrape()
    assert states(cluster)["b"] == "maintenance"


@pytest.mark.parametrize(
    ("gives", "has", "is_known"), [(1, 0, True), (1, 1, False), (2, 0, False), (4, 3, True)]
)
@pytest.mark.parametrize("drained", ["a", "b"])
def test_moving_one_gpu_moves_no_drain(make_cluster, gives, has, is_known, drained):
    giver, taker = node("a", gives), node("b", has)
    cluster = make_cluster(giver, *([taker] if is_known or drained == "b" else []))
    drain(cluster, drained)
    del cluster.nodes["a"]
    cluster.scrape()
    taker.gpus.append(giver.gpus.pop())
    cluster.nodes["b"] = taker
    for step in (cluster.scrape, cluster.restart, cluster.scrape):
        step()
        assert [name for name in "ab" if cluster.get(f"/nodes/{name}")["drained"]] == [drained]


def test_every_allocator_keeps_work_off_the_machine_under_either_name(tmp_path):
    with (
        closing(Cluster(tmp_path, [node("a", 2)])) as one,
        closing(Cluster(tmp_path, [node("a", 2)])) as other,
    ):
        drain(one, "a")
        rename(one, "a", "b")
        one.scrape()
        other.scrape(after=1)  # its telemetry lags, and still shows the former name
        other.refusal("busy", cpus=1)
        rename(other, "a", "b")
        other.scrape()
        other.refusal("busy", cpus=1)
        undrain(other, "b")
        for cluster in (one, other):
            cluster.scrape()
            assert nodes_of(cluster.grant(gpus=1)) == ["b"]


def test_the_new_name_gets_no_work_while_its_drain_cannot_be_stored(make_cluster, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is full")

    cluster = make_cluster(node("a", 2))
    drain(cluster, "a")
    rename(cluster, "a", "b")
    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "put_nodes", fail)
        cluster.scrape()
    assert states(cluster)["b"] == "stale"
    assert cluster.ask(cpus=1).status_code != 201
    cluster.scrape()
    assert states(cluster)["b"] == "maintenance"
