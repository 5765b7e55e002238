"""No caller can stall another: not by a slow search, and not through a database that does not answer.

A slow search is one that the test holds still, so nothing here depends on the machine's speed.
"""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from promalloc.scheduler.queue.admission import Admission
from promalloc.service import searches, writer
from promalloc.service.nodes.refresher import Refresher
from promalloc.service.queue import job_searches, scheduler
from tests.support.cluster import node, nodes_of, writer_blocked
from tests.support.waiting import wait_until

LARGE = {"gpus": 1, "workers": 2, "colocate": True, "user": "hog"}


class Brake:
    """Holds the user hog's searches still, each after it has found its answer."""

    def __init__(self):
        self.is_off = threading.Event()
        self.is_off.set()
        self.held = 0

    def on(self, method):
        def braked(owner, request, *arguments, **options):
            found = method(owner, request, *arguments, **options)
            if getattr(request, "request", request).user == "hog" and not self.is_off.is_set():
                self.held += 1
                self.is_off.wait()
            return found

        return braked

    def __enter__(self):
        self.is_off.clear()

    def __exit__(self, *_):
        self.is_off.set()


@pytest.fixture
def brake(monkeypatch):
    brake = Brake()
    monkeypatch.setattr(Admission, "decide", brake.on(Admission.decide))
    monkeypatch.setattr(job_searches, "plan_hold", brake.on(job_searches.plan_hold))
    return brake


def ask_in(pool, cluster, **request):
    return pool.submit(cluster.http.application.test_client().post, "/allocate", json=request)


def serves_others(cluster):
    lease = cluster.grant(cpus=1, user="ada")
    assert cluster.http.post(lease["renew_url"]).status_code == 200
    cluster.grant(cpus=1, user="ada", dry_run=True)
    return cluster.release(lease)["state"] == "released"


@pytest.mark.parametrize("dry_run", [False, True])
def test_one_users_searches_take_turns_and_hold_up_nobody_else(make_cluster, brake, dry_run):
    cluster = make_cluster(node("a", 8), node("b", 8))
    with ThreadPoolExecutor(8) as pool, brake:
        replies = [ask_in(pool, cluster, **LARGE, dry_run=dry_run) for _ in range(8)]
        wait_until(lambda: brake.held)
        assert serves_others(cluster)
        cluster.grant(**LARGE | {"user": "ada", "dry_run": True})
        assert brake.held == 1
    assert {reply.result().status_code for reply in replies} == {200 if dry_run else 201}


def test_a_small_job_never_waits_for_the_search_of_a_large_one(make_cluster, brake, monkeypatch):
    monkeypatch.setattr(searches, "SLOW_SEARCH", 0)  # every user now counts as slow after one search
    cluster = make_cluster(node("a", 8, cpus=100))
    small, large = LARGE | {"user": "ada", "dry_run": True}, {"cpus": 1, "workers": 65, "colocate": True}
    cluster.grant(**small)
    cluster.grant(**large, user="hog", dry_run=True)
    with ThreadPoolExecutor() as pool, brake:
        ask_in(pool, cluster, **large, user="hog")
        wait_until(lambda: brake.held)
        cluster.grant(**small)


def test_a_user_with_too_many_searches_is_told_to_send_fewer(make_cluster, brake, monkeypatch):
    monkeypatch.setattr(searches, "_MAX_WAITING_PER_USER", 1)
    cluster = make_cluster(node("a", 8))
    with ThreadPoolExecutor() as pool, brake:
        ask_in(pool, cluster, **LARGE)
        wait_until(lambda: brake.held)
        reply = cluster.ask(**LARGE)
    assert (reply.status_code, reply.json["code"]) == (429, "rate_limited")
    assert "send fewer" in reply.json["detail"] and reply.headers["Retry-After"]


def test_what_another_took_during_a_search_is_not_granted_again(make_cluster, brake):
    cluster = make_cluster(*(node(name, 1) for name in "abc"))
    first_choice = nodes_of(cluster.grant(**LARGE, dry_run=True))[0]
    with ThreadPoolExecutor() as pool, brake:
        reply = ask_in(pool, cluster, **LARGE)
        wait_until(lambda: brake.held)
        cluster.grant(gpus=1, select={"node": first_choice})
    assert set(nodes_of(reply.result().json)) == set("abc") - {first_choice}


def test_a_retry_that_waited_behind_its_first_try_gets_that_lease(make_cluster, brake):
    cluster = make_cluster(node("a", 2))
    app, call = cluster.http.application, {"json": LARGE, "headers": {"Idempotency-Key": "k"}}
    with ThreadPoolExecutor() as pool, brake:
        replies = [pool.submit(app.test_client().post, "/allocate", **call) for _ in range(2)]
        turns = cluster.service.allocator._searches._users
        wait_until(lambda: "hog" in turns and turns["hog"].waiting == 2)
    assert sorted(reply.result().status_code for reply in replies) == [200, 201]


