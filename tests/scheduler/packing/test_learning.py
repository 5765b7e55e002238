"""`pack` keeps free what the requests so far have needed."""

from random import Random

import pytest

from benchmarks.packing.books import Books, Grant, WrongDecision
from benchmarks.packing.placers import BestFit, Pack
from benchmarks.packing.runs import fill, replay
from benchmarks.packing.traces import Job, Node
from promalloc.model.units import GIB
from promalloc.scheduler.packing import training as demand
from promalloc.scheduler.packing.share_prices import share_values
from tests.support.cluster import indices, node, nodes_of

T4 = {"model": "Tesla T4"}


def two_models(make_cluster, rules="version: 1"):
    """With no history a job goes to `t4`, which has the fewest free GPUs."""
    return make_cluster(node("t4", 2, gpu=T4), node("big", 8), rules=rules)


def teach(cluster, times=20, **request):
    for _ in range(times):
        if (reply := cluster.ask(**request)).status_code == 201:
            cluster.release(reply.json, stopped=True)
    cluster.run_loops("packing")


def next_node(cluster, **request):
    return nodes_of(cluster.grant(dry_run=True, **({"gpus": 1} | request)))[0]


def test_a_model_that_is_asked_for_by_name_is_kept_for_those_who_do(make_cluster):
    cluster = two_models(make_cluster)
    assert next_node(cluster) == "t4"
    teach(cluster, gpus=1, gpu_model="T4")
    assert next_node(cluster) == "big"
    cluster.scrape()
    assert next_node(cluster) == "big"


def test_refused_requests_count_and_dry_runs_and_repeats_do_not(make_cluster):
    cluster = two_models(make_cluster)
    teach(cluster, gpus=1, gpu_model="T4", dry_run=True)
    for _ in range(20):
        reply = cluster.http.post(
            "/allocate", json={"gpus": 0.1, "gpu_model": "T4"}, headers={"Idempotency-Key": "k"}
        )
    cluster.release(reply.json, stopped=True)
    cluster.run_loops("packing")
    assert next_node(cluster) == "t4"
    teach(cluster, gpus=1, gpu_model="T4", workers=2)
    assert next_node(cluster) == "big"


def test_an_operator_s_preference_comes_first(make_cluster):
    cluster = two_models(make_cluster, "version: 1\nrules: [{prefer: [{match: {name: t4}}]}]")
    teach(cluster, gpus=1, gpu_model="T4")
    assert next_node(cluster) == "t4"


def test_what_was_learned_outlasts_new_hardware_and_a_restart(make_cluster):
    cluster = two_models(make_cluster)
    for _ in range(8):
        cluster.grant(gpus=0.1, gpu_model="T4")
    cluster.run_loops("packing")
    cluster.nodes["new"] = node("new")
    cluster.scrape()
    cluster.run_loops("packing")
    assert next_node(cluster) == "big"
    cluster.restart()
    assert next_node(cluster) == "t4"
    cluster.run_loops("packing")
    assert next_node(cluster) == "big"


def test_a_workload_that_has_passed_is_forgotten(make_cluster, monkeypatch):
    monkeypatch.setattr(demand, "HISTORY_LENGTH", 20)
    cluster = two_models(make_cluster)
    teach(cluster, gpus=1, gpu_model="T4")
    teach(cluster, gpus=1)
    assert next_node(cluster) == "t4"


def test_a_job_with_no_gpu_goes_where_its_cores_strand_none(make_cluster):
    cluster = make_cluster(node("lean", 2, cpus=16), node("rich", 4, cpus=128))
    assert next_node(cluster, gpus=0, cpus=12) == "lean"
    teach(cluster, gpus=1, cpus=8)
    assert next_node(cluster, gpus=0, cpus=12) == "rich"


def test_a_share_leaves_a_gap_that_others_can_use(make_cluster):
    cluster = make_cluster(node("a", 2))
    assert [indices(cluster.grant(gpus=share)) for share in (0.6, 0.5)] == [[0], [1]]
    assert indices(cluster.grant(gpus=0.1, dry_run=True)) == [0]
    teach(cluster, gpus=0.4)
    assert indices(cluster.grant(gpus=0.1, dry_run=True)) == [1]


@pytest.mark.parametrize(("leases_end", "chosen"), [(False, "roomy"), (True, "full")])
def test_free_gpus_are_consolidated_for_large_jobs_only_where_leases_end(make_cluster, leases_end, chosen):
    """On `full` the job takes cores that the other free GPU needs, but `roomy` is nearly whole again."""
    cluster = make_cluster(node("full", 8, cpus=64), node("roomy", 8, cpus=96), node("spare", 8, cpus=64))
    cluster.grant(gpus=6, cpus=40, select={"node": "full"})
    cluster.grant(gpus=1, cpus=1, select={"node": "roomy"})
    if not leases_end:
        cluster.grant(gpus=8)
    teach(cluster, times=80, gpus=8, cpus=32)
    teach(cluster, times=48, gpus=1, cpus=12, workers=4)
    assert next_node(cluster, cpus=20) == chosen


