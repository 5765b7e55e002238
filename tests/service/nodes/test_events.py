from tests.support.cluster import node


def changes(cluster, query=""):
    found = [
        each for each in cluster.get(f"/events{query}")["events"] if each["kind"] not in ("rules", "drain")
    ]
    return [(each["node"], each["gpu"] or each["kind"], each["before"], each["after"]) for each in found]


def test_every_change_of_state_is_listed_once_with_its_reason(make_cluster):
    cluster = make_cluster(node("a"), node("b"))
    assert changes(cluster) == []
    cluster.nodes["a"].up = False
    cluster.scrape()
    cluster.scrape()
    cluster.nodes["a"].up = True
    cluster.nodes["a"].booted_at += 1000
    cluster.scrape()
    cluster.scrape(after=60)
    cluster.http.post("/nodes/a/drain", json={"reason": "fans"})
    cluster.wait(1)
    cluster.wait(60)
    assert [each[1:] for each in changes(cluster, "?node=a")] == [
        ("node", "ready", "down"),
        ("reboot", None, None),
        ("node", "down", "flapping"),
        ("node", "flapping", "ready"),
        ("node", "ready", "maintenance"),
        ("node", "maintenance", "stale"),
    ]
    assert cluster.get("/events?kind=node&node=a")["events"][-2]["reason"] == "drained: fans"


def test_nodes_come_and_go(make_cluster):
    cluster = make_cluster(node("b"), node("c"))
    cluster.nodes["a"] = node("a")
    del cluster.nodes["b"]
    cluster.scrape()
    cluster.http.delete("/nodes/b")
    cluster.wait(1)
    assert changes(cluster) == [
        ("a", "node", None, "ready"),
        ("b", "node", "ready", "lost"),
        ("b", "node", "lost", None),
    ]


def test_a_gpu_s_fault_ends_only_when_it_is_seen_healthy(make_cluster):
    cluster = make_cluster(node("a", 1), node("b"))
    cluster.nodes["a"].gpus[0].fault = "xid_79"
    cluster.scrape()
    gone = cluster.nodes.pop("a")
    cluster.scrape()
    cluster.nodes["a"] = gone
    cluster.scrape()
    cluster.http.post("/nodes/a/drain", json={"gpu": 0})
    gone.gpus[0].fault = None
    cluster.scrape()
    cluster.http.delete("/nodes/a/drain?gpu=0")
    cluster.wait(1)
    of_gpu = [each[2:] for each in changes(cluster) if each[1] == "GPU-a-0"]
    assert of_gpu == [("usable", "faulty"), ("faulty", "drained"), ("drained", "usable")]
