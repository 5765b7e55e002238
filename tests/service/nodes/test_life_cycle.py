"""Drains, withdrawal, reboots, flapping, forgetting and disputed hardware."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import SimulatedGpu
from tests.support.cluster import indices, node, nodes_of, reasons


def standing(cluster, name):
    shown = cluster.get(f"/nodes/{name}")
    return shown["state"], shown["reason"]


def test_a_drained_gpu_gets_no_work_across_restarts_and_renumbering(make_cluster):
    cluster = make_cluster(node("a", 2))
    shown = cluster.http.post("/nodes/a/drain", json={"gpu": 0, "reason": "fan"}).json
    assert (shown["state"], shown["drained"], shown["gpus"][0]["drain_reason"]) == ("ready", False, "fan")
    cluster.restart()
    assert cluster.gpus("a") == ["drained", "free"]
    assert "GPUs are drained: fan" in cluster.refusal("busy", gpus=2)["nearest"][0]["detail"]
    cluster.nodes["a"].gpus.reverse()
    cluster.scrape()
    assert indices(cluster.grant(gpus=1)) == [0]
    cluster.refusal("busy", gpus=0.1)
    cluster.http.delete("/nodes/a/drain?gpu=gpu-a-0")
    assert indices(cluster.grant(gpus=1)) == [1]


def test_a_drained_gpu_keeps_its_lease_and_takes_no_other_share(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=0.5)
    cluster.http.post("/nodes/a/drain", json={"gpu": "0"})
    cluster.refusal("busy", vram="1GiB")
    assert (cluster.gpus("a"), cluster.state_of(lease)) == (["shared"], "active")
    cluster.release(lease, stopped=True)
    assert cluster.gpus("a") == ["drained"]


def test_draining_a_split_gpu_drains_its_slices(make_cluster):
    host = node("a", 1)
    host.gpus[0].slices = [SimulatedGpu(f"MIG-{slot}", "3g.40gb", 39 * GIB) for slot in range(2)]
    cluster = make_cluster(host)
    cluster.http.post("/nodes/a/drain", json={"gpu": 0})
    assert cluster.gpus("a") == ["split", "drained", "drained"]


@pytest.mark.parametrize(("gpu", "status"), [(7, 404), ("GPU-b-0", 404), (True, 400), ("", 400), (0.5, 400)])
def test_a_gpu_that_is_not_there_drains_nothing(make_cluster, gpu, status):
    cluster = make_cluster(node("a", 1), node("b", 1))
    assert cluster.http.post("/nodes/a/drain", json={"gpu": gpu}).status_code == status
    assert cluster.get("/cluster")["free_gpus"] == 2


def test_an_owner_withdraws_a_node_and_no_operator_can_undo_that(make_cluster):
    cluster = make_cluster(node("a", 2))
    lease = cluster.grant(gpus=1)
    cluster.nodes["a"].withdrawn = "my demo"
    cluster.scrape()
    assert standing(cluster, "a") == ("draining", "withdrawn by its owner: my demo")
    cluster.release(lease)
    assert cluster.http.delete("/nodes/a/drain").json["withdrawn"] is True
    assert reasons(cluster.refusal("busy", cpus=1)) == {"maintenance": 1}
    cluster.nodes["a"].withdrawn = None
    cluster.scrape()
    assert standing(cluster, "a") == ("ready", None)


def test_a_reboot_marks_members_lost_and_the_lease_keeps_its_gpus(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 2))
    lease = cluster.grant(workers=2, gpus=1)
    cluster.nodes["a"].booted_at += 2  # its clock was set
    cluster.nodes["b"].booted_at += 86400
    cluster.scrape()
    later = cluster.grant(gpus=1)
    cluster.scrape()
    cluster.nodes["b"].up = False
    cluster.scrape()
    cluster.restart()
    shown = {
        each["lease"]: [m["state"] for m in each["members"]] for each in cluster.get("/leases")["leases"]
    }
    assert shown == {lease["lease"]: ["granted", "lost"], later["lease"]: ["granted"]}
    assert cluster.gpus("b") == ["leased", "leased"]


def test_a_node_that_toggles_gets_no_work_until_it_is_steady_and_keeps_its_lease(make_cluster):
    cluster = make_cluster(node("a", 2))
    lease, states = cluster.grant(gpus=1), set()
    for step in range(20):
        cluster.nodes["a"].up = step // 2 % 2 == 1
        cluster.scrape()
        states.add(standing(cluster, "a")[0])
        assert cluster.ask(gpus=1).status_code in (409, 503)
        assert cluster.http.post(lease["renew_url"]).json["state"] == "active"
    assert states == {"down", "flapping"}
    cluster.scrape(after=30)
    assert indices(cluster.grant(gpus=1)) == [1]


def test_when_all_nodes_vanish_no_lease_is_dropped(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 1))
    lease, nodes = cluster.grant(workers=2, gpus=1, ttl="1m"), cluster.nodes
    cluster.start(lease)
    cluster.nodes = {}
    cluster.scrape(after=7200)
    cluster.refusal("telemetry_stale", cpus=1)
    assert cluster.state_of(lease) == "orphaned"
    cluster.nodes = nodes
    cluster.scrape()
    assert cluster.http.post(lease["renew_url"]).json["members"] == lease["members"]


def test_only_a_lost_node_with_no_lease_can_be_forgotten(make_cluster):
    cluster = make_cluster(node("a", 8), node("b", 1))
    lease = cluster.grant(gpus=8)
    cluster.http.post("/nodes/a/drain")
    assert "not lost" in cluster.http.delete("/nodes/a").json["detail"]
    gone = cluster.nodes.pop("a")
    cluster.scrape()
    assert (standing(cluster, "a")[0], bool(cluster.get("/nodes/a")["last_seen"])) == ("lost", True)
    refusal = cluster.http.delete("/nodes/a").json
    assert refusal["code"] == "node_in_use" and lease["lease"] in refusal["detail"]
    cluster.release(lease)
    assert cluster.http.delete("/nodes/a").json == {"forgotten": "a"}
    cluster.refusal("never_fits", gpus=8)
    cluster.restart()
    assert cluster.http.delete("/nodes/a").status_code == 404
    cluster.nodes["a"] = gone
    cluster.scrape()
    assert standing(cluster, "a") == ("ready", None)


def test_two_nodes_that_claim_one_gpu_get_no_work(make_cluster):
    cluster = make_cluster(node("a", 2), node("b", 2), node("c"))
    cluster.nodes["b"].gpus[1].uuid = "GPU-a-0"
    cluster.scrape()
    assert standing(cluster, "a") == standing(cluster, "b")
    assert "two nodes, a and b, report the GPU GPU-a-0" in standing(cluster, "a")[1]
    assert reasons(cluster.refusal("busy", workers=2, cpus=1)) == {"stale": 2}
    cluster.nodes["b"].gpus[1].uuid = "GPU-b-1"
    cluster.scrape()
    assert nodes_of(cluster.grant(workers=2, gpus=2)) == ["a", "b"]
