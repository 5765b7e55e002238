"""What only a database server can do to an allocator."""

import socket
import socketserver
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from select import select

import psycopg
import pytest

from promalloc import Client
from promalloc.store.backends import postgres as driver
from promalloc.store.backends.database import MAX_CONNECTIONS
from promalloc.store.backends.opening import shown
from promalloc.store.errors import CommitUnknown, StoreError
from promalloc.store.store import Store
from tests.store.samples import add, lease
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.ports import free_port
from tests.support.postgres import PASSWORD
from tests.support.waiting import wait_until
from tests.web.auth.guarded import bearer, write_tokens


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def losing_a_commit_s_reply(postgres, url):
    """A relay. Once the event is set, it hangs up in place of the next reply to a commit."""
    armed = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", postgres.port)) as server, suppress(OSError):
                other = {server: self.request, self.request: server}
                while data := (source := select(other, [], [])[0][0]).recv(65536):
                    if source is server and b"COMMIT" in data and armed.is_set():
                        armed.clear()
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.02]).start()
        try:
            yield url.replace(f":{postgres.port}/", f":{relay.server_address[1]}/"), armed
        finally:
            relay.shutdown()


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_an_allocator_outlasts_a_restart_of_the_server(postgres, cluster_on, open_store, how):
    url = postgres.new_database()
    cluster, unaware = cluster_on(url, node("a", 2)), open_store(url)
    kept, before = cluster.grant(gpus=1), add(unaware, lease("before"))
    assert unaware.lease("before")
    getattr(postgres, how)()
    try:
        replies = [cluster.ask(gpus=1), cluster.http.get("/leases?state=released")]
        assert cluster.state_of(kept) == "active"  # live leases are read from memory
    finally:
        postgres.start()
    assert [reply.json["code"] for reply in replies] == ["store_unavailable"] * 2
    assert PASSWORD not in replies[0].text + replies[1].text

    assert unaware.lease("before")
    assert not add(unaware, lease("after")).follows(before.epoch, before.revision)  # it may be a replica
    assert cluster.state_of(kept) == "active"
    cluster.grant(gpus=1)
    cluster.refusal("busy", gpus=1)


def test_a_commit_whose_reply_is_lost_is_found_by_the_retry(postgres, cluster_on):
    with losing_a_commit_s_reply(postgres, postgres.new_database()) as (url, armed):
        cluster = cluster_on(url, node("a", 1))
        asked = {"json": {"gpus": 1}, "headers": {"Idempotency-Key": "once"}}
        armed.set()
        lost = cluster.http.post("/allocate", **asked)
        assert lost.status_code == 503
        assert "may or may not" in lost.json["detail"]
        cluster.refusal("busy", gpus=1)
        assert cluster.http.post("/allocate", **asked).status_code == 200
        armed.set()
        with pytest.raises(CommitUnknown):
            add(cluster.service.store, lease("unknown"))


def test_a_frozen_allocator_loses_the_lock_and_its_write(postgres, open_store, monkeypatch):
    monkeypatch.setattr(driver, "IDLE_TIMEOUT", 1)
    url = postgres.new_database()
    frozen, other = open_store(url), open_store(url)
    with pytest.raises(StoreError), frozen.write() as transaction:
        transaction.add(lease("frozen"), None)
        add(other, lease("other"))
    assert add(frozen, lease("thawed")).revision == 2
    assert (other.lease("frozen"), other.lease("other")) == (None, lease("other"))


def test_writes_do_not_each_sit_out_a_lock_that_someone_keeps(postgres, open_store, monkeypatch):
    monkeypatch.setattr(driver, "LOCK_TIMEOUT", 1.1)
    url = postgres.new_database()
    store = open_store(url)
    with psycopg.connect(url) as someone:
        someone.execute("SELECT * FROM revision FOR UPDATE")
        started = time.monotonic()
        for _ in range(50):
            with pytest.raises(StoreError, match="lock timeout"):
                add(store, lease("one"))
        assert time.monotonic() - started < 25


