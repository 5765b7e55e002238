"""The writer: commands that wait together share a transaction, take turns, and have deadlines."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from promalloc.model.node import DrainTarget
from promalloc.service import writer
from promalloc.store.errors import CommitUnknown, StoreError
from promalloc.store.store import Store
from promalloc.store.transaction import Transaction
from promalloc.web.app import create_app
from tests.support.cluster import indices, node, writer_blocked
from tests.support.waiting import wait_until

ONE = {"json": {"gpus": 1, "user": "ada"}}


@pytest.fixture
def commits(monkeypatch):
    """How many leases each commit wrote, leaving out those that wrote none."""
    sizes, commit = [], Transaction.commit

    def counted(transaction):
        commit(transaction)
        if changes := len(transaction.serials):
            sizes.append(changes)

    monkeypatch.setattr(writer, "_BATCH_SECONDS", 600)
    monkeypatch.setattr(writer, "_SHARED_BATCH_SECONDS", 600)
    monkeypatch.setattr(Transaction, "commit", counted)
    return sizes


def together(cluster, *calls):
    """Returns the replies to calls that all wait, in this order, before the first is decided."""
    app, replies = create_app(cluster.service), []
    with ThreadPoolExecutor(len(calls)) as pool, writer_blocked(cluster.service):
        for call in calls:
            replies.append(
                pool.submit(app.test_client().open, **{"path": "/allocate", "method": "POST", **call})
            )
            wait_until(lambda: cluster.service.ledger.writer.waiting == len(replies), interval=0.001)
    return [reply.result() for reply in replies]


def codes(replies):
    return [reply.json.get("code", reply.status_code) for reply in replies]


def test_each_sees_the_grants_before_it_and_all_are_on_disk(make_cluster, commits):
    cluster = make_cluster(node("a", 3))
    replies = together(cluster, *[ONE] * 5)
    assert codes(replies) == [201, 201, 201, "busy", "busy"]
    assert sorted(indices(reply.json) for reply in replies[:3]) == [[0], [1], [2]]
    assert commits[-1] == 3
    with closing(Store(cluster.database)) as other:
        assert all(other.lease(reply.json["lease"]) for reply in replies[:3])


def test_a_quota_counts_each_grant_once(make_cluster, commits):
    cluster = make_cluster(node("a", 8), rules="version: 1\nquotas: [{user: ada, gpus: 3}]")
    assert codes(together(cluster, ONE, ONE)) == [201, 201]
    assert codes(together(cluster, ONE, ONE)) == [201, "over_quota"]


def test_a_key_holds_within_a_batch_and_a_mismatch_fails_alone(make_cluster, commits):
    cluster, key = make_cluster(node("a", 8)), {"headers": {"Idempotency-Key": "k"}}
    replies = together(cluster, ONE | key, ONE | key, {"json": {"gpus": 2, "user": "ada"}} | key, ONE)
    assert codes(replies) == [201, 200, "idempotency_mismatch", 201]
    assert replies[0].json["lease"] == replies[1].json["lease"]
    assert commits[-1] == 2


def test_callers_take_turns(make_cluster, commits):
    cluster = make_cluster(node("a", 2))
    replies = together(cluster, ONE, ONE, ONE, {"json": {"gpus": 1, "user": "bo"}})
    assert codes(replies) == [201, "busy", "busy", 201]


def test_a_release_goes_ahead_of_requests(make_cluster, commits):
    cluster = make_cluster(node("a", 1))
    lease = cluster.grant(gpus=1)
    release = {"path": f"/leases/{lease['lease']}?stopped=true", "method": "DELETE"}
    assert codes(together(cluster, ONE, release)) == [201, 200]


def test_a_command_past_its_deadline_is_never_run(make_cluster):
    service, ran = make_cluster(node("a", 1)).service, []
    with writer_blocked(service), pytest.raises(StoreError, match="not written within"):
        service.ledger.write(ran.append, deadline=time.monotonic() + 0.01)
    service.ledger.write(lambda _: None)
    assert ran == []


def test_a_command_that_is_almost_late_is_dropped_so_that_it_cannot_fail_its_batch(make_cluster):
    service, ran, started = make_cluster(node("a", 1)).service, [], time.monotonic()
    with writer_blocked(service):
        service.ledger.writer.submit(ran.append, "", urgent=False, deadline=started + 1)
        wait_until(lambda: time.monotonic() > started + 0.92, interval=0.005)
    service.ledger.write(lambda _: None)
    assert ran == [] and service.ledger.store_problem is None


def test_a_command_that_ends_past_its_deadline_is_rolled_back(make_cluster):
    cluster, failures = make_cluster(node("a", 1)), []

    def slow(write):
        write.set_drain(DrainTarget("node", "a"), "late", "a")
        wait_until(lambda: failures)

    with pytest.raises(StoreError) as failure:
        cluster.service.ledger.write(slow, deadline=time.monotonic() + 0.5)
    failures.append(failure)
    cluster.grant(gpus=1)
    cluster.restart()
    assert cluster.get("/nodes/a")["state"] == "ready"


def test_a_batch_takes_no_more_once_its_time_is_up(make_cluster, commits, monkeypatch):
    cluster = make_cluster(node("a", 8))
    monkeypatch.setattr(writer, "_BATCH_SECONDS", -1)
    assert codes(together(cluster, ONE, ONE, ONE)) == [201] * 3
    assert commits[-3:] == [1, 1, 1]


@pytest.mark.parametrize("went_through", [False, True])
def test_after_a_failed_commit_all_are_told_and_the_database_decides(make_cluster, commits, went_through):
    cluster = make_cluster(node("a", 3), rules="version: 1\nquotas: [{user: ada, gpus: 3}]")
    commit = Transaction.commit

    def failing(transaction):
        if went_through:
            commit(transaction)
            raise CommitUnknown("the connection broke")
        raise StoreError("the disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transaction, "commit", failing)
        assert codes(together(cluster, *[ONE] * 4)) == ["store_unavailable"] * 4
    assert cluster.gpus("a") == ["free"] * 3

    expected = ["over_quota"] * 4 if went_through else [201, 201, 201, "over_quota"]
    assert codes(together(cluster, *[ONE] * 4)) == expected
    assert cluster.gpus("a") == ["leased"] * 3
    assert len(cluster.get("/leases")["leases"]) == 3
