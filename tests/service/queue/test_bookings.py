"""Reservations and planned maintenance."""

from contextlib import closing

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import Cluster, node, nodes_of, reasons

HOUR = 3600
ANY_SHARE = "version: 1\nreservations: {max_share: 100%}\n"


def show(cluster, reservation):
    return cluster.get(f"/reservations/{reservation['reservation']}")


def refused(cluster, code, after=HOUR, duration="2h", **request):
    reply = cluster.http.post(
        "/reservations", json={"start": cluster.time_in(after), "duration": duration, **request}
    )
    assert reply.json.get("code") == code, reply.json
    return reply.json["detail"]


def test_short_and_preemptible_jobs_fill_the_time_before_and_then_it_is_the_users(make_cluster):
    cluster = make_cluster(node("a", gpus=4))
    booked = cluster.reserve(HOUR, "2h", gpus=4, user="ann")
    inside = {"user": "ann", "reservation": booked["reservation"]}
    assert booked["state"] == "confirmed" and cluster.get("/reservations")["reservations"] == [booked]
    for too_long in ({}, {"max_runtime": "1h"}):
        refusal = cluster.refusal("busy", gpus=1, **too_long)
        assert reasons(refusal) == {"reserved": 1} and refusal["estimated_start"] == booked["end"]
    short, guest = cluster.grant(gpus=1, max_runtime="50m"), cluster.grant(gpus=1, preemptible=True)
    assert cluster.http.post(short["renew_url"], json={"max_runtime": "2h"}).json["code"] == "busy"
    assert "begins in 59m" in cluster.refusal("busy", gpus=1, **inside)["detail"]
    waiting = cluster.queue(gpus=4, ttl="1d", **inside)
    cluster.scrape(after=3100)
    cluster.refusal("busy", gpus=1, preemptible=True)  # it would still be protected at the start
    assert cluster.get(f"/leases/{guest['lease']}")["preempt_at"] is None
    cluster.scrape(after=440)
    assert booked["reservation"] in cluster.get(f"/leases/{guest['lease']}")["preempt_reason"]
    cluster.release(guest)
    cluster.scrape(after=60)
    started = cluster.get(f"/leases/{waiting['lease']}")
    assert (started["state"], started["max_runtime_seconds"]) == ("active", 2 * HOUR - 1)
    cluster.release(started, stopped=True)
    cluster.refusal("busy", gpus=1, max_runtime="1s")
    cluster.refusal("denied", gpus=1, reservation=booked["reservation"], user="bo")
    cluster.refusal("never_fits", gpus=1, workers=2, **inside)


def test_it_is_confirmed_only_on_what_is_sure_to_be_free(make_cluster):
    cluster = make_cluster(*(node(name, gpus=1) for name in "abcde"), rules=ANY_SHARE)
    for name, terms in zip(
        "abcd", ({}, {"max_runtime": "1h"}, {"max_runtime": "50m"}, {"preemptible": True}), strict=True
    ):
        cluster.grant(gpus=1, select={"node": name}, **terms)
    cluster.nodes["e"].gpus[0].processes.append(Process("bo", GIB))
    cluster.scrape()
    assert "sure to have left" in refused(cluster, "busy", gpus=1, workers=3)
    assert sorted(nodes_of(cluster.reserve(HOUR, "2h", gpus=1, workers=2))) == ["c", "d"]
    refused(cluster, "busy", after=3 * HOUR - 1, gpus=1, select={"node": "c"})
    cluster.reserve(3 * HOUR, "1h", gpus=1, select={"node": "c"})