def test_the_time_of_a_search_does_not_count_against_its_write(make_cluster, brake, short_deadlines):
    cluster = make_cluster(node("a", 2))
    with ThreadPoolExecutor() as pool, brake:
        reply = ask_in(pool, cluster, **LARGE)
        wait_until(lambda: brake.held)
        past_deadline = time.monotonic() + scheduler.WRITE_TIMEOUT
        wait_until(lambda: time.monotonic() > past_deadline)
    assert reply.result().status_code == 201


def test_a_large_waiting_job_is_never_searched_for_in_the_writer(make_cluster, monkeypatch):
    monkeypatch.setattr(job_searches, "FAST_SEARCH", 600)
    cluster, threads, decide = (
        make_cluster(node("a", 8, cpus=100), node("b", cpus=100)),
        set(),
        Admission.decide,
    )
    running = cluster.grant(cpus=100, select={"node": "a"}, ttl="1d")
    large = cluster.queue(cpus=1, workers=150, colocate=True)

    def noting_the_thread(*arguments, **options):
        threads.add(threading.current_thread().name)
        return decide(*arguments, **options)

    monkeypatch.setattr(Admission, "decide", noting_the_thread)
    cluster.release(running, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(large) == "active" and threads and "writer" not in threads


def test_a_users_plain_jobs_do_not_put_off_the_search_for_their_slow_one(make_cluster, monkeypatch):
    monkeypatch.setattr(job_searches, "FAST_SEARCH", 0)
    cluster = make_cluster(node("a", 2), node("b", 2), rules="version: 1\nqueue: {hold_for: 0}")
    on_a, _ = (
        cluster.grant(gpus=gpus, select={"node": name}, ttl="1d") for name, gpus in (("a", 1), ("b", 2))
    )
    large = cluster.queue(**LARGE)
    for _ in range(5):
        cluster.queue(gpus=1, select={"node": "b"}, user="hog")
    cluster.release(on_a, stopped=True)
    cluster.wait(0)
    assert cluster.state_of(large) == "active"


def test_a_waiting_jobs_search_holds_up_nobody_and_it_starts_afterwards(make_cluster, brake):
    cluster = make_cluster(node("a", 2), node("b", 1))
    running, on_b = (cluster.grant(gpus=gpus, ttl="1d") for gpus in (2, 1))
    large, small = cluster.queue(**LARGE), cluster.queue(gpus=1, select={"node": "b"})
    cluster.restart()  # it no longer knows how long the large job's search takes
    with ThreadPoolExecutor() as pool, brake:
        cluster.release(running, stopped=True)
        cluster.release(on_b, stopped=True)
        scheduling = pool.submit(cluster.run_loops, "queue")
        wait_until(lambda: cluster.state_of(small) == "active")
        assert serves_others(cluster) and brake.held
        assert cluster.refusal("busy", gpus=1)["reasons"][-1]["reason"] == "held"
    scheduling.result()
    assert cluster.state_of(large) == "active"


def test_every_slow_job_of_a_user_gets_its_search_while_releases_keep_coming(make_cluster, monkeypatch):
    monkeypatch.setattr(job_searches, "FAST_SEARCH", 0)
    monkeypatch.setattr(searches, "SLOW_SEARCH", 0)
    cluster = make_cluster(node("a", 2), node("b", 2))
    _, on_b = (cluster.grant(gpus=2, select={"node": name}, ttl="1d") for name in "ab")
    for memory in range(1, 9):
        cluster.queue(**LARGE, select={"node": "a"}, memory=f"{memory}MiB")
    last = cluster.queue(**LARGE)
    cluster.release(on_b, stopped=True)
    for _ in range(3):
        cluster.release(cluster.grant(cpus=1), stopped=True)
        cluster.wait(1)
    assert cluster.state_of(last) == "active"


@pytest.mark.parametrize("waiting", [{"gpus": 1}, {"total": {"gpus": 1}}])
def test_a_gpu_released_through_another_allocator_goes_to_the_waiting_job(make_cluster, waiting):
    one, other = make_cluster(node("a", 1), rules="version: 1\nqueue: {hold_for: 0}"), make_cluster()
    other.database, other.rules_file, other.nodes = one.database, one.rules_file, one.nodes
    other.restart()
    other.scrape(after=0)
    running = one.grant(gpus=1)
    first = one.queue(**waiting, priority=100)
    other.run_loops("database", "queue")
    one.release(running, stopped=True)
    other.refusal("busy", gpus=1)
    assert one.state_of(first) == "active"


def test_a_new_request_does_not_pass_a_job_that_waits_behind_the_hold(make_cluster):
    cluster = make_cluster(node("a", 2), node("b", 1))
    _, on_b = (cluster.grant(gpus=gpus, ttl="1d") for gpus in (2, 1))
    cluster.queue(gpus=2)
    behind = cluster.queue(gpus=1)
    cluster.release(on_b, stopped=True)
    cluster.refusal("busy", gpus=1)
    assert cluster.state_of(behind) == "active"


def test_waiting_jobs_are_explained_one_at_a_time(make_cluster, brake):
    cluster = make_cluster(node("a", 1))
    cluster.grant(gpus=1)
    leases = [cluster.queue(gpus=1, user="hog") for _ in range(4)]
    get = cluster.http.application.test_client().get
    with ThreadPoolExecutor() as pool, brake:
        pool.submit(get, f"/leases/{leases[0]['lease']}")
        wait_until(lambda: brake.held)
        for lease in leases[1:3]:
            assert cluster.get(f"/leases/{lease['lease']}")["queue"]["blocked_by"]["code"] == "busy"
        assert brake.held == 1


@pytest.fixture
def short_deadlines(monkeypatch):
    monkeypatch.setattr(writer, "STALLED_AFTER", 0.2)
    monkeypatch.setattr(scheduler, "WRITE_TIMEOUT", 0.5)


def test_reads_answer_while_sqlite_is_locked_and_a_failed_write_stays_undone(make_cluster, short_deadlines):
    cluster = make_cluster(node("a", 2))
    lease = cluster.grant(gpus=1)
    with closing(sqlite3.connect(cluster.database, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        cluster.refusal("store_unavailable", gpus=1)
        assert cluster.http.get("/-/ready").status_code == 503
        assert "promalloc_allocator_store_up 0" in cluster.http.get("/metrics").text
        assert cluster.gpus("a") == ["leased", "free"] and cluster.state_of(lease) == "active"
        cluster.grant(gpus=1, dry_run=True)
        cluster.nodes["b"] = node("b", 1)
        cluster.take_samples()
        cluster.run_loops("telemetry")
        assert len(cluster.get("/nodes")["nodes"]) == 2
    wait_until(lambda: cluster.run_loops("database") or cluster.http.get("/-/ready").status_code == 200)
    assert [each["lease"] for each in cluster.get("/leases")["leases"]] == [lease["lease"]]


def test_a_write_that_hangs_does_not_keep_its_users_turn_to_search(make_cluster, brake):
    cluster = make_cluster(node("a", 8))
    with ThreadPoolExecutor() as pool, brake:
        reply = ask_in(pool, cluster, **LARGE)
        wait_until(lambda: brake.held)
        with writer_blocked(cluster.service):
            brake.is_off.set()
            wait_until(lambda: cluster.service.ledger.writer.waiting)
            cluster.grant(**LARGE, dry_run=True)
    assert reply.result().status_code == 201


def test_few_calls_pile_up_behind_a_database_that_does_not_answer(make_cluster, short_deadlines, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_WAITING_WHILE_STALLED", 2)
    cluster = make_cluster(node("a", 2))
    with writer_blocked(cluster.service):
        for _ in range(4):
            cluster.refusal("store_unavailable", gpus=1)
        assert cluster.service.ledger.writer.waiting == 2


def test_a_lease_granted_while_telemetry_is_being_counted_stays_counted(make_cluster, monkeypatch):
    cluster = make_cluster(node("a", 1))
    ledger, publish = cluster.service.ledger, cluster.service.ledger.publish_telemetry
    monkeypatch.setattr(ledger, "publish_telemetry", lambda built: (cluster.grant(gpus=1), publish(built)))
    cluster.scrape()
    cluster.refusal("busy", gpus=1)


def test_telemetry_that_arrives_during_a_write_is_not_lost(make_cluster, short_deadlines):
    cluster = make_cluster(node("a", 1))
    cluster.nodes["a"].up = False
    cluster.now += 1
    cluster.take_samples()
    with ThreadPoolExecutor() as pool, writer_blocked(cluster.service):
        wait_until(lambda: cluster.service.ledger.store_problem)
        pool.submit(cluster.run_loops, "telemetry").result()
    cluster.run_loops("database")
    assert cluster.get("/nodes/a")["state"] == "down"


def test_a_restart_logs_no_events_even_if_they_are_checked_during_the_first_read(make_cluster, monkeypatch):
    cluster, rebuild = make_cluster(node("a", 1), node("b", 1)), Refresher._rebuild

    def check_events_first(refresher):
        if cluster.service.refresher is refresher:
            cluster.run_loops("events")
        rebuild(refresher)

    monkeypatch.setattr(Refresher, "_rebuild", check_events_first)
    cluster.restart()
    cluster.scrape()
    assert cluster.get("/events?kind=node,gpu,reboot")["events"] == []
