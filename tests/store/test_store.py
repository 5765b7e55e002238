"""What both databases must do alike."""

import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from msgspec.structs import replace

from promalloc.model.lease import Hold, LeaseState, Waiting
from promalloc.model.node import DrainTarget
from promalloc.store import tables
from promalloc.store.errors import HistoryLost, StoreError
from promalloc.store.store import LeaseFilter
from promalloc.store.transaction import Idempotency
from tests.store.samples import add, lease
from tests.support.cluster import node

ODD = ["a\0b", "%", "_", "'; --", '"\\', "%s %(id)s :id ?", "\U0001d11e\u202e", "A"]


def names(store, **wanted):
    return [each.id for each in store.leases(LeaseFilter(**wanted))[0]]


def test_a_new_database_has_today_s_tables(open_store, location):
    with open_store(location).reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_another_writer_sees_each_change_exactly(open_store, location):
    first, second = open_store(location), open_store(location)
    running, ended = lease("running", team="t"), lease("ended", ended_at=1_800_000_000.1234567)
    waiting = Waiting(0.1, Hold(running.members, 0.2, 0.3), 4)
    queued = replace(lease("queued"), state=LeaseState.QUEUED, members=(), waiting=waiting)
    seen = add(first, running, lease("ended")).revision
    with first.write() as transaction:
        transaction.change(ended)
        transaction.add(queued, Idempotency("key", "digest"))
        transaction.set_drain(DrainTarget("gpu", "GPU-0"), "fan")
    with second.write() as transaction:
        leases, drains, *_ = transaction.changes_since(seen)
        assert (set(leases), drains) == ({ended, queued}, {DrainTarget("gpu", "GPU-0"): "fan"})
        assert set(transaction.current(ended.ended_at).leases) == {running, queued}
        assert set(transaction.current(ended.ended_at - 1).leases) == {running, queued, ended}
        assert transaction.lease_with_key("anonymous", "key") == (queued, "digest")
        assert transaction.lease_with_key("other", "key") is None
        assert transaction.lease("ended").stopped is True
    assert second.revision() == seen + 3


def test_a_write_that_fails_leaves_nothing_and_the_next_works(open_store, location):
    store = open_store(location)
    add(store, lease("kept"))
    with pytest.raises(StoreError):
        add(store, lease("lost"), lease("kept"))
    with pytest.raises(ZeroDivisionError), store.write() as transaction:
        transaction.set_drain(DrainTarget("node", "a"), "lost")
        _ = 1 / 0
    add(store, lease("next"))
    with store.write() as transaction:
        assert (transaction.revision, transaction.current(0).drains) == (2, {})
    assert names(store) == ["kept", "next"]


def test_writers_take_turns(open_store, location):
    stores, together = [open_store(location) for _ in range(4)], threading.Barrier(4)

    def write(number):
        together.wait()
        return [add(stores[number], lease(f"{number}-{each}")).revision for each in range(25)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(each for some in pool.map(write, range(4)) for each in some) == list(range(1, 101))


def test_pages_and_filters_take_text_as_it_is(open_store, location):
    store = open_store(location)
    texts = [*ODD, "a"]
    add(store, *(lease(str(n), text, user=text, team=text, job=text) for n, text in enumerate(texts)))
    for number, text in enumerate(texts):
        for field in ("user", "team", "job", "node"):
            assert names(store, **{field: text}) == [str(number)], (field, text)
        assert store.lease(str(number)).request.user == text
        assert store.lease(text) is None
    page, after = store.leases(LeaseFilter(limit=len(ODD)))
    assert (len(page), names(store, after=after)) == (len(ODD), [str(len(ODD))])
    assert names(store, after=10**30) == []


def test_odd_text_in_a_request_is_no_failure(cluster_on, location):
    http = cluster_on(location, node("a", cpus=100)).http
    longest = "".join(chr(0x20000 + 97 * each) for each in range(253))  # no compression helps an index
    for text in (*ODD, longest, "\ud800"):
        path = quote(text, safe="", errors="surrogatepass")
        asked = {"cpus": 1, "user": text, "team": text, "job": text}
        for reply in (
            http.post("/allocate", json=asked, headers={"Idempotency-Key": path[:255]}),
            http.post("/nodes/a/drain", json={"reason": text}),
            http.delete("/nodes/a/drain"),
            http.get(f"/leases?user={path}&team={path}&job={path}&node={path}"),
            http.get(f"/leases/{path}"),
            http.post(f"/leases/{path}/renew"),
            http.delete(f"/leases/{path}"),
        ):
            assert reply.status_code < 500, (reply.request.url, reply.json)


def test_a_large_inventory_is_saved_and_replaced(make_cluster, open_store, location):
    [(spec, _)] = make_cluster(node("a", 1)).service.store.inventory()
    store, specs = open_store(location), [replace(spec, name=f"{each:03}") for each in range(600)]
    for seen_at in (None, 5.0):
        with store.write() as transaction:
            transaction.put_nodes((each, seen_at) for each in specs)
    assert sorted(store.inventory(), key=lambda each: each[0].name) == [(each, 5.0) for each in specs]


def test_nobody_follows_on_from_a_revision_that_the_database_lacks(open_store, location):
    store = open_store(location)
    last = add(store, lease("one"))
    with pytest.raises(HistoryLost), store.write() as transaction:
        assert transaction.follows(last.epoch, last.revision)
        assert not transaction.follows(last.epoch, last.revision + 1)
        transaction.changes_since(last.revision + 1)


def test_a_newcomer_that_called_one_allocator_is_accepted_through_another(cluster_on, location):
    first, second = cluster_on(location, node("a")), cluster_on(location, node("a"))
    announced = first.service.newcomers.announce("new", "127.0.0.9", 10835)
    assert second.service.newcomers.all() == [announced]
    assert second.http.post("/newcomers/new/accept").status_code == 200
    assert [each["state"] for each in first.get("/newcomers")["newcomers"]] == ["accepted"]
    assert first.service.store.accepted_targets() == ["127.0.0.9:10835"]
