"""Untagged processes are credited by user and GPU, and others' processes are not taken for the holder's."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node

RECLAIM = "version: 1\nrules: [{reclaim_idle: 10m}]"


def now(cluster, lease):
    cluster.scrape()
    return cluster.get(f"/leases/{lease['lease']}")


def on_gpu(cluster, user, gib, index=0, **facts):
    cluster.nodes["a"].gpus[index].processes.append(Process(user, gib * GIB, **{"age": 0} | facts))


def free_gib(cluster):
    return cluster.get("/nodes/a")["gpus"][0]["free_vram_bytes"] // GIB


@pytest.mark.parametrize(
    ("holder", "process", "state"),
    [
        ("u1", Process("u1", GIB, cpus=1), "orphaned"),
        ("U1", Process("u1", GIB, age=5), "orphaned"),
        (None, Process("u1", GIB, cpus=1), "orphaned"),
        ("u1", Process("1234", GIB, cpus=1), "orphaned"),
        ("u1", Process("u1", GIB, age=5, idle_login=True), "expired"),
        ("u1", Process("u1", GIB, age=3600), "expired"),
        ("u1", Process("u1", GIB, age=5, cpus=1, gpu_job=True), "expired"),
        ("u1", Process("u1", GIB, "another", age=5, cpus=1), "expired"),
        ("u1", Process("u2", GIB, age=5, cpus=1), "expired"),
        (None, Process("root", GIB, age=5, cpus=1), "expired"),
    ],
)
@pytest.mark.parametrize("request_", [{"gpus": 1}, {"vram": "1GiB"}, {"cpus": 1}], ids=str)
def test_an_overdue_lease_stays_while_work_may_be_its_own(make_cluster, request_, holder, process, state):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(user=holder, ttl="10s", **request_)
    cluster.nodes["a"].processes.append(process)
    assert now(cluster, lease)["state"] == state


@pytest.mark.parametrize(
    ("user", "cpus", "state"), [("u1", 1, "active"), ("u1", 0, "expired"), ("u2", 1, "expired")]
)
def test_untagged_work_of_its_user_keeps_a_lease_from_being_idle(make_cluster, user, cpus, state):
    cluster = make_cluster(node("a", 1), rules=RECLAIM)
    lease = cluster.grant(gpus=1, user="u1")
    cluster.nodes["a"].processes.append(Process(user, GIB, age=0, cpus=cpus))
    for _ in range(4):
        cluster.scrape(after=300)
    assert cluster.state_of(lease) == state


def test_work_that_the_exporter_cannot_see_into_may_be_the_lease_s(make_cluster):
    cluster = make_cluster(node("a", 1, processes=[Process("u1", GIB, cpus=2)]), rules=RECLAIM)
    host = cluster.nodes["a"]
    shown = host.exposition
    host.exposition = lambda: "".join(line for line in shown().splitlines(True) if "_usage_" not in line)
    lease = cluster.grant(gpus=1, user="u1")
    for _ in range(4):
        cluster.scrape(after=300)
    assert (cluster.state_of(lease), now(cluster, lease)["idle_seconds"]) == ("active", None)


def test_a_failure_to_read_the_processes_is_no_sign_that_a_job_has_gone(make_cluster):
    cluster = make_cluster(node("a", 1))
    host, lease = cluster.nodes["a"], cluster.grant(gpus=1, ttl="10s")
    shown = host.exposition
    host.exposition = lambda: shown() + 'promalloc_collector_success{collector="usage"} 0\n'
    assert now(cluster, lease)["state"] == "orphaned"


@pytest.mark.parametrize("age", [0, 3600], ids=["new process", "notebook"])
def test_untagged_use_of_a_share_is_credited_and_flagged(make_cluster, age):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(vram="30GiB", user="u1")
    on_gpu(cluster, "u1", 68, age=age)
    shown = now(cluster, lease)
    assert (shown["attributed"], shown["usage"]["vram_bytes"]) == (True, 68 * GIB)
    assert shown["overuse"] == {"vram": 2.267}
    assert 'resource="vram",user="u1"} 2.26' in cluster.http.get("/metrics").text
    assert free_gib(cluster) == 11


def test_a_job_that_was_there_before_the_share_is_neither_its_own_nor_an_intruder(make_cluster):
    cluster = make_cluster(
        node("a", 1, gpu={"processes": [Process("u1", 20 * GIB), Process("u2", 10 * GIB)]})
    )
    lease = cluster.grant(vram="10GiB", user="u1")
    shown = now(cluster, lease)
    assert (shown["attributed"], shown["overuse"], shown["intruders"]) == (False, {}, [])
    assert free_gib(cluster) == 39


def test_what_a_user_adds_to_their_earlier_job_is_the_lease_s(make_cluster):
    cluster = make_cluster(node("a", 1, gpu={"processes": [Process("u1", GIB)]}))
    lease = cluster.grant(vram="30GiB", user="u1")
    on_gpu(cluster, "u1", 68)
    assert (now(cluster, lease)["overuse"], free_gib(cluster)) == ({"vram": 2.267}, 10)


@pytest.mark.parametrize("login", ["u1", "root", "another-login"])
def test_a_running_share_is_not_hidden_by_memory_that_has_gone(make_cluster, login):
    cluster = make_cluster(node("a", 1, gpu={"processes": [Process("u2", 30 * GIB)]}))
    cluster.grant(vram="30GiB", user="u3")
    lease = cluster.grant(vram="10GiB", user="u1", ttl="10s")
    cluster.nodes["a"].gpus[0].processes.clear()
    on_gpu(cluster, login, 10)
    cluster.scrape(after=3600)
    assert cluster.state_of(lease) == "orphaned"


@pytest.mark.parametrize(("client", "state"), [([Process("u1", GIB, age=0)], "active"), ([], "expired")])
def test_root_s_work_may_be_a_container_that_the_user_waits_for(make_cluster, client, state):
    cluster = make_cluster(node("a", 1), rules=RECLAIM)
    lease = cluster.grant(gpus=1, user="u1")
    cluster.nodes["a"].processes += [*client, Process("root", GIB, age=0, cpus=8)]
    for _ in range(4):
        cluster.scrape(after=300)
    assert cluster.state_of(lease) == state


def test_one_user_s_two_shares_count_their_use_once(make_cluster):
    cluster = make_cluster(node("a", 1))
    large, small = (cluster.grant(vram=size, user="u1") for size in ("30GiB", "10GiB"))
    on_gpu(cluster, "u1", 50)
    assert (now(cluster, large)["overuse"], free_gib(cluster)) == ({"vram": 1.667}, 19)
    on_gpu(cluster, "u1", 10)
    used = [now(cluster, lease)["usage"]["vram_bytes"] / GIB for lease in (large, small)]
    assert (used, free_gib(cluster)) == ([45, 15], 19)


def test_another_user_s_job_cannot_hide_within_an_unused_grant(make_cluster):
    cluster = make_cluster(node("a", 1, memory=100 * GIB))
    cluster.grant(vram="40GiB", memory="50GiB", user="u1")
    on_gpu(cluster, "u2", 30)
    cluster.nodes["a"].processes.append(Process("u2", 30 * GIB))
    cluster.scrape(after=600)
    assert (free_gib(cluster), cluster.get("/nodes/a")["free_memory_bytes"] / GIB) == (9, 20)


@pytest.mark.parametrize("tagged", [True, False])
@pytest.mark.parametrize("gpus", [1, 0.75])
def test_an_intruder_is_credited_to_its_owner_and_shown_to_all(make_cluster, gpus, tagged):
    cluster = make_cluster(node("a", 2))
    holder, other = cluster.grant(gpus=gpus, user="u1"), cluster.grant(gpus=1, user="u2")
    tag = other["lease"] if tagged else ""
    on_gpu(cluster, "u2", 7, lease=tag)
    cluster.nodes["a"].gpus[0].utilization = 0.9
    place = {"node": "a", "gpu": "GPU-a-0", "index": 0, "processes": 1, "vram_bytes": 7 * GIB}
    shown = now(cluster, holder)
    assert shown["intruders"] == [place | {"user": "u2", "lease": tag or None}]
    assert (shown["attributed"], shown["usage"]["vram_bytes"]) == (False, 0)
    assert not shown["usage"]["gpu_utilization"]
    assert cluster.get("/nodes/a")["gpus"][0]["intruders"] == shown["intruders"]
    shown = now(cluster, other)
    assert shown["trespasses"] == [place | {"user": "u1", "lease": holder["lease"]}]
    assert (shown["intruders"], shown["usage"]["vram_bytes"]) == ([], 7 * GIB)
    assert (
        f'intruder="u2",intruder_lease="{tag}",lease="{holder["lease"]}"' in cluster.http.get("/metrics").text
    )


def test_root_may_be_the_holder_s_container_until_the_holder_s_job_is_known(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1, user="u1")
    on_gpu(cluster, "root", 7)
    shown = now(cluster, lease)
    assert (shown["intruders"], shown["usage"]["vram_bytes"]) == ([], 7 * GIB)
    on_gpu(cluster, "u1", 2)
    shown = now(cluster, lease)
    assert ([each["user"] for each in shown["intruders"]], shown["usage"]["vram_bytes"]) == (
        ["root"],
        2 * GIB,
    )


def test_a_lease_whose_user_is_no_login_is_not_taken_for_idle_under_its_own_job(make_cluster):
    cluster = make_cluster(node("a", 1), rules=RECLAIM)
    lease = cluster.grant(gpus=1, user="u1@lab")
    on_gpu(cluster, "u1", 7)
    for _ in range(4):
        cluster.scrape(after=300)
    assert cluster.state_of(lease) == "active"


def test_a_sample_from_before_the_grant_shows_no_intruder(make_cluster):
    cluster = make_cluster(node("a", 1))
    before = cluster.grant(gpus=1, user="u2")
    cluster.start(before)
    cluster.scrape()
    cluster.release(before, stopped=True)
    cluster.grant(gpus=1, user="u1")
    assert cluster.get("/nodes/a")["gpus"][0]["intruders"] == []


def withdraw_and_stop_reading(host):
    host.withdrawn, shown = "repair", host.exposition
    readings = ("_gpu_memory_", "_gpu_compute_processes", "_gpu_healthy")
    host.exposition = lambda: "".join(
        line for line in shown().splitlines(True) if not any(each in line for each in readings)
    )


def test_on_a_withdrawn_node_a_lease_is_never_idle_but_an_abandoned_one_ends(make_cluster):
    cluster = make_cluster(node("a", 2), rules=RECLAIM)
    renewed, abandoned = cluster.grant(gpus=1), cluster.grant(gpus=1, ttl="10s")
    withdraw_and_stop_reading(cluster.nodes["a"])
    for _ in range(3):
        cluster.scrape(after=280)
    assert [cluster.state_of(each) for each in (renewed, abandoned)] == ["active", "expired"]


def test_a_gpu_that_was_moved_out_of_a_withdrawn_node_works_in_its_new_one(make_cluster):
    cluster = make_cluster(node("a", 1), node("b"))
    withdraw_and_stop_reading(cluster.nodes["a"])
    cluster.nodes["b"].gpus = cluster.nodes["a"].gpus
    cluster.scrape()
    assert cluster.grant(gpus=1)["head"]["node"] == "b"
