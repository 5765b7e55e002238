"""Requests that come together share a transaction."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from promalloc.service import group_commit
from promalloc.store.errors import CommitUnknown, StoreError
from promalloc.store.store import Store
from promalloc.store.transaction import Transaction
from promalloc.web.app import create_app
from tests.support.cluster import indices, node
from tests.support.waiting import wait_until

ONE = {"json": {"gpus": 1, "user": "ada"}}


@pytest.fixture
def commits(monkeypatch):
    """How many leases each commit wrote."""
    sizes, commit = [], Transaction.commit

    def counted(transaction):
        commit(transaction)
        sizes.append(len(transaction.written.leases))

    monkeypatch.setattr(group_commit, "_LONGEST", 600)
    monkeypatch.setattr(Transaction, "commit", counted)
    return sizes


def together(cluster, *calls):
    """The replies to calls that all wait, in this order, before the first is decided."""
    app, line = create_app(cluster.service), cluster.service.allocator._together._line
    with ThreadPoolExecutor(len(calls)) as pool:
        with cluster.service.ledger.lock:
            replies = []
            for call in calls:
                replies.append(pool.submit(app.test_client().post, "/allocate", **call))
                wait_until(lambda: len(line) == len(replies), interval=0.001)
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


def test_a_key_holds_within_a_group_and_a_mismatch_fails_alone(make_cluster, commits):
    cluster, key = make_cluster(node("a", 8)), {"headers": {"Idempotency-Key": "k"}}
    replies = together(cluster, ONE | key, ONE | key, {"json": {"gpus": 2, "user": "ada"}} | key, ONE)
    assert codes(replies) == [201, 200, "idempotency_mismatch", 201]
    assert replies[0].json["lease"] == replies[1].json["lease"]
    assert commits[-1] == 2


def test_a_queued_lease_ends_the_group(make_cluster, commits):
    cluster = make_cluster(node("a", 2))
    commits.clear()
    replies = together(cluster, ONE, {"json": {"gpus": 2, "wait": True}}, {"json": {"cpus": 1}})
    assert codes(replies) == [201, 202, 201]
    assert commits[0] == 2


def test_a_group_takes_no_more_once_its_time_is_up(make_cluster, commits, monkeypatch):
    cluster = make_cluster(node("a", 8))
    monkeypatch.setattr(group_commit, "_LONGEST", -1)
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
