"""Who is told to leave, for whom, and what becomes of the room."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import node, nodes_of, reasons
from tests.support.waiting import wait_until

AT_ONCE = "version: 1\nqueue: {min_runtime: 0s}\n"


def told(cluster):
    cluster.wait(1)
    return sorted(each["job"] for each in cluster.get("/leases?preempted=true")["leases"])


def guest(cluster, job, **request):
    return cluster.grant(**{"gpus": 1, "job": job, "preemptible": True} | request)


def test_a_lease_gets_its_notice_and_grace_and_its_room_is_kept(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    victim, other = guest(cluster, "victim", grace="2m"), cluster.grant(gpus=1)
    assert (victim["preemptible"], victim["grace_seconds"], other["preemptible"]) == (True, 120, False)
    cluster.start(victim)
    assert cluster.refusal("busy", gpus=1)["estimated_start"] == "2027-01-15T08:12:00Z"
    waiting = cluster.queue(gpus=1)
    assert waiting["queue"]["hold"]["starts_by"] == "2027-01-15T08:12:34Z"
    cluster.scrape(after=590)
    assert told(cluster) == []  # it is protected for its first ten minutes
    cluster.scrape(after=10)
    seen = cluster.get(f"/leases/{victim['lease']}")
    assert (seen["state"], seen["preempt_at"]) == ("active", "2027-01-15T08:12:01Z")
    assert waiting["lease"] in seen["preempt_reason"]
    assert cluster.http.post(victim["renew_url"], json={"max_runtime": "9h"}).json["code"] == "denied"
    cluster.stop(victim)
    assert cluster.release(victim)["end_reason"] == "preempted"
    back = cluster.queue(gpus=1, preemptible=True, priority=9, resumes=victim["lease"])
    assert back["queued_at"] == victim["granted_at"]
    cluster.scrape()
    assert (cluster.state_of(waiting), cluster.state_of(back)) == ("active", "queued")


def test_only_a_preempted_lease_of_ones_own_gives_its_age(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules=AT_ONCE)
    victim, ordinary = guest(cluster, "victim", user="ann"), cluster.grant(gpus=1, user="bo")
    cluster.queue(gpus=1)
    cluster.scrape()
    for resumes in (victim["lease"], ordinary["lease"], "nonsense"):
        assert cluster.queue(gpus=1, user="bo", resumes=resumes)["queued_at"] > victim["granted_at"]


@pytest.mark.parametrize(
    ("running", "wanted", "victims"),
    [
        ({"big": ("a", 4), "x": ("b", 1), "y": ("b", 3)}, 1, ["x"]),
        ({"big": ("a", 4), **dict.fromkeys("wxyz", ("b", 1))}, 4, ["big"]),
        ({"big": ("a", 4), "x": ("b", 1), "y": ("b", 1)}, 3, ["y"]),
        ({"big": ("a", 4), "x": ("b", 1), "y": ("b", 1), "z": ("b", 2)}, 2, ["z"]),
    ],
)
def test_the_fewest_and_cheapest_are_chosen(make_cluster, running, wanted, victims):
    cluster = make_cluster(node("a", gpus=4), node("b", gpus=4), rules=AT_ONCE)
    for job, (name, gpus) in running.items():
        guest(cluster, job, gpus=gpus, select={"node": name})
        cluster.wait(1)
    cluster.queue(gpus=wanted)
    assert told(cluster) == victims


def test_the_lowest_priority_goes_first_and_each_waiting_job_gets_a_victim(make_cluster):
    cluster = make_cluster(node("a", gpus=3), rules=AT_ONCE)
    for priority in (1, 3, 2):
        guest(cluster, str(priority), priority=priority)
    cluster.queue(gpus=1)
    assert told(cluster) == ["1"]
    cluster.queue(gpus=1)
    assert told(cluster) == ["1", "2"]


def test_a_lease_is_preempted_for_its_cores_and_no_other_is(make_cluster):
    cluster = make_cluster(node("a", gpus=3, cpus=16), rules=AT_ONCE)
    guest(cluster, "light", cpus=1), guest(cluster, "heavy", gpus=0, cpus=12)
    cluster.queue(gpus=1, cpus=8)
    assert told(cluster) == ["heavy"]


def test_nobody_is_told_unless_the_job_then_fits_or_among_equals(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules=AT_ONCE)
    guest(cluster, "guest", priority=1)
    endless = cluster.grant(gpus=1)
    big = cluster.queue(gpus=2)
    cluster.queue(gpus=1, preemptible=True, priority=1, job="equal")
    assert told(cluster) == []
    cluster.release(endless, stopped=True)
    cluster.scrape()
    assert len(told(cluster)) == 2 and cluster.state_of(big) == "queued"  # the other used the held GPU


def test_a_higher_priority_preempts_a_lower_and_never_the_other_way(make_cluster):
    cluster = make_cluster(node("a", gpus=1), rules=AT_ONCE)
    low = guest(cluster, "low")
    high = cluster.queue(gpus=1, preemptible=True, priority=1, job="high")
    assert told(cluster) == ["low"]
    cluster.release(low, stopped=True)
    cluster.queue(gpus=1, preemptible=True, resumes=low["lease"])
    cluster.scrape(after=900)
    assert (cluster.state_of(high), told(cluster)) == ("active", [])


def test_a_holder_that_does_not_stop_is_reported_and_another_is_chosen(make_cluster):
    cluster = make_cluster(node("a", gpus=2), rules=AT_ONCE)
    stubborn, polite = guest(cluster, "stubborn", user="ann", ttl="20s"), guest(cluster, "polite", priority=1)
    cluster.start(stubborn)
    waiting = cluster.queue(gpus=1)
    assert told(cluster) == ["stubborn"]
    for _ in range(5):
        cluster.scrape()
    assert (cluster.state_of(stubborn), told(cluster)) == ("orphaned", ["polite", "stubborn"])
    assert (
        f'lease_overstay_seconds{{lease="{stubborn["lease"]}",user="ann"}}'
        in cluster.http.get("/metrics").text
    )
    assert "preempted" in cluster.http.post(stubborn["renew_url"]).json["detail"]
    cluster.release(polite, stopped=True)
    cluster.wait(0)
    assert cluster.get(f"/leases/{waiting['lease']}")["members"][0]["gpus"] == polite["members"][0]["gpus"]
    cluster.stop(stubborn)
    cluster.scrape()
    cluster.scrape()
    assert cluster.get(f"/leases/{stubborn['lease']}")["end_reason"] == "preempted"


def test_a_holder_that_has_not_heard_keeps_its_gpu_until_the_deadline_that_it_was_given(make_cluster):
    cluster = make_cluster(node("a", gpus=1), rules=AT_ONCE)
    deaf, waiting = guest(cluster, "deaf", ttl="5m"), cluster.queue(gpus=1)
    assert told(cluster) == ["deaf"]
    assert cluster.http.post(deaf["renew_url"]).json["expires_at"] == deaf["expires_at"]
    cluster.scrape(after=280)
    assert (cluster.state_of(deaf), cluster.state_of(waiting)) == ("active", "queued")
    for _ in range(4):
        cluster.scrape()
    assert (cluster.state_of(deaf), cluster.state_of(waiting)) == ("expired", "active")


def test_a_long_poll_reports_the_notice_at_once(make_cluster):
    cluster = make_cluster(node("a", gpus=1), rules=AT_ONCE)
    path = f"/leases/{guest(cluster, 'guest')['lease']}?wait=60"
    assert cluster.get(f"{path}&state=queued")["preempt_at"] is None
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(cluster.get, path)
        wait_until(lambda: cluster.service.leases._waiters[False])
        cluster.queue(gpus=1)
        assert poll.result(20)["grace_left_seconds"] == 30


def test_a_rule_makes_long_jobs_preemptible_even_by_a_raised_limit(make_cluster):
    rules = "version: 1\nrules: [{name: long, when: {max_runtime: {min: 4h}}, preemptible: true}]"
    cluster = make_cluster(node("a", gpus=3), rules=rules)
    short = cluster.grant(gpus=1, max_runtime="1h")
    assert [short["preemptible"], cluster.grant(gpus=1, preemptible=False)["preemptible"]] == [False, True]
    assert cluster.http.post(short["renew_url"], json={"max_runtime": "5h"}).json["preemptible"]


def test_a_team_borrows_past_its_quota_and_the_lender_gets_it_back(make_cluster):
    cluster = make_cluster(node("a", gpus=4), rules=AT_ONCE + "quotas: [{team: '*', gpus: 2, borrow: true}]")
    cluster.grant(gpus=2, team="x")
    assert "A preemptible job may go past" in cluster.refusal("over_quota", gpus=1, team="x")["detail"]
    borrowed = guest(cluster, "borrowed", gpus=2, team="x")
    own = cluster.queue(gpus=2, team="y")
    assert told(cluster) == ["borrowed"]
    cluster.release(borrowed, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(own) == "active"


def test_without_borrowing_a_job_preempts_its_own_team_for_the_quota(make_cluster):
    cluster = make_cluster(node("a", gpus=4), rules=AT_ONCE + "quotas: [{team: x, gpus: 1}]")
    own, _ = guest(cluster, "own", team="x"), guest(cluster, "other", team="y")
    cluster.refusal("over_quota", gpus=1, team="x", preemptible=True)
    waiting = cluster.queue(gpus=1, team="x")
    assert told(cluster) == ["own"]
    cluster.release(own, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(waiting) == "active"


def test_an_owned_node_takes_guests_who_leave_for_its_owner(make_cluster):
    cluster = make_cluster(
        node("desk", gpus=2), rules=AT_ONCE + "nodes: [{match: {name: desk}, owner: {user: Ann}}]"
    )
    assert reasons(cluster.refusal("never_fits", gpus=1, user="bo")) == {"owned": 1}
    assert cluster.get("/nodes/desk")["owner"] == {"user": "Ann"}
    first, second = guest(cluster, "first", user="bo"), guest(cluster, "second", user="bo")
    cluster.start(first), cluster.start(second)
    cluster.scrape()
    assert told(cluster) == []
    cluster.nodes["desk"].gpus[second["members"][0]["gpus"][0]["index"]].processes.append(Process("ann", GIB))
    cluster.scrape()
    assert told(cluster) == ["second"]
    cluster.queue(gpus=1, user="ann")
    cluster.stop(second), cluster.release(second)
    cluster.scrape()
    assert told(cluster) == ["first"]
    cluster.refusal("busy", gpus=0.1, user="bo", preemptible=True)


def test_a_node_with_hours_takes_what_will_have_left_by_their_end(make_cluster):
    """The clock starts on a Friday, at 09:00 in Berlin."""
    rules = "version: 1\ntimezone: europe/berlin\n"
    rules += "nodes: [{match: {name: desk}, available: ['Mon-Fri 10:00-12:00']}]"
    cluster = make_cluster(node("desk", gpus=3), rules=rules)
    assert "available for 2h at a time" in cluster.refusal("never_fits", gpus=1)["nearest"][0]["detail"]
    assert "hours begin in 59m" in cluster.refusal("busy", gpus=1, max_runtime="1h")["nearest"][0]["detail"]
    waiting = cluster.queue(gpus=1, preemptible=True, ttl="1d", job="guest")
    assert waiting["queue"]["estimated_start"] == "2027-01-15T09:00:00Z"
    cluster.scrape(after=2 * 3600)
    assert nodes_of(cluster.get(f"/leases/{waiting['lease']}")) == ["desk"]
    cluster.refusal("busy", gpus=1, max_runtime="1h")
    short = cluster.grant(gpus=1, max_runtime="50m")
    assert cluster.http.post(short["renew_url"], json={"max_runtime": "61m"}).json["code"] == "busy"
    cluster.scrape(after=3500)
    assert told(cluster) == []
    cluster.scrape(after=40)
    assert told(cluster) == ["guest"]


@pytest.mark.parametrize(
    ("running", "wanted", "victims"),
    [
        ({"x": {}, "y": {}, "big": {"gpus": 4}}, {"gpus": 4}, ["big"]),
        ({"x": {}, "y": {}, "big": {"gpus": 4}}, {"gpus": 2}, ["x", "y"]),
        ({"low": {"gpus": 3}, "high": {"gpus": 3, "priority": 50}}, {"gpus": 1}, ["low"]),
        (
            {name: {"gpus": 3, "select": {"node": name}} for name in "ab"},
            {"gpus": 3, "select": {"node": "a"}},
            ["a"],
        ),
    ],
)
def test_the_fewest_and_cheapest_leave_for_a_quota_too(make_cluster, running, wanted, victims):
    cluster = make_cluster(
        *(node(name, gpus=4) for name in "abc"), rules=AT_ONCE + "quotas: [{team: t, gpus: 6}]"
    )
    for job, request in running.items():
        guest(cluster, job, team="t", **request)
        cluster.wait(1)
    cluster.queue(team="t", **wanted)
    cluster.scrape()
    assert told(cluster) == victims


@pytest.mark.parametrize(
    "upset",
    [
        lambda cluster: cluster.http.post("/nodes/a/drain", json={"gpu": 0}),
        lambda cluster: cluster.set_rules("version: 1\nnodes: [{owner: {user: ann}}]"),
        lambda cluster: cluster.nodes["a"].processes.append(
            Process("zed", cluster.nodes["a"].memory - 50 * GIB)
        ),
    ],
    ids=["drain", "rules", "RAM"],
)
def test_nobody_is_told_for_a_job_that_has_ceased_to_fit(make_cluster, upset):
    cluster = make_cluster(node("a", gpus=2))
    cluster.start(guest(cluster, "victim", gpus=2, user="ann"))
    assert cluster.queue(gpus=2, memory="100GiB", user="bo")["queue"]["hold"]["starts_by"]
    upset(cluster)
    for _ in range(12):
        cluster.scrape(after=60)
    assert told(cluster) == []


@pytest.mark.parametrize("is_reserved", [False, True])
def test_a_guest_gets_more_time_only_if_it_can_still_be_preempted_in_time(make_cluster, is_reserved):
    cluster = make_cluster(node("a", gpus=2))
    cluster.grant(gpus=1, max_runtime="3m")
    cluster.reserve(180, "1h", gpus=1) if is_reserved else cluster.queue(gpus=2)
    short = guest(cluster, "short", max_runtime="1m")
    assert cluster.http.post(short["renew_url"], json={"max_runtime": "9h"}).json["code"] == "busy"
