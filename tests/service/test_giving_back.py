"""Giving one member back."""

from promalloc.model.units import GIB
from tests.support.cluster import node, nodes_of


def give_back(cluster, lease, member, status=200, stopped="false"):
    reply = cluster.http.delete(f"/leases/{lease['lease']}/members/{member}?stopped={stopped}")
    assert reply.status_code == status, reply.json
    return reply.json


def test_the_rest_are_kept_and_the_member_s_gpus_settle(make_cluster):
    cluster = make_cluster(*(node(name, 1) for name in "abc"))
    lease = cluster.grant(workers=3, gpus=1)
    rest = give_back(cluster, lease, "worker-1")
    assert (rest["state"], rest["members"]) == ("active", lease["members"][::2])
    assert give_back(cluster, lease, "worker-1") == rest
    cluster.restart()
    assert [cluster.gpus(name) for name in "abc"] == [["leased"], ["settling"], ["leased"]]
    assert cluster.get("/leases?node=b")["leases"] == []
    cluster.refusal("busy", gpus=1)
    cluster.scrape()
    assert nodes_of(cluster.grant(gpus=1)) == ["b"]


def test_a_member_that_runs_on_keeps_its_gpu_and_ram_from_others(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 1, memory=100 * GIB))
    lease = cluster.grant(workers=2, gpus=1, memory="60GiB")
    cluster.start(lease, memory=50 * GIB)
    gone = next(each["id"] for each in lease["members"] if each["node"] == "b")
    give_back(cluster, lease, gone)
    cluster.scrape()
    assert (cluster.gpus("b"), cluster.get("/nodes/b")["free_memory_bytes"]) == (["settling"], 50 * GIB)


def test_a_stopped_member_is_free_at_once_and_its_neighbour_is_not(make_cluster):
    cluster = make_cluster(node("a", 2, memory=100 * GIB))
    lease = cluster.grant(workers=2, gpus=1, memory="30GiB", colocate=True)
    cluster.start(lease, memory=10 * GIB)
    cluster.scrape()
    give_back(cluster, lease, "worker-1")
    assert cluster.gpus("a") == ["leased", "settling"]
    give_back(cluster, lease, "worker-1", stopped="true")
    assert (cluster.gpus("a"), cluster.get("/nodes/a")["free_memory_bytes"]) == (
        ["leased", "free"],
        70 * GIB,
    )


def test_the_lead_passes_on_with_a_port_that_nobody_holds(make_cluster):
    cluster = make_cluster(node("a", 8), node("b", 8))
    lease = cluster.grant(workers=2, gpus=1)
    other = cluster.grant(gpus=1, select={"instance": "b:10835"})
    rest = give_back(cluster, lease, "worker-0")
    assert (rest["head"]["node"], other["head"]["port"], rest["head"]["port"]) == ("b", 29500, 29501)
    assert cluster.grant(gpus=1, select={"instance": "b:10835"})["head"]["port"] == 29502


def test_the_last_member_ends_the_lease(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1, head=True)
    give_back(cluster, lease, "head")
    assert [give_back(cluster, lease, "worker-0")["state"] for _ in range(2)] == ["released"] * 2
    assert "has no member" in give_back(cluster, lease, "worker-1", 404)["detail"]
    give_back(cluster, {"lease": "unknown"}, "head", 404)
