"""What counts as free, beside leases and jobs that people start by hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from promalloc.model.units import GIB, MIB
from promalloc.site.demo import Process
from tests.support.cluster import indices, node


def free_gib(cluster):
    return cluster.get("/nodes/a")["free_memory_bytes"] / GIB


def test_a_burst_between_two_scrapes_gets_each_gpu_once(make_cluster):
    cluster = make_cluster(*(node(name, 8) for name in "abcd"))
    with ThreadPoolExecutor(40) as threads:
        replies = list(threads.map(lambda _: cluster.ask(gpus=1), range(40)))
    uuids = [reply.json["members"][0]["gpus"][0]["uuid"] for reply in replies if reply.status_code == 201]
    assert len(uuids) == len(set(uuids)) == 32
    assert [reply.json["code"] for reply in replies if reply.status_code != 201] == ["busy"] * 8
    cluster.restart()
    cluster.refusal("busy", gpus=1)


def test_gpus_filled_by_hand_at_no_load_are_not_free(make_cluster):
    host = node("a", 8)
    for gpu in host.gpus[:4]:
        gpu.processes.append(Process("server", 70 * GIB))
    cluster = make_cluster(host)
    assert indices(cluster.grant(gpus=4)) == [4, 5, 6, 7]
    problem = cluster.refusal("busy", gpus=1)
    assert "4 in unleased use, 280GiB by server (GPU 0, 1, 2, 3)" in problem["nearest"][0]["detail"]


@pytest.mark.parametrize(
    ("used", "processes", "state"),
    [(511 * MIB, [], "free"), (512 * MIB, [], "foreign"), (0, [Process("u1", MIB)], "foreign")],
)
def test_a_gpu_is_free_below_the_limit_with_no_process(make_cluster, used, processes, state):
    cluster = make_cluster(node("a", 1, gpu={"unlisted_use": used, "processes": processes}))
    assert cluster.gpus("a") == [state]
    assert cluster.ask(gpus=1).status_code == (201 if state == "free" else 409)


def test_a_share_must_fit_beside_foreign_use(make_cluster):
    cluster = make_cluster(node("a", 1, gpu={"processes": [Process("u1", 50 * GIB)]}))
    cluster.refusal("busy", gpus=0.5)
    cluster.grant(vram="29GiB")
    cluster.refusal("busy", vram="1GiB")


def test_an_unstarted_lease_counts_beside_foreign_use(make_cluster):
    cluster = make_cluster(node("a", memory=100 * GIB, processes=[Process("u1", 40 * GIB)]))
    cluster.grant(memory="50GiB")
    assert free_gib(cluster) == 10
    cluster.scrape(after=600)
    assert free_gib(cluster) == 10, "a grant never explains the use that was there before it"


@pytest.mark.parametrize(("used", "free"), [(30, 50), (50, 50), (70, 30)])
def test_a_running_job_counts_once_at_its_grant_or_its_use(make_cluster, used, free):
    cluster = make_cluster(node("a", memory=100 * GIB))
    lease = cluster.grant(memory="50GiB")
    cluster.start(lease, memory=used * GIB)
    cluster.scrape()
    assert free_gib(cluster) == free
    assert cluster.get(f"/leases/{lease['lease']}")["attributed"] is True


def test_an_unattributed_grant_explains_use_only_after_its_warm_up(make_cluster):
    cluster = make_cluster(node("a", memory=100 * GIB))
    lease = cluster.grant(memory="50GiB")
    cluster.start(lease, memory=30 * GIB, tagged=False)
    cluster.scrape()
    assert free_gib(cluster) == 20
    cluster.scrape(after=120)
    assert free_gib(cluster) == 50
    assert cluster.get(f"/leases/{lease['lease']}")["attributed"] is False


def test_a_lease_counts_only_its_grant_of_cpu(make_cluster):
    cluster = make_cluster(node("a", cpus=16))
    cluster.start(cluster.grant(cpus=4), cpus=12)
    cluster.scrape()
    assert cluster.get("/nodes/a")["free_cpus"] == 12


@pytest.mark.parametrize(("foreign", "free"), [(0.9, 16), (3.5, 12.5)])
def test_foreign_cpu_counts_from_one_core(make_cluster, foreign, free):
    cluster = make_cluster(node("a", cpus=16, processes=[Process("u1", GIB, cpus=foreign)]))
    assert cluster.get("/nodes/a")["free_cpus"] == free


def test_a_faulty_gpu_leaves_the_others_usable(make_cluster):
    cluster = make_cluster(node("a", 8))
    cluster.nodes["a"].gpus[3].fault = "lost"
    cluster.scrape()
    assert "1 faulty, lost (GPU 3)" in cluster.refusal("busy", gpus=8)["nearest"][0]["detail"]
    assert indices(cluster.grant(gpus=7)) == [0, 1, 2, 4, 5, 6, 7]
    cluster.refusal("busy", vram="1GiB")


def test_a_gpu_with_an_impossible_reading_is_unknown(make_cluster):
    cluster = make_cluster(node("a", 1))
    cluster.nodes["a"].gpus[0].unlisted_use = float("nan")
    cluster.scrape()
    assert cluster.gpus("a") == ["unknown"]
    cluster.refusal("busy", gpus=1)
    cluster.refusal("busy", vram="1GiB")


def test_renaming_a_machine_frees_nothing(make_cluster):
    cluster = make_cluster(node("a", 1, cpus=4))
    cluster.grant(gpus=1, cpus=4)
    cluster.nodes["a"].name = "renamed"
    cluster.scrape()
    assert cluster.get("/nodes/renamed")["state"] == "ready"
    cluster.refusal("busy", gpus=1)
    cluster.refusal("busy", cpus=1)


def test_gpus_that_change_places_stay_with_their_leases(make_cluster):
    cluster = make_cluster(node("a", 2))
    first = cluster.grant(gpus=1)["members"][0]["gpus"][0]
    cluster.nodes["a"].gpus.reverse()
    cluster.scrape()
    assert cluster.grant(gpus=1)["members"][0]["gpus"][0]["uuid"] != first["uuid"]
