"""Quotas for each user in a team, on GPU models and on GPU-hours, and GPUs that are kept for short jobs."""

from random import Random

import pytest

from promalloc.model.periods import Period
from promalloc.site.demo import Process
from tests.support.cluster import indices, node, nodes_of

A100 = {"model": "NVIDIA A100-SXM4-80GB"}
KEPT = "version: 1\nnodes: [{match: {name: a}, reserve: {gpus: 2, for: {max_runtime: {max: 2h}}}}]"


@pytest.fixture
def with_quotas(make_cluster):
    def make(quotas):
        return make_cluster(node("h", 8), node("a", 4, gpu=A100), rules=f"version: 1\nquotas: {quotas}")

    return make


def test_a_user_s_quota_in_a_team_counts_only_that_team_s_leases(with_quotas):
    cluster = with_quotas("[{team: s, user: '*', gpus: 2}, {team: s, user: Bob, gpus: 3}]")
    cluster.grant(user="ann", team="other", gpus=4)
    cluster.grant(user="ann", team="S", gpus=2)
    assert (
        "user 'Ann' in team 's' has a quota of 2"
        in cluster.refusal("over_quota", user="Ann", team="s", gpus=1)["detail"]
    )
    cluster.grant(user="bob", team="s", gpus=3)


@pytest.mark.parametrize(
    "asked",
    [
        {"gpus": 1},
        {"gpus": 0.5},
        {"vram": "8GiB"},
        {"total": {"gpus": 2}},
        {"groups": {"x": {"gpus": 1}}},
        {"gpus": 1, "mix_models": True},
    ],
)
def test_a_job_gets_another_model_once_one_is_used_up_however_it_asks(with_quotas, asked):
    cluster = with_quotas("[{team: '*', gpu_model: H100, gpus: 2}]")
    cluster.grant(gpus=2, gpu_model="H100")
    assert nodes_of(cluster.grant(**asked)) == ["a"]
    assert (
        "2 GPUs of the model H100" in cluster.refusal("over_quota", **asked, select={"node": "h"})["detail"]
    )


def test_a_job_that_only_a_closed_model_could_serve_is_told_so(with_quotas):
    cluster = with_quotas("[{user: '*', gpu_model: H100, gpus: 4}]")
    assert "H100" in cluster.refusal("denied", gpus=8)["detail"]
    assert cluster.ask(gpus=8, wait=True).status_code == 403
    cluster.refusal("never_fits", gpus=9)
    cluster.grant(gpus=4, gpu_model="A100", user="bob")
    cluster.grant(gpus=4)
    assert "quota on H100" in cluster.refusal("over_quota", gpus=1)["detail"]


def test_small_jobs_cannot_starve_one_that_waits_for_a_model_s_quota(with_quotas):
    cluster = with_quotas("[{team: t, gpu_model: H100, gpus: 4}]")
    first, second = (cluster.grant(team="t", gpus=2, gpu_model="H100") for _ in range(2))
    large = cluster.queue(team="t", gpus=4, gpu_model="H100")
    cluster.release(first, stopped=True)
    cluster.wait(1)
    cluster.refusal("over_quota", team="t", gpus=1, gpu_model="H100")
    assert nodes_of(cluster.grant(team="t", gpus=1)) == ["a"]
    cluster.release(second, stopped=True)
    cluster.wait(1)
    assert cluster.state_of(large) == "active"


def test_one_team_s_closed_model_does_not_hold_up_the_same_job_of_another(with_quotas):
    cluster = with_quotas("[{team: t, gpu_model: H100, gpus: 1}]")
    cluster.grant(team="t", gpus=1, gpu_model="H100")
    blocker = cluster.grant(team="u", gpus=7)
    cluster.grant(team="u", gpus=4)
    limited, free = cluster.queue(team="t", gpus=1, priority=1), cluster.queue(team="u", gpus=1)
    cluster.release(blocker, stopped=True)
    cluster.wait(1)
    assert (cluster.state_of(limited), cluster.state_of(free)) == ("queued", "active")


def test_a_reservation_counts_against_a_model_s_quota(with_quotas):
    cluster = with_quotas("[{user: '*', gpu_model: H100, gpus: 2}]")
    assert nodes_of(cluster.reserve(3600, "1h", gpus=3)) == ["a"]
    cluster.reserve(3600, "1h", gpus=2, gpu_model="H100")
    cluster.refusal("over_quota", gpus=1, gpu_model="H100")
    cluster.grant(gpus=2, gpu_model="H100", max_runtime="10m")


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_requests_takes_more_of_a_model_than_its_quota(with_quotas, seed):
    cluster, random = with_quotas("[{team: '*', gpu_model: H100, gpus: 3}]"), Random(seed)
    for _ in range(60):
        shape = random.choice(
            [{"gpus": 1}, {"gpus": 2}, {"gpus": 0.5}, {"gpus": 2, "workers": 2, "mix_models": True}]
        )
        cluster.ask(**shape, team=random.choice("xy"), wait=True)
        live = cluster.get("/leases?state=active")["leases"]
        for team in "xy":
            gpus = (
                gpu
                for each in live
                if each["team"] == team
                for member in each["members"]
                for gpu in member["gpus"]
            )
            assert sum(gpu["share"] for gpu in gpus if "H100" in gpu["model"]) <= 3
        if live and random.random() < 0.7:
            cluster.release(random.choice(live), stopped=True)
        cluster.scrape(after=1)


