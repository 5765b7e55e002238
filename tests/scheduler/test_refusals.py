"""Every refusal explains itself."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process, mixed_fleet
from tests.support.cluster import node, reasons


def test_four_nodes_that_look_idle_each_get_their_own_reason(make_cluster):
    cluster = make_cluster(
        node("drained", 8), node("stale", 8), node("t4", 8, gpu={"model": "Tesla T4"}), node("leased", 8)
    )
    lease = cluster.grant(gpus=8, select={"node": "leased"}, user="u1")
    cluster.http.post("/nodes/drained/drain", json={"reason": "new fans"})
    cluster.frozen.add("stale")
    cluster.scrape(after=60)
    problem = cluster.refusal("busy", gpus=8, gpu_model="H100")
    misses = {miss["node"]: miss for miss in problem["nearest"]}
    assert {name: (miss["reason"], miss["waiting_helps"]) for name, miss in misses.items()} == {
        "drained": ("maintenance", True),
        "stale": ("stale", True),
        "t4": ("gpu_model", False),
        "leased": ("gpus_busy", True),
    }
    assert "new fans" in misses["drained"]["detail"]
    assert "is 1m old, and the limit is 45s" in misses["stale"]["detail"]
    assert "Tesla T4" in misses["t4"]["detail"]
    assert f"8 leased by {lease['lease']} of u1" in misses["leased"]["detail"]
    assert (misses["leased"]["have"], misses["leased"]["need"]) == (0, 8)
    assert problem["suggestion"] == {"gpus": 8}


def test_never_fits_is_judged_on_the_stored_inventory(make_cluster):
    cluster = make_cluster(node("large", 8), node("small", 1))
    cluster.nodes["large"].up = False
    cluster.scrape()
    assert reasons(cluster.refusal("busy", gpus=8)) == {"too_few_gpus": 1, "down": 1}
    del cluster.nodes["large"]
    cluster.restart()
    assert reasons(cluster.refusal("busy", gpus=8)) == {"too_few_gpus": 1, "lost": 1}
    reply = cluster.ask(gpus=9)
    assert (reply.status_code, reply.json["code"]) == (422, "never_fits")
    assert "Retry-After" not in reply.headers


def test_a_reserve_counts_towards_never(make_cluster):
    cluster = make_cluster(node("a", cpus=8), rules="version: 1\nnodes: [{reserve: {cpus: 2}}]")
    (miss,) = cluster.refusal("never_fits", cpus=7)["nearest"]
    assert (miss["have"], miss["need"]) == (6, 7)
    assert "reserve of 2" in miss["detail"]


def test_the_nearest_misses_come_first(make_cluster):
    cluster = make_cluster(
        *(node(f"cpu-{number}") for number in range(20)),
        *(node(f"{used}-used", 1, gpu={"processes": [Process("u1", used * GIB)]}) for used in (70, 50, 60)),
    )
    nearest = [miss["node"] for miss in cluster.refusal("busy", vram="40GiB")["nearest"]]
    assert nearest[:4] == ["50-used", "60-used", "70-used", "cpu-0"]


def test_a_refusal_does_not_grow_with_the_cluster(make_cluster):
    few, many = (make_cluster(*mixed_fleet(count)).ask(gpus=8, workers=500) for count in (30, 300))
    assert sum(reasons(many.json).values()) > 100
    assert len(many.data) < 1.1 * len(few.data)


@pytest.mark.parametrize(
    ("asked", "suggested"),
    [
        ({"gpus": 8}, {"gpus": 4, "workers": 2}),
        ({"gpus": 5}, {"gpus": 4}),
        ({"gpus": 4, "workers": 3}, {"gpus": 4, "workers": 2}),
        ({"gpus": 1, "memory": "1TiB", "job": "j"}, {"gpus": 1, "memory": "512GiB", "job": "j"}),
        ({"vram": "100GiB"}, {"vram": "79GiB"}),
        ({"cpus": 1, "select": {"pool": "none"}}, {"cpus": 1}),
    ],
)
def test_the_suggestion_is_close_and_fits(make_cluster, asked, suggested):
    cluster = make_cluster(node("a", 4), node("b", 4))
    assert cluster.refusal("never_fits", **asked)["suggestion"] == suggested
    cluster.grant(**suggested)


def test_nothing_is_suggested_when_nothing_fits(make_cluster):
    cluster = make_cluster(node("a", 1))
    cluster.grant(gpus=1)
    assert cluster.refusal("busy", gpus=1)["suggestion"] is None


def test_a_node_that_was_down_gets_work_once_it_is_steady(make_cluster):
    cluster = make_cluster(node("a", 1))
    cluster.nodes["a"].up = False
    cluster.scrape()
    cluster.nodes["a"].up = True
    cluster.scrape()
    assert reasons(cluster.refusal("busy", gpus=1)) == {"flapping": 1}
    cluster.scrape(after=46)
    cluster.grant(gpus=1)
