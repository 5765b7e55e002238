"""What the status page is told: states, holders, filters and pages."""

import pytest

from promalloc.model.units import GIB
from promalloc.service.views import status_page
from promalloc.site.demo import Process, mixed_fleet
from promalloc.web.page.views import MAX_NAMED
from tests.support.cluster import node


def shown(cluster, query=""):
    return cluster.get(f"/page/board?{query}")


def states(cluster):
    return [gpu["state"] for gpu in shown(cluster)["nodes"][0]["gpus"]]


def matches(cluster, query):
    return {
        each["name"]: [gpu["index"] for gpu in each["gpus"] if not gpu.get("filtered_out")]
        for each in shown(cluster, query)["nodes"]
    }


def test_a_gpu_is_idle_after_the_warm_up_and_only_while_that_is_seen(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    cluster.start(cluster.grant(gpus=1))
    resting = cluster.grant(gpus=1)
    cluster.scrape(after=110)
    assert states(cluster) == ["leased", "leased"]
    cluster.scrape()
    assert states(cluster) == ["leased", "idle"]
    idle_seconds = cluster.get(f"/leases/{resting['lease']}")["idle_seconds"]
    assert shown(cluster)["leases"][resting["lease"]]["idle_for"] == pytest.approx(idle_seconds, abs=1)

    cluster.start(resting)
    cluster.scrape()
    assert states(cluster) == ["leased", "leased"]
    cluster.stop(resting)
    cluster.scrape()
    cluster.scrape(after=121)
    assert states(cluster) == ["leased", "idle"]
    cluster.nodes["a"].up = False
    cluster.scrape()
    assert states(cluster) == ["leased", "leased"]


def test_the_counts_are_those_of_the_api(make_cluster):
    cluster = make_cluster(*mixed_fleet(10))
    cluster.grant(gpus=0.5)
    cluster.release(cluster.grant(gpus=2))
    reply = shown(cluster, "q=no-such-node")
    assert reply["gpu_states"] == cluster.get("/cluster")["gpu_states"] | {"idle": 0}
    assert (reply["nodes"], reply["simulated"]) == ([], 10)


def test_a_process_outside_the_lease_is_named_beside_it(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    lease = cluster.grant(gpus=1, user="user-1")
    cluster.start(lease)
    cluster.nodes["a"].gpus[0].processes.append(Process("user-2", GIB))
    cluster.scrape()
    gpu = shown(cluster)["nodes"][0]["gpus"][0]
    assert (gpu["leases"], gpu["foreign_users"]) == ([lease["lease"]], "user-2")


def test_words_and_states_narrow_each_other(make_cluster):
    cluster = make_cluster(node("a", 3, labels={"rack": "r1"}), node("b", 2), node("c"))
    lease = cluster.grant(gpus=2, user="User-1", job="train", select={"rack": "r1"})
    cluster.grant(cpus=1, user="user-3", select={"node": "c"})
    cluster.nodes["b"].gpus[1].processes.append(Process("user-2", GIB))
    cluster.scrape()
    cluster.http.post("/nodes/b/drain", json={"reason": "new fans"})
    assert matches(cluster, "") == {"a": [0, 1, 2], "b": [0, 1], "c": []}
    for words in ("USER-1", "train rack=r1", lease["lease"]):
        assert matches(cluster, f"q={words}") == {"a": [0, 1]}
    assert matches(cluster, "q=user-2") == {"b": [1]}
    assert matches(cluster, "q=user-3") == {"c": []}
    assert matches(cluster, "q=fans") == matches(cluster, "node=maintenance") == {"b": [0, 1]}
    assert matches(cluster, "card=free,foreign") == {"a": [2], "b": [1]}
    assert matches(cluster, "card=free,foreign&node=ready") == {"a": [2]}
    assert matches(cluster, "q=train&card=free") == matches(cluster, "card=no-such-state") == {}


def test_pages_hold_every_node_once(make_cluster, monkeypatch):
    monkeypatch.setattr(status_page, "NODES_PER_PAGE", 2)
    cluster = make_cluster(*map(node, "abcde"))
    assert [list(matches(cluster, f"page={page}")) for page in (1, 2, 3)] == [["a", "b"], ["c", "d"], ["e"]]
    beyond = shown(cluster, f"page={10**30}")
    assert (beyond["page"], beyond["pages"], beyond["matching"]) == (3, 3, 5)


def test_the_many_holders_of_a_gpu_are_counted_and_can_be_found(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    for number in range(MAX_NAMED + 2):
        cluster.grant(gpus=0.1, job=f"job-{number}")
    reply = shown(cluster, f"q=job-{MAX_NAMED + 1}")
    assert (len(reply["leases"]), reply["nodes"][0]["gpus"][0]["more_leases"]) == (MAX_NAMED, 2)


def test_an_empty_fleet_says_why(make_cluster):
    reply = shown(make_cluster(), "q=a&card=idle&node=ready")
    assert (reply["nodes"], reply["telemetry_problem"]) == ([], "no exporter has answered yet")


@pytest.mark.parametrize(
    ("path", "status"),
    [("board?page=0", 400), ("board?q=" + "x" * 201, 400), ("routes.py", 404), ("..%2Froutes.py", 404)],
)
def test_bad_requests_are_refused(make_cluster, path, status):
    assert make_cluster().http.get(f"/page/{path}").status_code == status
