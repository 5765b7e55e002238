"""`promalloc db copy`, between SQLite and the real PostgreSQL."""

import sqlite3
import threading
from contextlib import closing, suppress
from itertools import count

import pytest
from sqlalchemy import inspect

from promalloc.model.lease import LeaseState
from promalloc.store import tables
from promalloc.store.backends.opening import connect
from promalloc.store.errors import StoreError
from promalloc.store.formats import FORMATS
from promalloc.store.store import LeaseFilter, Store
from tests.store.samples import add, lease
from tests.store.test_backup import run_from_manual
from tests.store.test_formats import restore
from tests.support.cluster import indices, node
from tests.support.postgres import PASSWORD
from tests.support.waiting import wait_until
from tests.web.auth.guarded import promalloc


def copy(source, target, *flags, status=0):
    done = promalloc("db", "copy", "--from", source, "--to", target, *flags)
    assert done.exit_code == status and PASSWORD not in done.output, done.output
    return done.output


def rows(location):
    """Returns every row of every table that the database really has."""
    with closing(connect(str(location))) as database, database.snapshot() as connection:
        names = set(inspect(connection).get_table_names()) - {"alembic_version"}
        return {name: set(connection.execute(tables.metadata.tables[name].select())) for name in names}


def test_every_row_goes_to_postgres_and_back(postgres, tmp_path):
    first, url, last = tmp_path / "first.db", postgres.new_database(), tmp_path / "it's 100% \\ new/:last.db"
    restore("0006", first)
    with closing(sqlite3.connect(first)) as database, database:
        database.execute("UPDATE drains SET reason = ?", ("é\t\\N\r\n\\.\n'%s",))
        database.execute("UPDATE gpu_time SET used = 0.1 + 0.2")
    before = rows(first)
    assert all(before.values()) and {row.state for row in before["leases"]} == set(LeaseState)

    assert "9 leases, 2 nodes" in copy(first, url)
    assert rows(first) == rows(url) == before
    copy(url, last)
    assert rows(url) == rows(last) == before
    assert [path.stat().st_mode & 0o777 for path in (first, last, last.parent)] == [0o600, 0o600, 0o700]
    with pytest.raises(StoreError) as refused:
        Store(url)
    assert f"moved its leases to {last}," in str(refused.value)


def test_a_live_site_moves_to_postgres_and_back(postgres, make_cluster, tmp_path):
    cluster = make_cluster(node("a", 4), node("b", 2))
    cluster.http.post("/nodes/b/drain", json={"reason": "fans"})
    for port in (1, 2):
        cluster.http.post("/announce", json={"node": f"new-{port}", "port": port})
    cluster.http.post("/newcomers/new-1/accept")

    def keyed():
        return cluster.http.post("/allocate", json={"gpus": 3}, headers={"Idempotency-Key": "k"}).json

    running = keyed()
    cluster.start(running)
    waiting = [cluster.queue(gpus=4, user=user) for user in ("c", "a", "b")]
    cluster.scrape(after=120)
    cluster.run_loops("usage")

    def seen():
        cluster.run_loops("queue")
        return [cluster.get(path) for path in ("/leases?state=all", "/usage", "/newcomers", "/targets")]

    before = seen()
    for target in (postgres.new_database(), str(tmp_path / "back.db")):
        run_from_manual("promalloc db copy", tmp_path, DB=str(cluster.database), NEW_DB=target)
        for late in (cluster.http.post(f"/leases/{running['lease']}/renew"), cluster.ask(gpus=1, wait=True)):
            assert (late.status_code, late.json["code"]) == (503, "store_unavailable")
            assert "moved its leases" in late.json["detail"] and PASSWORD not in late.text
        assert cluster.http.get("/-/ready").status_code == 503

        cluster.database = target
        cluster.restart()
        assert seen() == before
        assert keyed()["lease"] == running["lease"] and cluster.get("/nodes/b")["drained"]

    cluster.stop(running)
    cluster.release(running, stopped=True)
    cluster.scrape()
    assert list(map(cluster.state_of, waiting)) == ["active", "queued", "queued"]


def test_each_write_is_in_the_copy_or_was_refused(open_store, location, tmp_path):
    store, written = open_store(location), []

    def write_until_refused():
        with suppress(StoreError):
            for number in count():
                add(store, lease(f"lease-{number}"))
                written.append(f"lease-{number}")
                stop.wait(0.002)  # SQLite's lock has no queue, so a writer that never pauses would keep it
                assert not stop.is_set()

    stop, writer = threading.Event(), threading.Thread(target=write_until_refused)
    writer.start()
    try:
        wait_until(lambda: written[20:])
        copy(location, tmp_path / "copy.db")
        writer.join(60)
        assert not writer.is_alive()
    finally:
        stop.set()
    assert {row.id for row in rows(tmp_path / "copy.db")["leases"]} == set(written)