def test_a_node_is_kept_whole_before_any_lease_has_ended_or_any_job_has_asked_for_one(make_cluster):
    """The first jobs may be the ones that stay longest."""
    cluster = make_cluster(node("used", 8, cpus=80), node("whole", 8, cpus=128))
    for _ in range(8):
        cluster.grant(gpus=0.5, cpus=5)
    cluster.run_loops("packing")
    assert next_node(cluster, cpus=13) == "used"


@pytest.mark.parametrize(("leases_end", "gpu"), [(False, 1), (True, 0)])
def test_a_share_spoils_a_gap_to_keep_a_gpu_whole_only_where_leases_end(make_cluster, leases_end, gpu):
    cluster = make_cluster(node("a", 2), node("t4", 8, gpu=T4))
    cluster.grant(gpus=0.5, select={"node": "a"})
    if not leases_end:
        cluster.grant(gpus=8)
    for share in (0.5, 0.2):
        teach(cluster, times=64, gpus=share, gpu_model="T4")
    assert indices(cluster.grant(gpus=0.4, select={"node": "a"})) == [gpu]


def test_a_model_that_had_run_out_is_still_kept_when_it_comes_free(make_cluster, monkeypatch):
    monkeypatch.setattr(demand, "_SPARE_GPUS", 1e-4)  # as scarce as on a huge cluster
    cluster = two_models(make_cluster)
    lease = cluster.grant(gpus=2)
    teach(cluster, gpus=1, gpu_model="T4", workers=2)
    teach(cluster, gpus=1)
    cluster.release(lease, stopped=True)
    assert next_node(cluster) == "big"


@pytest.mark.parametrize("asked", [{"cpus": 1}, {"gpus": 64}, {"vram": "1000GiB"}, {"total": {"gpus": 2}}])
def test_requests_that_say_nothing_of_use_change_nothing(make_cluster, asked):
    cluster = two_models(make_cluster)
    teach(cluster, **asked)
    assert next_node(cluster) == "t4"


def test_a_share_that_nothing_completes_is_priced_as_a_whole_gpu():
    values = share_values({800: 10, 500: 10})
    assert values[[499, 500, 799, 800]] == pytest.approx([0, 0.5, 0.5, 0.98], abs=1e-5)


def some_workload(seed):
    """Amounts from ranges, so that hardly two jobs are alike."""
    random = Random(seed)
    sorts = [
        Node(64_000, 512 * GIB, 8, "A"),
        Node(96_000, 256 * GIB, 4, "B"),
        Node(24_000, 128 * GIB, 2, "C"),
    ]
    jobs = []
    for number in range(1200):
        gpus = random.choice((0, *[random.randrange(100, 900)] * 4, 1000, 1000, 1000, 2000))
        cpus = int(random.uniform(2, 14) * (gpus or 1000))
        models = ("C",) if gpus and random.random() < 0.12 else ()
        times = number, number + random.randrange(300)
        jobs.append(Job(gpus, cpus, int(cpus * random.uniform(0.002, 0.008) * GIB), models, times))
    return sorts * 30, jobs


def test_it_fills_a_cluster_further_than_best_fit():
    ours, theirs = (fill(placer, *some_workload(1), seed=1) for placer in (Pack, BestFit))
    assert ours[100] > theirs[100] + 2


def test_it_grants_no_less_than_best_fit_while_jobs_come_and_go():
    ours, theirs = (replay(placer, *some_workload(2), seed=2) for placer in (Pack, BestFit))
    assert theirs[0] <= ours[0] < 100


@pytest.mark.parametrize(
    ("job", "grant"),
    [
        (Job(600, 0, 0), Grant(0, (0,))),
        (Job(2000, 0, 0), Grant(0, (1, 1))),
        (Job(1000, 5000, 0), Grant(0, (1,))),
        (Job(1000, 0, 0, ("B",)), Grant(0, (1,))),
        (Job(1000, 0, 0), None),
    ],
)
def test_the_benchmark_notices_a_wrong_decision(job, grant):
    books = Books([Node(4000, GIB, 2, "A")])
    books.enter(Job(500, 0, 0), Grant(0, (0,)))
    with pytest.raises(WrongDecision):
        books.enter(job, grant)