def test_it_takes_nothing_that_was_promised_to_a_waiting_job(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    cluster.grant(gpus=1, max_runtime="10m")
    assert cluster.queue(gpus=1, max_runtime="2h")["queue"]["hold"]["starts_by"]
    refused(cluster, "busy", gpus=1)
    cluster.reserve(3 * HOUR, "1h", gpus=1)


def test_no_start_is_promised_that_would_run_into_it(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    cluster.grant(gpus=1, max_runtime="1h")
    cluster.reserve(2 * HOUR, "1h", gpus=1)
    short = cluster.queue(gpus=1, max_runtime="30m")
    assert short["queue"]["hold"]["starts_by"] == "2027-01-15T09:00:34Z"
    cluster.release(short)
    assert cluster.queue(gpus=1, max_runtime="90m")["queue"]["hold"]["starts_by"] == "2027-01-15T11:10:33Z"


def test_cores_are_reserved_too_and_counted_once(make_cluster):
    cluster = make_cluster(node("a", gpus=2, cpus=16))
    booked = cluster.reserve(HOUR, "2h", gpus=1, cpus=12)
    assert reasons(cluster.refusal("busy", cpus=5)) == {"cpus_reserved": 1}
    guest = cluster.grant(cpus=10, preemptible=True)
    cluster.scrape(after=HOUR - 60)
    assert "cores or RAM" in cluster.get(f"/leases/{guest['lease']}")["preempt_reason"]
    cluster.release(guest, stopped=True)
    cluster.scrape(after=60)
    cluster.grant(gpus=1, cpus=12, reservation=booked["reservation"])
    cluster.grant(gpus=1, cpus=4)


def test_it_counts_against_the_quota_once_and_only_in_its_time(make_cluster):
    cluster = make_cluster(node("a", gpus=8), rules="version: 1\nquotas: [{user: '*', gpus: 2}]")
    running = cluster.grant(gpus=1)
    refused(cluster, "over_quota", gpus=2)
    refused(cluster, "denied", gpus=3)
    cluster.release(running, stopped=True)
    booked = cluster.reserve(HOUR, "2h", gpus=2)
    refused(cluster, "over_quota", gpus=1)
    assert "for a reservation" in cluster.refusal("over_quota", gpus=1)["detail"]
    cluster.release(cluster.grant(gpus=2, max_runtime="30m"), stopped=True)
    cluster.scrape(after=HOUR)
    inside = cluster.grant(gpus=2, reservation=booked["reservation"])
    waiting = cluster.queue(gpus=1, reservation=booked["reservation"])
    assert cluster.http.delete(f"/reservations/{booked['reservation']}").json["state"] == "ended"
    assert (cluster.state_of(inside), cluster.state_of(waiting)) == ("active", "expired")
    cluster.refusal("over_quota", gpus=1)


def test_users_may_reserve_a_quarter_or_one_node_and_only_so_far_ahead(make_cluster):
    cluster = make_cluster(*(node(f"n{number}", gpus=2) for number in range(8)))
    assert "may reserve 4 GPUs" in refused(cluster, "denied", gpus=2, workers=3)
    cluster.reserve(HOUR, "2h", gpus=2, workers=2, user="ann")
    refused(cluster, "over_quota", gpus=1, user="bo")
    cluster.reserve(3 * HOUR, "2h", gpus=2, user="bo")
    assert "14d" in refused(cluster, "denied", after=15 * 24 * HOUR, gpus=1)
    assert "1h ago" in refused(cluster, "invalid_request", after=-HOUR, gpus=1)
    for start in ("2027-03-01T09:00", "tuesday", 5):
        assert cluster.http.post("/reservations", json={"start": start, "duration": "1h"}).status_code == 400


@pytest.mark.parametrize("failure", ["down", "fault", "drain", "maintenance", "foreign"])
def test_it_moves_when_its_node_fails_and_says_so_if_it_cannot(make_cluster, failure):
    cluster = make_cluster(node("a", gpus=1), node("b", gpus=1), node("spare"))
    booked = cluster.reserve(1500, "2h", gpus=1)
    for step, name in enumerate("ab"):
        assert nodes_of(show(cluster, booked)) == [name] and show(cluster, booked)["problem"] is None
        if failure == "down":
            cluster.nodes[name].up = False
        elif failure == "fault":
            cluster.nodes[name].gpus[0].fault = "xid_79"
        elif failure == "foreign":
            cluster.nodes[name].gpus[0].processes.append(Process("bo", GIB))
        else:
            cluster.http.post(
                f"/nodes/{name}/drain", json={"at": cluster.time_in(HOUR)} if failure == "maintenance" else {}
            )
        cluster.scrape(after=40 + step)
    assert " b " in f" {show(cluster, booked)['problem']} "
    assert 'reservations{state="at_risk"} 1' in cluster.http.get("/metrics").text


def test_it_is_given_up_after_half_an_hour_unused_and_ends_on_time(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    unused, used = cluster.reserve(0, "1d", gpus=1), cluster.reserve(0, "1h", gpus=1)
    cluster.scrape(after=1000)
    cluster.release(cluster.grant(gpus=1, reservation=used["reservation"]))
    cluster.wait(1)
    cluster.restart()
    cluster.scrape(after=1000)
    assert (show(cluster, unused)["end_reason"], show(cluster, used)["state"]) == (
        "it was unused for 30m",
        "active",
    )
    cluster.grant(gpus=1)
    cluster.scrape(after=1600)
    assert show(cluster, used)["end_reason"] == "its time is over"
    cluster.refusal("denied", gpus=1, reservation=used["reservation"])


def test_allocators_share_reservations_and_a_repeated_call_makes_one(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    with closing(Cluster(cluster.database.parent, cluster.nodes.values())) as other:
        body, key = {"start": cluster.time_in(HOUR), "duration": "1h", "gpus": 1}, {"Idempotency-Key": "k"}
        assert cluster.http.post("/reservations", json=body | {"dry_run": True}).json["reservation"] is None
        first, again = (
            each.http.post("/reservations", json=body, headers=key).json for each in (cluster, other)
        )
        assert first == again
        other.refusal("busy", gpus=1)
        cluster.http.delete(f"/reservations/{first['reservation']}")
        other.grant(gpus=1)


def test_maintenance_drains_a_node_at_its_time_and_for_its_time(make_cluster):
    cluster = make_cluster(node("a", gpus=4))
    endless = cluster.grant(gpus=1, ttl="1d")
    body = {"at": cluster.time_in(HOUR), "duration": "4h", "reason": "fans"}
    for _ in range(2):
        [planned] = cluster.http.post("/nodes/a/drain", json=body).json["maintenance"]
    assert planned["leases_in_the_way"] == [endless["lease"]]
    assert reasons(cluster.refusal("busy", gpus=1)) == {"maintenance_due": 1}
    cluster.grant(gpus=1, max_runtime="50m")
    guest, waiting = cluster.grant(gpus=1, preemptible=True), cluster.queue(gpus=1, ttl="1d")
    cluster.scrape(after=HOUR - 60)
    assert cluster.get(f"/leases/{guest['lease']}")["preempt_reason"] == "a goes into maintenance"
    cluster.scrape(after=60)
    cluster.restart()
    assert [cluster.get("/nodes/a")[key] for key in ("state", "reason")] == ["draining", "drained: fans"]
    cluster.scrape(after=4 * HOUR)
    assert (cluster.get("/nodes/a")["state"], cluster.state_of(waiting)) == ("ready", "active")


def test_an_undrain_ends_what_is_in_force_and_only_then_what_is_planned(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    for body in ({"at": cluster.time_in(9 * HOUR)}, {"duration": "1h"}):
        cluster.http.post("/nodes/a/drain", json=body)
    assert cluster.get("/nodes/a")["state"] == "maintenance"
    assert [len(cluster.http.delete("/nodes/a/drain").json["maintenance"]) for _ in range(2)] == [1, 0]
    cluster.grant(gpus=1)


def test_the_first_in_line_is_promised_the_time_after_a_reservation_that_is_in_its_way(make_cluster):
    cluster = make_cluster(node("a", gpus=8))
    booked = cluster.reserve(HOUR, "10m", gpus=1, user="bo")
    first = cluster.queue(gpus=8, max_runtime="2h", ttl="1d", user="ann")
    assert first["queue"]["hold"]["starts_by"] == "2027-01-15T09:20:33Z"
    assert "held" in reasons(cluster.refusal("busy", gpus=1))
    refused(cluster, "busy", after=2 * HOUR, gpus=1, user="bo")
    cluster.release(cluster.grant(gpus=1, max_runtime="30m"), stopped=True)
    for _ in range(6):
        cluster.scrape(after=600)
    own = cluster.grant(gpus=1, user="bo", reservation=booked["reservation"], grace="10m")
    cluster.scrape(after=600)
    cluster.release(own, stopped=True)
    cluster.scrape()
    assert cluster.state_of(first) == "active"


def test_a_share_counts_as_the_whole_gpu_that_it_reserves(make_cluster):
    cluster = make_cluster(node("a", gpus=8), rules=ANY_SHARE + "quotas: [{user: ann, gpus: 1}]")
    cluster.reserve(HOUR, "2h", gpus=0.1, user="ann")
    refused(cluster, "over_quota", gpus=0.1, user="ann")


def test_its_jobs_cores_count_once_against_the_quota_and_its_job_yields_to_nobody(make_cluster):
    rules = "version: 1\nqueue: {min_runtime: 0s}\nquotas: [{team: t, cpus: 8}]"
    cluster = make_cluster(node("a", gpus=4), rules=rules)
    booked = cluster.reserve(0, "1d", gpus=4, cpus=4, team="t")["reservation"]
    cluster.grant(gpus=4, cpus=4, team="t", reservation=booked, preemptible=True)
    cluster.grant(cpus=4, team="t", user="bo")
    cluster.queue(cpus=4, team="t", user="bo")
    cluster.scrape()
    assert cluster.get("/leases?preempted=true")["leases"] == []


def test_a_job_that_it_leaves_behind_becomes_ordinary(make_cluster):
    cluster = make_cluster(node("a", gpus=4), node("b", gpus=4))
    booked = cluster.reserve(0, "1d", gpus=4)
    job = cluster.grant(gpus=4, reservation=booked["reservation"])
    cluster.http.post(f"/nodes/{nodes_of(job)[0]}/drain")
    cluster.scrape()
    assert nodes_of(show(cluster, booked)) != nodes_of(job)
    assert cluster.get(f"/leases/{job['lease']}")["reservation"] is None


def test_it_is_not_given_up_while_a_job_waits_for_it(make_cluster):
    cluster = make_cluster(node("a", gpus=1))
    booked = cluster.reserve(60, "1d", gpus=1)
    cluster.nodes["a"].gpus[0].processes.append(Process("zed", GIB))
    waiting = cluster.queue(gpus=1, reservation=booked["reservation"], ttl="5h")
    for _ in range(8):
        cluster.scrape(after=600)
    assert (show(cluster, booked)["state"], cluster.state_of(waiting)) == ("active", "queued")