def test_the_server_s_defaults_cannot_weaken_a_commit(postgres, open_store):
    url = postgres.new_database()
    for setting in ("synchronous_commit = off", "default_transaction_isolation = serializable"):
        sql(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")
    with open_store(url).write() as transaction:
        show = transaction.connection.exec_driver_sql
        assert show("SHOW synchronous_commit").scalar() == "on"
        assert show("SHOW transaction_isolation").scalar() == "read committed"


def test_many_threads_share_a_few_connections(postgres, open_store):
    store = open_store(postgres.new_database())
    add(store, lease("one"))

    def backend(_):
        with store.reading() as connection:
            return connection.exec_driver_sql("SELECT pg_backend_pid(), pg_sleep(0.02)").scalar()

    with ThreadPoolExecutor(150) as pool:
        assert len(set(pool.map(backend, range(150)))) < MAX_CONNECTIONS


@pytest.mark.parametrize(
    ("ours", "statement", "message"),
    [
        (False, "CREATE TABLE leases (id int)", "another program"),
        (True, "UPDATE alembic_version SET version_num = '9999'", "format 9999, from a newer promalloc"),
    ],
)
def test_a_database_that_is_not_ours_is_refused_untouched(postgres, ours, statement, message):
    url = postgres.new_database()
    if ours:
        Store(url).close()
    sql(url, statement)
    columns = "SELECT attrelid, attname FROM pg_attribute ORDER BY 1, 2"
    before = sql(url, columns)
    with pytest.raises(StoreError, match=message):
        Store(url)
    assert sql(url, columns) == before


def test_a_database_that_cannot_hold_every_name_is_refused(postgres):
    with pytest.raises(StoreError, match="encoding is LATIN1"):
        Store(postgres.new_database("ENCODING LATIN1 TEMPLATE template0"))


def test_every_way_of_writing_the_url_works(postgres):
    url = postgres.new_database()
    rest, name = url.partition("://")[2], url.rpartition("/")[2]
    for written in (
        f" Postgres://{rest}\r\n",
        f"postgresql+psycopg://{rest}?connect_timeout=9",
        f"postgresql://promalloc@127.0.0.1:{free_port()},127.0.0.1:{postgres.port}/{name}?password={PASSWORD}",
    ):
        with closing(Store(written)) as store:
            assert store.revision() == 0
        assert PASSWORD not in shown(written)
    assert shown(url) == f"postgresql://promalloc@127.0.0.1:{postgres.port}/{name}"


@pytest.mark.parametrize(
    "written",
    [
        "postgresql://promalloc:secret@{}/postgres",
        "postgresql://promalloc:se@cret@{}/postgres",
        "postgresql://promalloc:se/cret@{}/postgres",
        "postgresql://promalloc:se?cret@{}/postgres",
        "postgresql://promalloc:secret%zz@{}/postgres",
        "postgresql://promalloc:secret%ff@{}/postgres",
        "postgresql://promalloc:secret/postgres",
        "postgresql:/promalloc:secret@{}/postgres",
        "postgresql://{}/postgres?password=se@cret",
        "postgresql://{}/postgres?password=se&cret=1",
        "host=127.0.0.1 password=secret",
    ],
)
def test_a_wrong_url_is_explained_without_its_password(postgres, written):
    written = written.format(f"127.0.0.1:{postgres.port}")
    with pytest.raises(StoreError, match=r"write it as|authentication failed") as caught:
        Store(written)
    assert "cret" not in f"{shown(written)} {caught.value}"


def test_a_missing_driver_is_named(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, driver.__name__)
    with pytest.raises(StoreError, match=r"pip install '\.\[postgres\]'"):
        Store(postgres.url())


def test_two_allocators_on_postgres_honour_each_other_s_tokens(postgres, tmp_path):
    url, nowhere = postgres.new_database(), f"127.0.0.1:{free_port()}"
    admin = write_tokens(tmp_path / "tokens")["admin"]
    flags = "--scrape", nowhere, "--tokens", str(tmp_path / "tokens")
    with (
        Allocator(tmp_path / "a", *flags, database=url) as one,
        Allocator(tmp_path / "b", *flags, database=url) as other,
    ):
        secret = Client(one.url, admin).create_token("eve")["secret"]
        assert Client(other.url, secret).whoami()["token"]["user"] == "eve"
        Client(one.url, admin).revoke_tokens("eve")
        wait_until(lambda: other.call("GET", "/whoami", headers=bearer(secret)).status_code == 401)
