"""A queued lease's life, and the order of the queue."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from promalloc.service.queue import scheduler, scheduling_pass
from promalloc.service.views import leases as waiters
from tests.support.cluster import indices, node
from tests.support.waiting import wait_until


def place_of(cluster, lease):
    return cluster.get(f"/leases/{lease['lease']}")["queue"]["position"]


@pytest.fixture
def full(make_cluster):
    cluster = make_cluster(node("a", gpus=2))
    cluster.running = cluster.grant(gpus=2, ttl="1d")
    return cluster


def test_wait_is_a_plain_grant_when_it_fits(make_cluster):
    lease = make_cluster(node("a", gpus=1)).grant(gpus=1, wait=True)
    assert (lease["state"], lease["queue"], lease["queued_at"]) == ("active", None, None)


def test_a_busy_request_waits_and_says_for_what(full):
    reply = full.ask(gpus=1, wait=True)
    lease = reply.json
    assert reply.status_code == 202
    assert (reply.headers["Location"], reply.headers["Retry-After"]) == (f"/leases/{lease['lease']}", "1")
    assert (lease["state"], lease["members"], lease["head"], lease["granted_at"]) == (
        "queued",
        [],
        None,
        None,
    )
    assert (lease["queue"]["position"], lease["queue"]["blocked_by"]["code"]) == (1, "busy")
    assert "2 leased" in lease["queue"]["blocked_by"]["detail"]
    assert [each["state"] for each in full.get("/leases")["leases"]] == ["active", "queued"]
    assert (full.get("/cluster")["leases"], full.get("/cluster")["queued"]) == (1, 1)
    assert 'promalloc_allocator_leases{state="queued"} 1.0' in full.http.get("/metrics").text
    assert full.http.get(f"/leases/{lease['lease']}/launch/env").json["code"] == "busy"


def test_what_waiting_cannot_help_is_refused_at_once(full):
    full.refusal("never_fits", gpus=3, wait=True)
    full.refusal("busy", gpus=1, wait=True, dry_run=True)
    assert full.get("/cluster")["queued"] == 0


def test_it_starts_when_there_is_room_with_its_clocks_set_anew(full):
    lease = full.queue(gpus=2, ttl="10m", max_runtime="20m")
    for _ in range(6):
        full.scrape(after=300)
        assert full.http.post(lease["renew_url"]).json["state"] == "queued"
    full.release(full.running, stopped=True)
    full.wait(0)
    started = full.get(f"/leases/{lease['lease']}")
    assert (started["state"], indices(started), started["queue"]) == ("active", [0, 1], None)
    assert started["queued_at"] == lease["queued_at"] < started["granted_at"] < started["expires_at"]


def test_it_waits_for_gpus_to_settle(full):
    lease = full.queue(gpus=2)
    full.release(full.running)
    full.wait(1)
    assert "settling" in full.get(f"/leases/{lease['lease']}")["queue"]["blocked_by"]["detail"]
    full.scrape()
    assert full.state_of(lease) == "active"


def test_a_new_request_cannot_slip_in_after_a_release(full):
    waiting = [full.queue(gpus=1), full.queue(gpus=1)]
    full.release(full.running, stopped=True)
    full.refusal("busy", gpus=1)
    assert [full.state_of(each) for each in waiting] == ["active", "active"]


def test_a_dead_client_leaves_the_queue(full):
    dead, alive = full.queue(gpus=2, ttl="30s"), full.queue(gpus=2)
    full.scrape(after=31)
    ended = full.get(f"/leases/{dead['lease']}")
    assert (ended["state"], ended["granted_at"], place_of(full, alive)) == ("expired", None, 1)
    assert full.http.post(dead["renew_url"]).json["code"] == "lease_ended"


def test_releasing_cancels_and_may_be_repeated(full):
    lease = full.queue(gpus=1)
    assert full.http.delete(f"/leases/{lease['lease']}/members/worker-0").status_code == 404
    assert [full.release(lease, stopped)["state"] for stopped in (False, True)] == ["cancelled"] * 2
    full.release(full.running, stopped=True)
    full.scrape()
    assert full.gpus("a") == ["free", "free"]


def test_a_retry_finds_the_same_queued_lease(full):
    def ask():
        return full.http.post("/allocate", json={"gpus": 1, "wait": True}, headers={"Idempotency-Key": "k"})

    first, second = ask(), ask()
    assert (second.status_code, second.json["lease"], second.json["queue"]["length"]) == (
        200,
        first.json["lease"],
        1,
    )


def test_the_queue_and_its_order_outlast_a_restart(full):
    waiting = [full.queue(gpus=2) for _ in range(3)]
    full.restart()
    assert [place_of(full, each) for each in waiting] == [1, 2, 3]
    full.release(full.running, stopped=True)
    full.wait(0)
    assert [full.state_of(each) for each in waiting] == ["active", "queued", "queued"]


def test_stale_telemetry_starts_nothing_and_drops_nothing(full):
    lease = full.queue(gpus=1)
    full.wait(120)
    full.release(full.running, stopped=True)
    full.wait(1)
    assert full.get(f"/leases/{lease['lease']}")["queue"]["blocked_by"]["code"] == "telemetry_stale"
    full.scrape()
    assert full.state_of(lease) == "active"


def test_it_starts_when_a_node_is_steady_again_or_undrained(make_cluster):
    cluster = make_cluster(
        node("a", gpus=1), node("b", gpus=1), rules="version: 1\ntelemetry: {steady_for: 30s}"
    )
    cluster.http.post("/nodes/b/drain")
    cluster.nodes["a"].up = False
    cluster.scrape()
    cluster.nodes["a"].up = True
    cluster.scrape()
    first, second = cluster.queue(gpus=1), cluster.queue(gpus=1)
    cluster.wait(31)
    assert (cluster.state_of(first), cluster.state_of(second)) == ("active", "queued")
    cluster.http.delete("/nodes/b/drain")
    cluster.wait(0)
    assert cluster.state_of(second) == "active"


def test_the_rules_at_the_start_apply_and_a_bad_edit_loses_no_place(full):
    lease = full.queue(gpus=1)
    full.set_rules("version: 1\nrules: [{name: closed, deny: not today}]")
    full.release(full.running, stopped=True)
    full.wait(0)
    assert full.get(f"/leases/{lease['lease']}")["queue"]["blocked_by"]["code"] == "denied"
    full.set_rules("version: 1\nrules: [{name: short, max_runtime: 1h}]")
    full.wait(0)
    assert full.get(f"/leases/{lease['lease']}")["max_runtime_seconds"] == 3600


def test_order_is_priority_then_the_teams_share_of_its_quota_then_age(make_cluster):
    rules = """
        version: 1
        quotas: [{team: big, gpus: 16}, {team: small, gpus: 4}]
        rules: [{name: urgent, when: {job: fix}, defaults: {priority: 5}}]
    """
    cluster = make_cluster(node("a", gpus=6), rules=rules)
    cluster.grant(gpus=4, team="big")  # a quarter
    half = cluster.grant(gpus=2, team="small")
    asked = [
        {"team": "small"},
        {"team": "big"},
        {"team": "Big"},
        {"team": "new"},
        {"team": "small", "job": "fix"},
    ]
    waiting = [cluster.queue(gpus=1, **each) for each in [*asked, {"team": "new", "priority": -1}]]
    assert [place_of(cluster, each) for each in waiting] == [5, 3, 4, 2, 1, 6]
    cluster.release(half, stopped=True)
    cluster.wait(0)
    # After the urgent one `small` holds a quarter again, and `new` nothing.
    assert [at for at, each in enumerate(waiting) if cluster.state_of(each) == "active"] == [3, 4]


def test_teams_take_turns_whoever_queued_first(make_cluster):
    cluster = make_cluster(node("a", gpus=4))
    running = cluster.grant(gpus=4)
    waiting = [cluster.queue(gpus=1, team=team) for team in "xxxxyyyy"]
    cluster.release(running, stopped=True)
    cluster.wait(0)
    assert [at for at, each in enumerate(waiting) if cluster.state_of(each) == "active"] == [0, 1, 4, 5]


def test_a_job_at_the_back_of_a_long_queue_starts_if_it_delays_nobody(make_cluster):
    cluster = make_cluster(node("a", gpus=1), node("b", gpus=1))
    cluster.grant(gpus=1, select={"node": "a"})
    on_b = cluster.grant(gpus=1)
    for number in range(250):
        cluster.queue(gpus=1, select={"node": "a"}, memory=f"{1 + number % 50}MiB")
    last = cluster.queue(gpus=1)
    assert place_of(cluster, last) == 251
    cluster.release(on_b, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(last) == "active"


def test_the_queue_has_limits(full):
    full.set_rules("version: 1\nqueue: {max_length: 3, max_per_user: 2}")
    first = [full.queue(gpus=1, user="ann") for _ in range(2)]
    assert "for user 'Ann'" in full.refusal("queue_full", gpus=1, user="Ann", wait=True)["detail"].replace(
        '"', "'"
    )
    full.queue(gpus=1, user="bo")
    assert full.ask(gpus=1, user="cy", wait=True).status_code == 429
    full.release(first[0])
    full.queue(gpus=1, user="ann")


def test_long_polls_wake_at_the_start_and_are_capped(full, monkeypatch):
    monkeypatch.setattr(waiters, "MAX_WAITERS", 2)
    lease, application = full.queue(gpus=1), full.http.application

    def poll():
        return application.test_client().get(f"/leases/{lease['lease']}?wait=60").json["state"]

    with ThreadPoolExecutor() as pool:
        polls = [pool.submit(poll) for _ in range(3)]
        wait_until(lambda: any(each.done() for each in polls))
        assert full.http.post(lease["renew_url"]).status_code == 200
        full.release(full.running, stopped=True)
        full.run_loops("queue")
        assert sorted(each.result(30) for each in polls) == ["active", "active", "queued"]


def test_churn_at_the_front_does_not_keep_the_back_from_being_looked_at(make_cluster, monkeypatch):
    monkeypatch.setattr(scheduling_pass, "_HEAD_LENGTH", 3)
    cluster = make_cluster(node("a", gpus=1), node("b", gpus=1))
    cluster.grant(gpus=1, select={"node": "a"})
    on_b = cluster.grant(gpus=1)
    for _ in range(20):
        cluster.queue(gpus=1, select={"node": "a"})
    last = cluster.queue(gpus=1)
    cluster.release(on_b, stopped=True)
    monkeypatch.setattr(scheduler, "_SLICE_SECONDS", -1)  # one step in each slice

    def release_and_take_four_steps(write):
        write.state = write.state.with_queue_due()
        for _ in range(4):
            cluster.service.scheduler._run_slice(write, head_only=False)

    for _ in range(20):
        cluster.service.ledger.write(release_and_take_four_steps)
    assert cluster.state_of(last) == "active"
