"""What the operators' rules do to a placement."""

import pytest

from promalloc.model.snapshot import Signal
from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import indices, node, nodes_of


def rules(*entries, top=""):
    return f"version: 1\n{top}\nrules:\n" + "".join(f"  - {{{entry}}}\n" for entry in entries)


@pytest.mark.parametrize(
    "test",
    [
        "name: 'g*'",
        "label.rack: [r2, r3]",
        "label.rack: {not: r1}",
        "cpu.cores: {min: 65}",
        "cpu.free: {min: 65}",
        "cpu.load: {max: 1}",
        "memory.total: {min: 1TiB}",
        "memory.free: {min: 600GiB}",
        "disk.free: {min: 2TiB}",
        "gpu.model: H100",
        "gpu.memory: {min: 80GB}",
        "gpu.free_memory: {min: 30GiB}",
        "gpu.utilization: {max: 0.1}",
        "gpu.temperature: {max: 60}",
        "gpu.compute_capability: {min: 8.0}",
    ],
)
def test_a_requirement_removes_what_fails_it_and_is_named(make_cluster, test):
    weak = {"model": "T4", "memory": 16 * GIB, "utilization": 0.5, "temperature": 70, "compute_capability": 7}
    cluster = make_cluster(
        node("bad", 1, gpu=weak, labels={"rack": "r1"}, processes=[Process("u1", GIB, cpus=2)]),
        node("good", 2, cpus=128, memory=1024 * GIB, disk_free=2048 * GIB, labels={"rack": "r2"}),
        rules=rules(f"name: picky, require: {{{test}}}"),
    )
    assert nodes_of(cluster.grant(gpus=1, dry_run=True)) == ["good"]
    (reason,) = cluster.ask(gpus=1, workers=2, mix_models=True).json["reasons"]
    assert (reason["rule"], reason["nodes"]) == ("picky", 1)


def test_a_gpu_test_removes_gpus_and_not_nodes(make_cluster):
    host = node("a", 3)
    host.gpus[1].temperature = 95
    cluster = make_cluster(host, rules=rules("require: {gpu.temperature: {max: 85}, gpu.index: {not: 0}}"))
    assert indices(cluster.grant(gpus=1)) == [2]
    cluster.refusal("busy", gpus=1)
    cluster.refusal("never_fits", gpus=3)
    cluster.grant(cpus=1)


@pytest.mark.parametrize(("test", "status"), [("{max: 85}", 409), ("{max: 85, missing: allow}", 201)])
def test_a_missing_reading_fails_unless_it_is_allowed(make_cluster, test, status):
    blind = node("a", 1, gpu={"temperature": None})
    cluster = make_cluster(blind, rules=rules(f"require: {{gpu.temperature: {test}}}"))
    assert cluster.ask(gpus=1).status_code == status


def test_every_rule_whose_when_fits_applies(make_cluster):
    cluster = make_cluster(
        node("a"),
        rules=rules(
            "name: always",
            "name: gangs, when: {workers: {min: 2}}",
            "name: vision, when: {team: vision, cpus: {max: 2}}",
        ),
    )
    assert cluster.grant(team="vision", cpus=2, dry_run=True)["rules"] == ["always", "vision"]
    assert cluster.grant(team="vision", cpus=3, dry_run=True)["rules"] == ["always"]


def test_weights_mean_the_same_for_bytes_as_for_load(make_cluster):
    roomy = node("roomy", memory=2048 * GIB, processes=[Process("u1", GIB, cpus=0.5)])
    cluster = make_cluster(roomy, node("quiet"))
    for weight, chosen in ((2, "quiet"), (0.5, "roomy")):
        cluster.set_rules(rules(f"prefer: [{{high: memory.free}}, {{low: cpu.load, weight: {weight}}}]"))
        assert nodes_of(cluster.grant(dry_run=True)) == [chosen]


def test_a_preference_picks_gpus_too_and_never_refuses(make_cluster):
    host = node("b", 3)
    host.gpus[2].temperature = 20
    cluster = make_cluster(node("a", 1), host, rules=rules("prefer: [{low: gpu.temperature}]"))
    first = cluster.grant(gpus=1)
    assert (nodes_of(first), indices(first)) == (["b"], [2])
    cluster.grant(gpus=1, workers=2)


@pytest.mark.parametrize(("last", "used"), [("pack", ["a", "a", "a"]), ("balance", ["a", "b", "a"])])
def test_the_last_strategy_decides(make_cluster, last, used):
    text = rules("strategy: balance", "strategy: pack", f"strategy: {last}")
    cluster = make_cluster(node("a", 4), node("b", 4), rules=text)
    assert [cluster.grant(gpus=1)["head"]["node"] for _ in range(3)] == used


def test_a_signal_that_cannot_be_read_is_missing(make_cluster):
    text = rules("require: {signal.flaps: {max: 1}}", top="signals: {flaps: {query: up, missing: 0}}")
    cluster = make_cluster(node("a"), node("b"), rules=text)
    cluster.refusal("busy")
    cluster.signals["flaps"] = Signal({"a": 4}, default=0)
    cluster.scrape()
    assert nodes_of(cluster.grant()) == ["b"]


def test_defaults_fill_only_what_is_left_out_and_cannot_dodge_a_rule(make_cluster):
    cluster = make_cluster(
        node("a"),
        rules=rules(
            "defaults: {cpus: 4, memory: 8GiB, ttl: 5m}",
            "name: small, when: {team: guests, cpus: {min: 3}}, deny: Guests get two cores.",
        ),
    )
    lease = cluster.grant(cpus=1)
    assert (lease["members"][0]["cpus"], lease["members"][0]["memory_bytes"]) == (1, 8 * GIB)
    assert lease["ttl_seconds"] == 300
    reply = cluster.ask(team="guests")
    assert (reply.status_code, reply.json["code"], reply.json["rule"]) == (403, "denied", "small")
    assert "Guests get two cores." in reply.json["detail"]


def test_the_lowest_max_runtime_holds(make_cluster):
    cluster = make_cluster(node("a"), rules=rules("max_runtime: 2h", "max_runtime: 1d"))
    limits = [cluster.grant(max_runtime=asked)["max_runtime_seconds"] for asked in (None, "1h", "3h")]
    assert limits == [7200, 3600, 7200]


def test_a_renewal_is_no_way_around_a_limit_on_ttl(make_cluster):
    cluster = make_cluster(node("a"), rules=rules("when: {ttl: {min: 2h}}, deny: Renew more often."))
    assert cluster.http.post(cluster.grant(ttl="1h")["renew_url"], json={"ttl": "1d"}).status_code == 403


def test_node_entries_label_reserve_and_keep_the_leader_away(make_cluster):
    desks = """version: 1
nodes:
  - match: {name: "a-ws*"}
    labels: {pool: desks}
    head_eligible: false
    idle_below: 1GiB
    reserve: {cpus: 2, memory: 8GiB}
"""
    desk = node("a-ws1", 1, gpu={"unlisted_use": GIB - 1}, cpus=8, memory=32 * GIB, labels={"pool": "x"})
    cluster = make_cluster(desk, node("b", 1), rules=desks)
    shown = cluster.get("/nodes/a-ws1")
    assert (shown["labels"]["pool"], shown["free_cpus"], shown["free_memory_bytes"]) == ("desks", 6, 24 * GIB)
    assert cluster.grant(gpus=1, workers=2)["head"]["node"] == "b"