def test_spent_gpu_hours_start_no_job_until_the_next_period_and_end_none(with_quotas):
    cluster = with_quotas("[{team: t, gpu_hours: 4, per: month}]")
    running = cluster.grant(team="t", gpus=4, ttl="60d", max_runtime="2h")
    cluster.scrape(after=3500)
    cluster.grant(team="t", gpus=1, dry_run=True)
    cluster.scrape(after=200)
    refusal = cluster.refusal("over_quota", team="t", gpus=1)
    assert "4 GPU-hours a month" in refusal["detail"] and refusal["estimated_start"] == "2027-02-01T00:00:00Z"
    longer = cluster.http.post(f"/leases/{running['lease']}/renew", json={"max_runtime": "9h"})
    assert (longer.json["code"], cluster.state_of(running)) == ("over_quota", "active")
    cluster.grant(team="t", cpus=1)
    cluster.release(running, stopped=True)

    cluster.restart()
    waiting = cluster.queue(team="t", gpus=1, ttl="60d")
    assert waiting["queue"]["hold"] is None
    cluster.scrape(after=Period.MONTH.end(cluster.now) - cluster.now - 10)
    cluster.run_loops("usage", "past use", "queue")
    assert cluster.state_of(waiting) == "queued"
    cluster.wait(11)
    assert cluster.state_of(waiting) == "active"


def test_a_new_quota_counts_the_hours_before_it_and_may_be_on_one_model(with_quotas):
    cluster = with_quotas("[]")
    lease = cluster.grant(gpus=8, ttl="2h")
    cluster.scrape(after=3600)
    cluster.release(lease, stopped=True)
    cluster.set_rules(
        "version: 1\nquotas: [{user: '*', gpu_model: H100, gpu_hours: 5, per: week, borrow: true}]"
    )
    cluster.refusal("over_quota", gpus=1, gpu_model="H100")
    assert nodes_of(cluster.grant(gpus=1)) == ["a"]
    cluster.grant(gpus=1, gpu_model="H100", preemptible=True)


def test_any_two_usable_gpus_are_kept(make_cluster):
    cluster = make_cluster(node("a", 8), rules=KEPT)
    assert (
        "keeps 2 GPUs for jobs whose max_runtime is at most 2h"
        in cluster.refusal("never_fits", gpus=7)["nearest"][0]["detail"]
    )
    cluster.refusal("never_fits", gpus=1, workers=7, colocate=True)
    cluster.nodes["a"].gpus[7].fault = "xid_79"
    cluster.nodes["a"].gpus[6].processes.append(Process("bob", 2**32))
    cluster.scrape()
    cluster.refusal("busy", gpus=5)
    assert indices(cluster.grant(gpus=4)) == [0, 1, 2, 3]
    assert indices(cluster.grant(gpus=2, max_runtime="2h")) == [4, 5]


def test_a_short_job_cannot_grow_into_a_long_one_on_kept_gpus(make_cluster):
    cluster = make_cluster(node("a", 4), rules=KEPT)
    long, short = cluster.grant(gpus=2), cluster.grant(gpus=1, max_runtime="1h")

    def extend(limit):
        return cluster.http.post(f"/leases/{short['lease']}/renew", json={"max_runtime": limit}).status_code

    assert (extend("2h"), extend("9h")) == (200, 409)
    cluster.release(long, stopped=True)
    assert extend("9h") == 200


def test_a_promised_start_leaves_room_for_the_kept_gpus(make_cluster):
    cluster = make_cluster(node("a", 8), rules=KEPT)
    running = [cluster.grant(gpus=2, max_runtime="1h"), cluster.grant(gpus=2, max_runtime="3h")]
    large = cluster.queue(gpus=6, ttl="1d")
    cluster.wait(1)
    assert cluster.get(f"/leases/{large['lease']}")["queue"]["hold"]["starts_by"]
    cluster.refusal("busy", gpus=1)
    for each in running:
        cluster.release(each, stopped=True)
    cluster.wait(1)
    assert cluster.state_of(large) == "active"


def test_a_reservation_s_hours_must_fit_the_budget_of_each_of_its_periods(with_quotas):
    cluster = with_quotas("[{team: s, gpu_hours: 10, per: day}]")
    midnight = Period.DAY.end(cluster.now) - cluster.now

    def refusal(after, duration, gpus):
        asked = {"start": cluster.time_in(after), "duration": duration, "gpus": gpus, "team": "s"}
        return cluster.http.post("/reservations", json=asked).json["code"]

    assert refusal(midnight, "24h", 8) == "denied"
    cluster.reserve(midnight - 3600, "2h", gpus=8, team="s")
    assert refusal(midnight + 7200, "3h", 1) == "over_quota"
    cluster.reserve(midnight + 7200, "2h", gpus=1, team="s")
    cluster.grant(gpus=1, team="s", max_runtime="3h", ttl="3h")
    cluster.scrape(after=7200)
    assert refusal(3600, "1h", 1) == "over_quota"
