"""What a lease keeps of its job, and how its holder gets more time."""

import pytest

from promalloc.model.units import GIB
from tests.support.cluster import node


def run_with(cluster, lease, memory, vram, load):
    cluster.stop(lease)
    cluster.start(lease, vram=vram * GIB, memory=memory * GIB)
    cluster.nodes["a"].gpus[0].utilization = load
    cluster.scrape()


def end(cluster, lease, query):
    return cluster.http.delete(f"/leases/{lease['lease']}?{query}")


def more_time(cluster, lease, max_runtime):
    return cluster.http.post(lease["renew_url"], json={"max_runtime": max_runtime})


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(node("a", 1))


@pytest.mark.parametrize("ending", ["released", "expired", "restarted"])
def test_the_peaks_and_the_mean_load_outlast_the_lease(cluster, ending):
    lease = cluster.grant(gpus=1, memory="64GiB", ttl="2m")
    run_with(cluster, lease, memory=2, vram=30, load=0.2)
    run_with(cluster, lease, memory=8, vram=10, load=0.9)
    if ending == "restarted":
        cluster.restart()
    run_with(cluster, lease, memory=1, vram=1, load=0.4)
    cluster.run_loops("telemetry", "peaks")  # with no new scrape, this adds no reading
    if ending == "expired":
        cluster.stop(lease)
        cluster.nodes["a"].gpus[0].utilization = None
        cluster.scrape(after=200)
        cluster.scrape()
    else:
        cluster.release(lease)
    cluster.restart()
    ended = cluster.get(f"/leases/{lease['lease']}")
    assert ended["state"] == ("expired" if ending == "expired" else "released")
    assert ended["usage_summary"] == {
        "peak_memory_bytes": 8 * GIB,
        "granted_memory_bytes": 64 * GIB,
        "peak_vram_bytes": 30 * GIB,
        "granted_vram_bytes": lease["members"][0]["gpus"][0]["vram_bytes"],
        "mean_gpu_utilization": 0.5,
    }


def test_a_job_that_no_scrape_saw_has_no_figures(cluster):
    summary = cluster.release(cluster.grant(gpus=1))["usage_summary"]
    assert {value for name, value in summary.items() if not name.startswith("granted")} == {None}


def test_steady_use_is_rarely_written(cluster):
    lease = cluster.grant(gpus=1, ttl="1d")
    run_with(cluster, lease, memory=1, vram=1, load=0.5)
    before = cluster.service.store.revision()
    for _ in range(60):
        cluster.scrape()
    assert 0 < cluster.service.store.revision() - before <= 6


def test_the_first_report_of_how_it_ended_is_kept(cluster):
    lease = cluster.grant(gpus=1)
    cluster.wait(30)
    cluster.release(lease)
    end(cluster, lease, "exit_code=143&cause=time_limit")
    end(cluster, lease, "exit_code=0&cause=cancelled")
    cluster.restart()
    ended = cluster.get(f"/leases/{lease['lease']}")
    assert (ended["exit_code"], ended["running_seconds"]) == (143, 30)
    assert ended["end_reason"] == "its job reached its max_runtime"


@pytest.mark.parametrize("query", ["exit_code=256", "exit_code=x", "cause=boredom"])
def test_a_bad_outcome_ends_nothing(cluster, query):
    lease = cluster.grant(gpus=1)
    assert end(cluster, lease, query).status_code == 400 and cluster.state_of(lease) == "active"


def test_a_raised_limit_counts_from_the_grant(cluster):
    lease = cluster.grant(gpus=1, max_runtime="1m")
    cluster.wait(50)
    assert more_time(cluster, lease, "2m").json["max_runtime_seconds"] == 120
    cluster.scrape(after=60)
    assert cluster.http.post(lease["renew_url"]).status_code == 200
    cluster.wait(11)
    assert more_time(cluster, lease, "1h").status_code in (403, 410)


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        ("{name: cap, max_runtime: 2h}", "at most 2h"),
        ("{name: long, when: {max_runtime: {min: 3h}}, deny: Ask first.}", "Ask first."),
        ("{name: long, when: {max_runtime: {min: 3h}}, require: {label.pool: long}}", "label.pool must be"),
        ("{name: long, when: {max_runtime: {min: 3h}}, require: {gpu.model: T4}}", "gpu.model must be"),
    ],
)
def test_more_time_is_no_way_round_a_rule(cluster, rule, advice):
    cluster.set_rules(f"version: 1\nrules: [{rule}]")
    lease = cluster.grant(gpus=1, max_runtime="1h")
    refusal = more_time(cluster, lease, "4h").json
    assert refusal["code"] == "denied" and advice in refusal["detail"]
    assert more_time(cluster, lease, "2h").json["max_runtime_seconds"] == 7200


def test_a_rule_for_long_jobs_that_the_gpu_meets_allows_more_time(cluster):
    cluster.set_rules("version: 1\nrules: [{when: {max_runtime: {min: 3h}}, require: {gpu.model: H100}}]")
    assert more_time(cluster, cluster.grant(gpus=1, max_runtime="1h"), "4h").status_code == 200


def test_a_job_that_filled_a_gap_cannot_stay_past_the_waiting_jobs_start(make_cluster):
    cluster = make_cluster(node("a", 2))
    cluster.grant(gpus=1, max_runtime="30m")
    waiting = cluster.queue(gpus=2)
    filler = cluster.grant(gpus=1, max_runtime="10m")
    refusal = more_time(cluster, filler, "31m").json
    assert refusal["code"] == "busy" and waiting["lease"] in refusal["detail"]
    assert more_time(cluster, filler, "29m").status_code == 200
    assert more_time(cluster, waiting, "1h").json["code"] == "busy"


@pytest.mark.parametrize("limit", [{"max_runtime": "2h"}, {}])
def test_a_limit_cannot_be_lowered(cluster, limit):
    assert "only be raised" in more_time(cluster, cluster.grant(gpus=1, **limit), "1h").json["detail"]
