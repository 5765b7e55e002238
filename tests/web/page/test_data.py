"""What the status page is told: states, holders, filters and pages."""

from urllib.parse import quote

import pytest

from promalloc.model.units import GIB
from promalloc.service.views import status_page
from promalloc.site.demo import Process
from promalloc.web.page import node_map
from promalloc.web.page.node_map import MAX_NAMED
from tests.support.cluster import demo_cluster, node


def shown(cluster, query=""):
    return cluster.get(f"/page/map?{query}")


def states(cluster):
    return [gpu.get("unused", gpu["state"]) for gpu in shown(cluster)["nodes"][0]["gpus"]]


def matches(cluster, query):
    return {
        each["name"]: [gpu["index"] for gpu in each["gpus"] if not gpu.get("filtered_out")]
        for each in shown(cluster, query)["nodes"]
    }


def test_a_gpu_is_idle_after_the_warm_up(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    cluster.start(cluster.grant(gpus=1))
    for gpu in cluster.nodes["a"].gpus:
        gpu.utilization = 0.5
    resting = cluster.grant(gpus=1)
    cluster.scrape(after=110)
    assert states(cluster) == ["leased", "leased"]
    cluster.scrape()
    assert states(cluster) == ["leased", "idle"]

    cluster.start(resting)
    cluster.scrape()
    assert states(cluster) == ["leased", "leased"]
    cluster.stop(resting)
    cluster.scrape()
    cluster.scrape(after=121)
    assert states(cluster) == ["leased", "idle"]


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
    assert matches(cluster, "card=free&node=maintenance") == {"a": [2], "b": [0, 1]}
    assert matches(cluster, "q=train&card=free") == matches(cluster, "card=no-such-state") == {}


def test_pages_hold_every_node_once(make_cluster, monkeypatch):
    monkeypatch.setattr(node_map, "NODES_PER_PAGE", 2)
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
    assert (reply["nodes"], reply["summary"]["notices"][0]["text"][-28:]) == (
        [],
        "no exporter has answered yet",
    )


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("map?page=0", 400),
        ("map?q=" + "x" * 201, 400),
        ("assets/routes.py", 404),
        ("assets/..%2Froutes.py", 404),
        ("usage?days=0", 400),
        ("leases/none", 404),
    ],
)
def test_bad_requests_are_refused(make_cluster, path, status):
    assert make_cluster().http.get(f"/page/{path}").status_code == status


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("rack=r2", ["gpu-1"]),
        ("r2", ["gpu-1"]),
        ("rack=r2*", ["gpu-1", "gpu-10"]),
        ("ann", ["gpu-1"]),
        ("*ann*", ["gpu-1", "gpu-10"]),
        ("gpu-1", ["gpu-1"]),
        ("H100 user=joanna", ["gpu-10"]),
        ('job="first try"', ["gpu-10"]),
        ("try", ["gpu-10"]),
        ("[a-z]* ( ? \\", []),
    ],
)
def test_a_word_matches_whole(make_cluster, words, found):
    cluster = make_cluster(node("gpu-1", 1, labels={"rack": "r2"}), node("gpu-10", 1, labels={"rack": "r20"}))
    cluster.grant(gpus=1, user="ann", select={"node": "gpu-1"})
    cluster.grant(gpus=1, user="joanna", job="first try")
    assert list(matches(cluster, f"q={quote(words)}")) == found
    assert [
        each["nodes"][0] for each in cluster.get(f"/page/leases?sort=user&q={quote(words)}")["leases"]
    ] == found


def test_states_add_up_to_all_that_is_in_trouble(make_cluster):
    cluster = make_cluster(*(node(name, 2) for name in "abcd"))
    cluster.start(cluster.grant(gpus=1, select={"node": "c"}, ttl="10s"))
    cluster.nodes["a"].gpus[1].fault, cluster.nodes["b"].up = "xid_48", False
    cluster.scrape()
    assert matches(cluster, "card=faulty&node=down") == {"a": [1], "b": [0, 1]}
    assert matches(cluster, "q=orphaned") == {"c": [0]}
    assert (
        matches(cluster, "q=orphaned&card=faulty&node=down")
        == matches(cluster, "q=trouble")
        == {"a": [1], "b": [0, 1], "c": [0]}
    )


def test_a_large_cluster_s_view_is_shared_for_five_seconds(make_cluster, monkeypatch):
    monkeypatch.setattr(status_page, "ALWAYS_FRESH_UP_TO", 0)
    cluster = make_cluster(node("a", 1))
    assert states(cluster) == ["free"]
    cluster.grant(gpus=1)
    cluster.wait(4)
    assert states(cluster) == ["free"]
    cluster.wait(1)
    assert states(cluster) == ["leased"]


def test_the_demo_s_jobs_start_and_stop_with_their_leases(make_cluster):
    cluster = demo_cluster(make_cluster)
    [waiting], [first] = cluster.get("/queue")["leases"], cluster.get("/leases?job=pretrain")["leases"]
    assert cluster.gpus("demo-20-h100") == ["held"] * 8
    cluster.release(first)
    for _ in range(12):
        cluster.demo_jobs.follow()
        cluster.scrape()
    assert cluster.get(f"/leases/{waiting['lease']}")["usage"]["gpu_utilization"] == 0.9
    assert sorted(each["kind"] for each in cluster.get("/waste")["waste"]) == ["intruder", "parked"]


@pytest.mark.parametrize(
    ("view", "words", "jobs"),
    [
        ("leases", "GPU-simulated-11-3", ["pretrain"]),
        ("leases", "preemptible", ["sweep"]),
        ("leases", "h10*", ["pretrain"]),
        ("queue", "demo-20-h100", ["finetune"]),
        ("queue", "held", ["finetune"]),
        ("queue", "demo-01-h100", []),
    ],
)
def test_a_lease_is_found_by_what_it_has_or_holds(make_cluster, view, words, jobs):
    assert [
        each["job"] for each in demo_cluster(make_cluster).get(f"/page/{view}?q={words}")["leases"]
    ] == jobs


def test_the_timeline_has_only_the_filter_s_reservations_and_the_nodes_of_its_days(make_cluster):
    cluster = make_cluster(node("a", 2))
    for user in ("ann", "bob"):
        cluster.reserve(5 * 86400, "1h", gpus=1, user=user)
    found = cluster.get("/page/timeline?q=ann")
    assert ([each["user"] for each in found["reservations"]], found["nodes"]) == (["ann"], [])
    assert cluster.get("/page/timeline?days=7")["matching"] == 1


def test_a_lease_beyond_its_time_is_listed_once(make_cluster):
    cluster = make_cluster(node("a", 1))
    cluster.start(cluster.grant(gpus=1, max_runtime="1m"))
    for _ in range(12):
        cluster.scrape()
    assert [each["kind"] for each in cluster.get("/page/trouble")["problems"]] == ["overtime"]