def test_an_allocator_that_already_runs_on_the_empty_target_sees_the_leases(
    location, make_cluster, cluster_on
):
    old, new = make_cluster(node("a", 2)), cluster_on(location)
    taken = indices(old.grant(gpus=1))
    for _ in range(5):  # so that its revision is past that of the lease
        new.service.ledger.write(lambda write: write.transaction.probe())
    for _ in range(10):
        old.service.ledger.write(lambda write: write.transaction.probe())
    copy(old.database, location)
    new.nodes = old.nodes
    new.scrape()
    assert sorted(taken + indices(new.grant(gpus=1))) == [0, 1]
    new.refusal("busy", gpus=1)


@pytest.mark.parametrize("version", FORMATS[:-1])
def test_an_older_format_is_copied_and_left_as_it_is(postgres, open_store, tmp_path, version):
    old, upgraded, url = tmp_path / "old.db", tmp_path / "upgraded.db", postgres.new_database()
    for path in (old, upgraded):
        restore(version, path)
    before = old.read_bytes()
    assert f"older format {version}" in copy(old, url)
    assert old.read_bytes() == before
    everything = LeaseFilter(tuple(LeaseState))
    assert open_store(url).leases(everything) == open_store(upgraded).leases(everything)
    assert rows(url) == rows(upgraded)


def test_a_target_that_holds_anything_is_refused_and_the_source_stays_open(open_store, new_location):
    source, target = new_location(), new_location()
    add(open_store(source), lease("mine"))
    with open_store(target).write() as transaction:
        transaction.connection.execute(tables.drains.insert(), {"node": "a", "reason": "x", "revision": 1})
    before = rows(target)
    assert "not empty (rows in drains: 1)" in copy(source, target, status=1)
    assert "the source itself" in copy(source, source, status=1)
    assert rows(target) == before
    add(open_store(source), lease("later"))


def test_a_copy_that_fails_halfway_changes_neither_database(postgres, open_store, tmp_path):
    source, url = tmp_path / "source.db", postgres.new_database()
    restore("0005", source)
    with closing(sqlite3.connect(source)) as database, database:
        database.execute("UPDATE usage SET day = 1e12")  # the last table, and too large for PostgreSQL
    assert "out of range" in copy(source, url, status=1)
    assert rows(url) == {}
    add(open_store(source), lease("later"))


def test_the_source_can_be_kept_open_or_reopened(open_store, location, tmp_path):
    store = open_store(location)
    assert "left open" in copy(location, tmp_path / "trial.db", "--keep-source")
    add(store, lease("first"))
    assert "restart every allocator" in copy(location, tmp_path / "moved.db")
    assert "moved once before" in copy(location, tmp_path / "again.db")
    with pytest.raises(StoreError, match=r"again\.db"):
        add(store, lease("refused"))
    assert "is open for writing again" in promalloc("db", "reopen", "--db", location).output
    add(store, lease("second"))
    assert {row.id for row in rows(location)["leases"]} == {"first", "second"}


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("missing.db", "new.db", "missing.db: there is no such file"),
        ("notes.txt", "new.db", "notes.txt: file is not a database"),
        ("leases.db", "notes.txt", "notes.txt: file is not a database"),
        ("leases.db", "./leases.db", "the source itself"),
        ("leases.db", "notes.txt/new.db", "cannot make the folder"),
        ("leases.db", "{server}/missing", '"missing" does not exist'),
        ("{server}/postgres", "new.db", "it is empty"),
        ("leases.db", f"postgresql://user:{PASSWORD}@x@127.0.0.1/leases", "%40"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(
    postgres, open_store, tmp_path, monkeypatch, source, target, message
):
    monkeypatch.chdir(tmp_path)
    store = open_store("leases.db")
    add(store, lease("first"))
    (tmp_path / "notes.txt").write_text("version: 1\n")
    before = set(tmp_path.iterdir())
    named = (each.format(server=postgres.url().rpartition("/")[0]) for each in (source, target))
    assert message in copy(*named, status=1)
    assert set(tmp_path.iterdir()) == before and (tmp_path / "notes.txt").read_text() == "version: 1\n"
    add(store, lease("later"))


@pytest.mark.parametrize("url", ["me:hunter2@127.0.0.1:5432/leases", "postgres//me:hunter2@127.0.0.1/leases"])
def test_a_mistyped_url_is_not_taken_for_a_file(open_store, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    add(open_store("old.db"), lease("mine"))
    said = copy("old.db", url, status=1)
    assert "write it as postgresql://" in said and "hunter2" not in said
    add(open_store("old.db"), lease("later"))


def test_the_advice_names_the_new_file_by_its_full_path(open_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store("old.db")
    assert f"--db {tmp_path}/new.db" in copy("old.db", "new.db")
    with pytest.raises(StoreError, match=f"{tmp_path}/new.db"):
        add(store, lease("later"))
