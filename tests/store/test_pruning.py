import pytest
from sqlalchemy import select, update

from promalloc.service.upkeep import pruner
from promalloc.store import tables
from promalloc.store.errors import HistoryLost
from tests.store.samples import add, lease
from tests.support.cluster import node

DAY = 86400


def count_until(store, time):
    with store.write() as transaction:
        transaction.connection.execute(update(tables.meter).values(counted_until=time))


def test_only_counted_leases_that_ended_thirty_days_ago_go(cluster_on, location, monkeypatch):
    monkeypatch.setattr(pruner, "ROWS_PER_WRITE", 2)
    cluster = cluster_on(location, node("a"))
    store, ages = cluster.service.store, (29.9, 30.1, 35, 41, 42, 43, 44, 45)
    add(store, lease("live"), *(lease(str(age), ended_at=cluster.now - age * DAY) for age in ages))

    def left_once_counted_until(time):
        count_until(store, time)
        cluster.run_loops("pruning")
        with store.reading() as connection:
            return set(connection.scalars(select(tables.leases.c.id)))

    assert left_once_counted_until(cluster.now - 40 * DAY) == {"live", "29.9", "30.1", "35"}
    assert left_once_counted_until(cluster.now) == {"live", "29.9"}


def test_usage_totals_outlast_their_leases(cluster_on, location):
    cluster = cluster_on(location, node("a", 1))
    cluster.run_loops("usage")
    held = cluster.grant(gpus=1)
    cluster.wait(1800)
    cluster.release(held)
    cluster.scrape(after=31 * DAY)
    cluster.run_loops("usage")
    cluster.run_loops("pruning")
    assert cluster.http.get(f"/leases/{held['lease']}").status_code == 404
    with cluster.service.store.reading() as connection:
        assert sum(connection.scalars(select(tables.gpu_time.c.granted))) == pytest.approx(1800)


def test_one_that_missed_the_end_of_a_pruned_lease_is_told(open_store, location):
    store = open_store(location)
    before = add(store, lease("one"))
    with store.write() as after:
        after.change(lease("one", ended_at=5))
    count_until(store, 10)
    with store.write() as transaction:
        assert transaction.prune(ended_before=10, limit=5) == 1
    with pytest.raises(HistoryLost), store.write() as transaction:
        assert transaction.follows(after.epoch, after.revision)
        assert not transaction.follows(before.epoch, before.revision)
        transaction.changes_since(before.revision)
