"""Renewal, release, settling, expiry and idempotency."""

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node


def renew(cluster, lease, **body):
    return cluster.http.post(lease["renew_url"], **({"json": body} if body else {}))


def with_key(cluster, key, **request):
    return cluster.http.post("/allocate", json=request, headers={"Idempotency-Key": key})


def test_a_renewal_moves_the_deadline_to_one_ttl_from_now(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1, ttl="1m")
    cluster.scrape(after=50)
    assert renew(cluster, lease).json["expires_at"] == "2027-01-15T08:01:50Z"
    cluster.scrape(after=50)
    assert cluster.state_of(lease) == "active"
    assert renew(cluster, lease, ttl="10m").json["expires_at"] == "2027-01-15T08:11:40Z"


def test_a_lease_that_is_not_renewed_expires_for_good(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1, ttl="1m")
    cluster.scrape(after=61)
    assert cluster.state_of(lease) == "expired"
    reply = renew(cluster, lease)
    assert (reply.status_code, reply.json["code"]) == (410, "lease_ended")
    assert cluster.release(lease)["state"] == "expired"
    cluster.scrape()
    cluster.grant(gpus=1)


def test_no_renewal_goes_past_max_runtime(make_cluster):
    cluster = make_cluster(node("a"))
    lease = cluster.grant(max_runtime="90s")
    cluster.start(lease)
    cluster.scrape(after=60)
    assert renew(cluster, lease).json["expires_at"] == "2027-01-15T08:01:30Z"
    cluster.scrape(after=31)
    assert renew(cluster, lease).json["code"] == "denied"


def test_releasing_twice_succeeds_twice(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1)
    first = cluster.release(lease)
    cluster.scrape()
    assert first["state"] == "released"
    assert cluster.release(lease) == first


@pytest.mark.parametrize("restart", [False, True])
def test_released_gpus_settle_until_a_later_sample_shows_them_clear(make_cluster, restart):
    cluster = make_cluster(node("a", 8))
    cluster.scrape()
    lease = cluster.grant(gpus=8)
    cluster.release(lease)
    if restart:
        cluster.restart()
    reply = cluster.ask(gpus=8)
    assert (reply.json["code"], reply.headers["Retry-After"]) == ("busy", "15")
    assert "8 settling" in reply.json["detail"]
    cluster.start(lease)
    cluster.scrape()
    assert cluster.gpus("a") == ["settling"] * 8
    cluster.stop(lease)
    cluster.scrape()
    cluster.grant(gpus=8)


@pytest.mark.parametrize("seen_running", [False, True])
def test_the_gpus_of_a_stopped_job_are_free_at_once(make_cluster, seen_running):
    cluster = make_cluster(node("a", 8, memory=100 * GIB))
    lease = cluster.grant(gpus=8, memory="90GiB")
    if seen_running:
        cluster.start(lease, vram=70 * GIB, memory=90 * GIB)
        cluster.scrape()
    cluster.release(lease, stopped=True)
    cluster.grant(gpus=8, memory="90GiB")


def test_stopped_frees_no_gpu_on_which_someone_else_was_seen(make_cluster):
    cluster = make_cluster(node("a", 2))
    lease = cluster.grant(gpus=2, user="u1")
    cluster.start(lease)
    cluster.nodes["a"].gpus[1].processes.append(Process("u2", GIB))
    cluster.scrape()
    cluster.release(lease, stopped=True)
    assert cluster.gpus("a") == ["free", "foreign"]


@pytest.mark.parametrize("tagged", [True, False])
def test_the_children_of_a_killed_launcher_keep_their_gpus(make_cluster, tagged):
    cluster = make_cluster(node("a", 2))
    lease = cluster.grant(gpus=2, ttl="1m")
    cluster.start(lease, vram=40 * GIB, tagged=tagged)
    cluster.scrape(after=7200)
    assert cluster.state_of(lease) == "orphaned"
    assert cluster.gpus("a") == ["leased", "leased"]
    for place in (cluster.nodes["a"], *cluster.nodes["a"].gpus):
        place.processes.clear()
    cluster.scrape()
    assert cluster.state_of(lease) == "expired"


def test_an_orphan_can_be_renewed(make_cluster):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1, ttl="1m")
    cluster.start(lease)
    cluster.scrape(after=61)
    assert cluster.state_of(lease) == "orphaned"
    assert renew(cluster, lease).json["state"] == "active"


def test_stale_telemetry_stops_grants_and_ends_no_lease(make_cluster):
    cluster = make_cluster(node("a", 4))
    kept, given_back = cluster.grant(gpus=1, ttl="1m"), cluster.grant(gpus=1)
    cluster.outage = "Prometheus answered 500"
    cluster.scrape(after=44)
    cluster.grant(gpus=1)
    cluster.scrape(after=86400)
    assert "answered 500" in cluster.refusal("telemetry_stale", gpus=1)["detail"]
    assert cluster.state_of(kept) == "orphaned"
    assert renew(cluster, kept).status_code == 200
    assert cluster.release(given_back)["state"] == "released"
    cluster.outage = None
    cluster.scrape()
    cluster.grant(gpus=1)


def test_a_dead_node_keeps_a_jobs_other_nodes_only_for_a_while(make_cluster):
    cluster = make_cluster(node("a", 1), node("b", 1))
    lease = cluster.grant(gpus=1, workers=2, ttl="1m")
    cluster.nodes["b"].up = False
    cluster.scrape(after=600)
    assert cluster.state_of(lease) == "orphaned"
    cluster.scrape(after=400)
    assert cluster.state_of(lease) == "expired"


def test_a_repeated_key_gives_the_same_lease_even_after_a_restart(make_cluster):
    cluster = make_cluster(node("a", 8))
    first = with_key(cluster, "k", gpus=1, memory="1GiB")
    cluster.restart()
    again = with_key(cluster, "k", memory="1024MiB", gpus=1)
    assert (first.status_code, again.status_code) == (201, 200)
    assert again.json == first.json
    assert with_key(cluster, "k", gpus=2).json["code"] == "idempotency_mismatch"
    assert len(cluster.get("/leases")["leases"]) == 1


def test_a_key_is_per_user_and_outlasts_its_lease(make_cluster):
    cluster = make_cluster(node("a", 8))
    first = with_key(cluster, "k", gpus=1, user="u1").json
    assert with_key(cluster, "k", gpus=1, user="u2").status_code == 201
    cluster.scrape(after=86400)
    again = with_key(cluster, "k", gpus=1, user="u1").json
    assert (again["lease"], again["state"]) == (first["lease"], "expired")


def test_neither_a_refusal_nor_a_dry_run_uses_up_a_key(make_cluster):
    cluster = make_cluster(node("a", 1))
    assert with_key(cluster, "k", gpus=2).status_code == 422
    assert with_key(cluster, "k", gpus=1, dry_run=True).json["lease"] is None
    assert with_key(cluster, "k", gpus=1).status_code == 201
