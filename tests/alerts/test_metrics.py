"""Tests the allocator's series that the alerts read."""

from promalloc.model.units import GIB
from promalloc.site.demo import Process, SimulatedGpu
from promalloc.web import capped_metrics
from tests.support.cluster import node
from tests.support.exporter import Metrics

NODES, GPUS = "promalloc_allocator_node_trouble", "promalloc_allocator_gpu_trouble"
IDLE, OVERUSE = "promalloc_allocator_lease_idle_seconds", "promalloc_allocator_lease_overuse_ratio"


def after_scrape(cluster, **when):
    cluster.scrape(**when)
    return Metrics(cluster.http.get("/metrics").text)


def test_a_healthy_fleet_has_as_many_series_as_one_node(make_cluster):
    small, large = (make_cluster(*(node(f"n{n}", gpus=2) for n in range(size))) for size in (1, 20))
    assert len(after_scrape(small).samples) == len(after_scrape(large).samples)


def test_over_the_series_limit_the_most_recent_failures_are_kept(make_cluster, monkeypatch):
    monkeypatch.setattr(capped_metrics, "MAX_SERIES", 2)
    cluster = make_cluster(*map(node, "abcde"))
    for name in "abcd":
        cluster.nodes[name].up = False
        metrics = after_scrape(cluster)
    assert metrics.by("node", NODES) == {"c": 1, "d": 1}
    assert metrics.value("promalloc_allocator_omitted_series", metric=NODES) == 2
    assert metrics.value("promalloc_allocator_silent_nodes") == 4


def test_node_names_are_escaped(make_cluster):
    name = 'a"} 1\n\\<b>'
    cluster = make_cluster(node(name), node("b"))
    cluster.nodes[name].up = False
    assert after_scrape(cluster).series(NODES) == [({"node": name, "problem": "down"}, 1)]


def test_a_failing_driver_is_one_node_problem_and_no_gpu_is_missing(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    after_scrape(cluster)
    host = cluster.nodes["a"]
    host.gpus.clear()
    failing = host.exposition().replace('{collector="gpu"} 1', '{collector="gpu"} 0')
    host.exposition = lambda: failing
    metrics = after_scrape(cluster)
    assert (metrics.by("problem", NODES), metrics.series(GPUS)) == ({"no_driver": 1}, [])


def test_new_and_withdrawn_nodes_do_not_count_as_expected(make_cluster):
    cluster = make_cluster(node("a"), node("new", up=False), node("desk", withdrawn="gaming"))
    cluster.nodes["desk"].up = False
    metrics = after_scrape(cluster)
    assert metrics.series(NODES) == [({"node": "new:10835", "problem": "provisioning"}, 1)]
    assert metrics.value("promalloc_allocator_expected_nodes") == 1


def test_a_faulty_gpu_in_mig_mode_is_reported_once(make_cluster):
    host = node("a", gpus=1, gpu={"fault": "xid_48"})
    host.gpus[0].slices = [SimulatedGpu(f"MIG-{n}", "1g.10gb", 10 * GIB) for n in range(2)]
    assert after_scrape(make_cluster(host)).by("uuid", GPUS, reason="xid_48") == {"GPU-a-0": 1}


def test_an_unlisted_gpu_is_missing_until_it_is_back_or_its_node_is_drained(make_cluster):
    cluster = make_cluster(node("a", gpus=3))
    after_scrape(cluster)
    gpus = cluster.nodes["a"].gpus
    taken, _ = gpus.pop(), gpus.pop()
    assert after_scrape(cluster).by("uuid", GPUS, problem="missing").keys() == {"GPU-a-1", "GPU-a-2"}
    gpus.append(taken)
    assert after_scrape(cluster).by("uuid", GPUS).keys() == {"GPU-a-1"}
    cluster.http.post("/nodes/a/drain", json={})
    after_scrape(cluster)
    cluster.http.delete("/nodes/a/drain")
    assert after_scrape(cluster).series(GPUS) == []


def test_a_lost_gpu_that_was_cleared_or_drained_is_not_reported(make_cluster):
    cluster = make_cluster(node("a", gpus=2, gpu={"fault": "lost"}))
    assert len(after_scrape(cluster).series(GPUS)) == 2
    cluster.nodes["a"].gpus.pop()
    assert cluster.http.post("/nodes/a/drain", json={"gpu": "GPU-a-0"}).status_code == 200
    assert after_scrape(cluster).series(GPUS) == []


def test_only_a_lease_that_stays_idle_is_reported(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    idle, busy = cluster.grant(gpus=1, user="ada"), cluster.grant(gpus=0.5, user="ada")
    cluster.start(busy)
    assert after_scrape(cluster).series(IDLE) == []
    metrics = after_scrape(cluster, after=600)
    assert {lease: round(time) for lease, time in metrics.by("lease", IDLE).items()} == {idle["lease"]: 615}
    assert metrics.by("user", "promalloc_allocator_granted_gpus") == {"ada": 1.5}


def test_overuse_is_reported_for_each_resource(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    lease = cluster.grant(vram="10GiB", cpus=2, memory="2GiB")
    cluster.start(lease, vram=15 * GIB, memory=8 * GIB, cpus=6)
    other_gpu = next(gpu for gpu in cluster.nodes["a"].gpus if not gpu.processes)
    other_gpu.processes.append(Process("ada", GIB, lease["lease"]))
    assert after_scrape(cluster).by("resource", OVERUSE) == {"vram": 1.5, "memory": 4, "cpus": 3, "gpus": 2}
    cluster.release(lease)
    assert after_scrape(cluster).series(OVERUSE) == []
