"""The page, the command line, the metrics and `doctor` agree, and what the page offers can be had."""

import json
from collections import Counter
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from promalloc.model.units import GIB
from promalloc.site.demo import Process, mixed_fleet
from tests.support.cluster import node
from tests.support.running import served
from tests.web.auth.guarded import promalloc

RULES = """version: 1
timezone: UTC
nodes:
  - {match: {name: "*02-a100"}, reserve: {gpus: 2, for: {max_runtime: {max: 2h}}}}
  - {match: {name: "*04-desk"}, available: "20:00-22:00"}
  - {match: {name: "*03-l40s"}, owner: {team: others}}
quotas: [{user: anonymous, gpu_model: A100-SXM4-80GB, gpus: 9}]
rules: [{require: {gpu.temperature: {max: 90}}}, {defaults: {cpus: 16}}]"""


def busy_cluster(make_cluster, seed):
    random, cluster = Random(seed), make_cluster(*mixed_fleet(10), rules=RULES)
    cluster.reserve(60, "4h", gpus=2, gpu_model="A100-SXM4-80GB", select={"node": "demo-08-a100"}, user="cy")
    cluster.reserve(86400, "4h", gpus=1, gpu_model="H100", user="cy")
    cluster.grant(gpus=random.randint(1, 7), gpu_model="H100", max_runtime="3h", ttl="3h", user="ann")
    cluster.grant(gpus=0.5, gpu_model="A100-SXM4-80GB", user="ann")
    cluster.queue(gpus=8, workers=3, gpu_model="H100", max_runtime="1h", user="bob")
    for _ in range(3):
        gpu = random.choice(
            [gpu for each in cluster.nodes.values() for gpu in each.gpus if "H100" not in gpu.model]
        )
        gpu.temperature = 95
    cluster.scrape(after=30)
    cluster.scrape(after=40)
    return cluster


def samples(cluster, metric):
    families = text_string_to_metric_families(cluster.http.get("/metrics").text)
    return [
        each for family in families for each in family.samples if each.name == f"promalloc_allocator_{metric}"
    ]


def printed(cluster, *command):
    with served(cluster) as url:
        return json.loads(promalloc(*command, "--url", url, "--json").stdout)


def test_all_count_the_same_states(make_cluster):
    cluster = busy_cluster(make_cluster, 0)
    page = cluster.get("/page/map")
    counted = [
        Counter(gpu["state"] for each in nodes for gpu in each["gpus"] if gpu["state"] != "split")
        for nodes in (page["nodes"], printed(cluster, "nodes")["nodes"])
    ]
    counted += [Counter(each["gpu_states"]) for each in (page["summary"]["cluster"], cluster.get("/cluster"))]
    counted.append(Counter({each.labels["state"]: each.value for each in samples(cluster, "gpus")}))
    assert all(each == counted[0] for each in counted)
    assert {"held", "reserved", "kept", "unavailable", "free"} <= counted[0].keys()


@pytest.mark.parametrize(("terms", "figure"), [({}, "gpus"), ({"max_runtime": "1h"}, "for_an_hour")])
@pytest.mark.parametrize("seed", range(3))
def test_exactly_as_many_gpus_are_granted_as_the_page_offers(make_cluster, seed, terms, figure):
    cluster = busy_cluster(make_cluster, seed)
    for at in range(len(cluster.get("/page/map")["available"])):
        offer, granted = cluster.get("/page/map")["available"][at], 0
        while cluster.ask(gpus=1, gpu_model=offer["model"], **terms).status_code == 201:
            granted += 1
        assert granted == offer[figure], offer
    assert len(cluster.get("/leases?user=anonymous")["leases"]) > 5


def test_all_report_the_same_trouble(make_cluster):
    cluster = make_cluster(*(node(name, 2) for name in "abcde"))
    leases = {name: cluster.grant(gpus=2, select={"node": name})["lease"] for name in "abcd"}
    cluster.nodes["a"].gpus.pop()
    cluster.nodes["b"].booted_at += 1000
    cluster.nodes["c"].up = False
    cluster.nodes["d"].gpus[0].fault = "xid_48"
    cluster.nodes["e"].gpus[0].processes.append(Process("bob", GIB))
    cluster.scrape()
    trouble = cluster.get("/trouble")["trouble"]
    of_leases = {
        leases["a"]: "gpu_lost",
        leases["b"]: "node_rebooted",
        leases["c"]: "node_silent",
        leases["d"]: "gpu_lost",
    }
    assert {each["lease"]: each["kind"] for each in trouble if each["lease"]} == of_leases
    assert [(each["kind"], each["node"]) for each in trouble[:3]] == [
        ("down", "c"),
        ("gpu_faulty", "d"),
        ("gpu_missing", "a"),
    ]
    assert {
        each.labels["lease"]: each.labels["problem"] for each in samples(cluster, "lease_trouble")
    } == of_leases
    said = sorted((each["kind"], each["node"], each["remedy"]) for each in trouble)
    assert (
        sorted(
            (each["kind"], each["node"], each["remedy"]) for each in cluster.get("/page/trouble")["problems"]
        )
        == said
    )
    findings = printed(cluster, "doctor")["findings"]
    assert (
        sorted(
            (each["code"], each["node"], each["mend"]) for each in findings if each["severity"] == "problem"
        )
        == said
    )
    assert printed(cluster, "nodes", "a")["missing_gpus"] == [{"uuid": "GPU-a-1", "index": 1}]


def test_waits_and_preemptions_are_counted_once(make_cluster):
    cluster = make_cluster(node("a", 1), rules="version: 1\nqueue: {min_runtime: 0s}")
    victim = cluster.grant(gpus=1, preemptible=True, user="ann")
    cluster.queue(gpus=1, user="bob", team="t")
    cluster.scrape(after=20)
    cluster.scrape(after=10)
    assert [(each.labels, round(each.value)) for each in samples(cluster, "user_wait_seconds")] == [
        ({"user": "bob", "team": "t"}, 30)
    ]
    cluster.release(victim, stopped=True)
    cluster.wait(1)
    counts = [
        samples(cluster, name)[0].value
        for name in ("preemptions_total", "wait_seconds_count", "wait_seconds_sum")
    ]
    assert counts == pytest.approx([1, 1, 31], abs=1e-1)
