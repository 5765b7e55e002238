"""Tests that one cause fires one alert, by running all alert rules on a real allocator's metrics."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process, SimulatedGpu
from tests.alerts.timeline import Timeline
from tests.support.cluster import node

MINUTE = 60


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(*(node(name, gpus=2) for name in "abcdefgh"))


@pytest.fixture
def timeline(cluster):
    return Timeline(cluster)


def test_a_node_that_dies_and_is_then_removed_fires_only_node_down(cluster, timeline):
    cluster.nodes["a"].up = False
    timeline.run(45)
    assert timeline.firing() == ["NodeDown a"]
    timeline.run(3 * MINUTE)
    removed = cluster.nodes.pop("a")
    timeline.run(3 * MINUTE)
    cluster.nodes["a"], removed.up = removed, True
    timeline.run(3 * MINUTE)
    assert (timeline.fired(), timeline.firing()) == (["NodeDown a"], [])


def test_flapping_nodes_fire_one_alert_each(cluster, timeline):
    timeline.step = 5
    lease = cluster.grant(gpus=1, select={"node": "a"})
    for step in range(24):
        cluster.nodes["a"].up = step % 4 >= 2  # every 30 s
        cluster.nodes["b"].up = step % 4 != 0  # one scrape a minute
        cluster.nodes["c"].up = step != 3  # one scrape in all
        timeline.run(15)
    timeline.run(3 * MINUTE)
    assert timeline.fired() == ["NodeDown a", "NodeFlapping b"]
    assert cluster.state_of(lease) == "active"


@pytest.mark.parametrize("how", ["down", "frozen"])
def test_a_fleet_that_goes_down_and_returns_in_stages_fires_one_alert(cluster, timeline, how):
    def set_silent(names, silent):
        for name in names:
            if how == "down":
                cluster.nodes[name].up = not silent
            else:
                (cluster.frozen.add if silent else cluster.frozen.discard)(name)

    timeline.step = 5 if how == "down" else 15
    set_silent("abc", True)  # scraped first
    timeline.run(15)
    set_silent("defgh", True)
    timeline.run((2 if how == "down" else 6) * MINUTE)
    set_silent("abcde", False)
    timeline.run(MINUTE)
    set_silent("fgh", False)
    timeline.run(3 * MINUTE)
    assert (timeline.fired(), timeline.firing()) == (["FleetDown"], [])


def test_a_telemetry_outage_fires_no_node_alert(cluster, timeline):
    cluster.outage = "Prometheus has no such job"
    timeline.run(7 * MINUTE)
    assert timeline.fired() == ["TelemetryDown"]


def test_a_restart_of_the_allocator_does_not_repeat_an_alert(cluster, timeline):
    cluster.nodes["a"].up = False
    timeline.run(MINUTE)
    timeline.allocator_up = False
    timeline.run(MINUTE)
    cluster.restart()
    timeline.allocator_up = True
    timeline.run(MINUTE)
    assert timeline.fired() == ["AllocatorDown", "NodeDown a"]


def test_each_broken_gpu_fires_one_alert(cluster, timeline):
    nodes = cluster.nodes
    nodes["a"].gpus[1].fault = "xid_79"
    nodes["b"].gpus[0].fault = "xid_48"
    nodes["c"].gpus.pop()
    nodes["d"].gpus[0].fault, nodes["d"].gpus[0].temperature = "ecc_uncorrected", 95
    for gpu in nodes["e"].gpus:
        gpu.temperature = 92
    nodes["f"].gpus[0] = SimulatedGpu("GPU-replacement")
    timeline.run(2 * MINUTE)
    nodes["a"].gpus[1].fault = nodes["b"].gpus[0].fault = "lost"
    timeline.run(4 * MINUTE)
    assert timeline.fired() == [
        "GpuFault b GPU-b-0",
        "GpuFault d GPU-d-0",
        "GpuMissing a GPU-a-1",
        "GpuMissing c GPU-c-1",
        "GpuOverheating e",
    ]


def test_conflicts_stale_metrics_and_bad_rules_fire_one_alert_each(cluster, timeline):
    cluster.nodes["b"].name = "a"
    cluster.nodes["twin"] = node("twin")
    cluster.nodes["twin"].gpus = cluster.nodes["c"].gpus
    cluster.frozen.add("d")
    assert cluster.http.post("/nodes/b/drain", json={"reason": "renamed"}).status_code == 200
    cluster.set_rules("version: 1\nrulez: []")
    timeline.run(7 * MINUTE)
    assert timeline.fired() == ["GpuConflict", "NameConflict a", "NodeStale d", "RulesRejected"]


def test_drained_nodes_fire_no_alert(cluster, timeline):
    for name in "abcdefg":
        assert cluster.http.post(f"/nodes/{name}/drain", json={"reason": "repair"}).status_code == 200
    for name in "abcde":
        cluster.nodes[name].up = False
    cluster.nodes["f"].gpus[0].fault = "lost"
    cluster.nodes["g"].gpus.pop()
    cluster.nodes["g"].gpus[0].temperature = 99
    timeline.run(6 * MINUTE)
    assert timeline.fired() == []


def test_a_withdrawn_node_fires_no_alert_when_it_closes_its_gpus_or_is_off(cluster, timeline):
    nodes = cluster.nodes
    for name in "abcdefg":
        nodes[name].withdrawn = "resetting the GPUs"
    gpus = {name: nodes[name].gpus for name in "ab"}
    nodes["a"].gpus = nodes["b"].gpus = []
    no_driver = nodes["a"].exposition().replace('{collector="gpu"} 1', '{collector="gpu"} 0')
    nodes["a"].exposition = lambda: no_driver
    nodes["c"].gpus[0].fault, nodes["c"].gpus[1].temperature = "xid_48", 99
    timeline.run(15)
    for name in "def":
        nodes[name].up = False
    cluster.frozen.add("g")
    timeline.run(6 * MINUTE)
    del nodes["a"].exposition
    for name in "ab":
        nodes[name].gpus, nodes[name].withdrawn = gpus[name], None
    timeline.run(3 * MINUTE)
    assert timeline.fired() == []


def test_a_withdrawn_node_that_is_off_fires_no_alert_after_an_allocator_restart(cluster, timeline):
    cluster.nodes["a"].withdrawn = "away for the summer"
    timeline.run(15)
    cluster.nodes["a"].up = False
    cluster._targets.clear()  # a new allocator has no earlier scrape
    cluster.restart()
    timeline.run(2 * MINUTE)
    assert timeline.fired() == []
    cluster.nodes["a"].up, cluster.nodes["a"].withdrawn = True, None
    timeline.run(2 * MINUTE)
    assert cluster.get("/nodes/a")["state"] == "ready"


def test_a_stray_job_on_leased_gpus_fires_one_alert(cluster, timeline):
    cluster.start(cluster.grant(gpus=2, user="ada", select={"node": "a"}, ttl="1h"))
    for gpu in cluster.nodes["a"].gpus:
        gpu.processes.append(Process("bob", GIB))
    timeline.run(6 * MINUTE)
    assert timeline.fired() == ["GpuIntruder a"]


def test_a_lease_that_overuses_several_resources_fires_one_alert(cluster, timeline):
    greedy, modest = (cluster.grant(gpus=0.25, cpus=1, memory="2GiB") for _ in range(2))
    cluster.start(greedy, vram=30 * GIB, memory=8 * GIB, cpus=4)
    cluster.start(modest, cpus=1.5)
    timeline.run(6 * MINUTE)
    assert timeline.fired() == [f"LeaseOveruse {greedy['lease']}"]
