"""After a restart, grants begin before all of a large fleet has been read."""

import pytest

from promalloc.model.snapshot import Snapshot
from promalloc.telemetry import prometheus, shards
from promalloc.telemetry.source import TelemetryError
from tests.support.cluster import node, nodes_of
from tests.telemetry.nodes import scraped


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(node("a", 2), node("b", 2), node("c", 4))


def restart_and_read_only(cluster, *parts):
    """Restarts with a read that publishes these partial lists of targets, and then fails."""
    reports = cluster.read(None).reports

    def read(policy, on_part):
        for names in parts:
            on_part(Snapshot(tuple(each for each in reports if each.spec.instance.split(":")[0] in names)))
        raise TelemetryError("Prometheus is slow")

    cluster.read = read
    cluster.restart()
    del cluster.read


def test_a_request_that_fits_the_nodes_read_so_far_is_granted_and_others_must_retry(cluster):
    cluster.grant(gpus=1, select={"node": "a"})
    restart_and_read_only(cluster, ["a"])
    assert cluster.get("/nodes/c")["state"] == "stale"
    assert cluster.http.get("/-/ready").status_code == 503
    assert nodes_of(cluster.grant(gpus=1)) == ["a"]
    for request in ({"gpus": 1}, {"gpus": 4}, {"gpus": 4, "wait": True}):
        reply = cluster.ask(**request)
        assert (reply.status_code, reply.json["code"]) == (503, "telemetry_stale")
        assert "must read more of the nodes" in reply.json["detail"]

    cluster.scrape()
    assert nodes_of(cluster.grant(gpus=4)) == ["c"]
    assert cluster.get("/events?kind=node,gpu,reboot")["events"] == []


def test_a_partial_read_lets_no_request_overtake_the_queue(cluster):
    cluster.grant(gpus=1, select={"node": "c"})
    waiting = cluster.queue(gpus=4)
    restart_and_read_only(cluster, ["a"])
    cluster.refusal("telemetry_stale", gpus=1)
    cluster.wait(1)
    assert cluster.get(f"/leases/{waiting['lease']}")["queue"]["hold"]["nodes"] == ["c"]


def test_a_lease_on_an_unread_node_does_not_expire(cluster):
    lease = cluster.grant(gpus=4, ttl="1m", max_runtime="1m")
    cluster.start(lease)
    cluster.scrape(after=3000)
    restart_and_read_only(cluster, ["a"])
    cluster.wait(1)
    assert cluster.state_of(lease) == "orphaned"


def test_a_node_that_changed_waits_for_the_whole_read(cluster):
    cluster.nodes["a"].cpus += 1
    cluster.service.refresher.refresh = lambda: None  # the allocator is down
    cluster.scrape()
    restart_and_read_only(cluster, ["a", "b"])
    assert nodes_of(cluster.grant(gpus=2)) == ["b"]
    cluster.refusal("telemetry_stale", gpus=2)


@pytest.mark.parametrize(
    ("name", "gpus_of", "was_seen"),
    [("c", "new", False), ("new", "c", False), ("new", "c", True), ("b", "c", False)],
    ids=["a name twice", "a GPU twice", "a GPU twice, as stored", "a GPU has moved"],
)
def test_nothing_is_granted_while_a_machine_may_conflict_with_an_unread_one(cluster, name, gpus_of, was_seen):
    machine, target = node(name), "b" if name == "b" else "new"
    machine.gpus, cluster.nodes[target] = node(gpus_of, 2).gpus, machine
    if not was_seen:
        cluster.service.refresher.refresh = lambda: None
    cluster.scrape()
    restart_and_read_only(cluster, ["a"], ["a", target])
    cluster.refusal("telemetry_stale", cpus=1)


def test_prometheus_is_read_in_growing_parts_with_unknown_targets_first(tmp_path, make_reader, monkeypatch):
    for module in (prometheus, shards):
        monkeypatch.setattr(module, "SHARD_TARGETS", 2)
    fleet = [(node(f"n{at}", 1), {"instance": f"n{at}:1"}) for at in range(11)]
    with scraped(tmp_path, {"promalloc": fleet}) as server:
        reader = make_reader(server.url)
        reader.until_states(**{each.name: "ready" for each, _ in fleet})
        reader.restart()
        refresher, ready, take_part = reader.service.refresher, [], reader.service.refresher._take_part

        def look(part):
            take_part(part)
            ready.append(list(reader.states().values()).count("ready"))
            assert reader.dry_run(gpus=1)["candidates"] == ready[-1]

        refresher._take_part = look
        reader.refresh()
        reader.refresh()
        assert ready == [2, 4, 8]
        assert set(reader.states().values()) == {"ready"}

        reader.restart()
        refresher, parts = reader.service.refresher, []
        refresher.source._known_instances.remove("n7:1")
        refresher.source.read(refresher.rules.policy, parts.append)
        assert [len(part.reports) for part in parts] == [3, 5, 9]
        assert "n7" in [report.spec.name for report in parts[0].reports]
