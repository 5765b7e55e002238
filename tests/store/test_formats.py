"""Every version must open the databases that earlier ones wrote, and lose nothing in them."""

import json
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import pytest

from promalloc.model.lease import Lease, LeaseState
from promalloc.model.units import GIB
from promalloc.site.demo import SimulatedGpu
from promalloc.store import events, newcomers, tables
from promalloc.store.errors import StoreError
from promalloc.store.events import EventFilter
from promalloc.store.store import LeaseFilter, Store
from tests.support.cluster import Cluster, indices, node

FORMATS = Path(__file__).with_name("formats")
OLD_USAGE = (20833, "user-1", "", "", 100, 85, 42.5, 0, 0, 0)


def restore(version, path):
    """Returns the rows of leases and nodes, as they were written."""
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        database.executescript((FORMATS / f"{version}.sql").read_text(encoding="utf-8"))
        return [database.execute(f"SELECT * FROM {table}").fetchall() for table in ("leases", "nodes")]


def holds(now, then):
    """Later versions may add fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.fixture
def cluster(tmp_path):
    restore("0001", tmp_path / "leases.db")
    mig = node("mig", 1, gpu={"model": "NVIDIA A100-SXM4-40GB", "memory": 40 * GIB})
    mig.gpus[0].slices = [SimulatedGpu(f"MIG-mig-{slot}", "3g.20gb", 19 * GIB, 0) for slot in range(2)]
    with closing(Cluster(tmp_path, [node("big", 6), mig, node("spare")])) as opened:
        opened.scrape(after=60)
        yield opened


def test_today_s_format_has_a_dump(tmp_path):
    Store(tmp_path / "new.db").close()
    with closing(sqlite3.connect(tmp_path / "new.db")) as database:
        [(version,)] = database.execute("SELECT * FROM alembic_version")
    assert version == max(dump.stem for dump in FORMATS.iterdir())


@pytest.mark.parametrize("version", sorted(dump.stem for dump in FORMATS.iterdir()))
def test_every_stored_value_is_read(tmp_path, version):
    leases, nodes = restore(version, tmp_path / "leases.db")
    assert {row["state"] for row in leases} >= {"active", "orphaned", "released", "expired"}
    with closing(Store(tmp_path / "leases.db")) as store:
        for row in leases:
            columns = {key: value for key, value in dict(row).items() if key in Lease.__struct_fields__}
            written = columns | {
                key: json.loads(columns.get(key) or "[]") for key in ("request", "members", "returned")
            }
            written |= {
                key: json.loads(columns.get(key) or "null") for key in ("waiting", "notice", "warning")
            }
            written["usage_summary"] = json.loads(columns.get("usage_summary") or "{}")
            assert holds(msgspec.to_builtins(store.lease(row["id"])), written), row["id"]
        inventory = [[json.loads(row["spec"]), row["seen_at"]] for row in nodes]
        assert holds(msgspec.to_builtins(store.inventory()), inventory)


def test_every_stored_booking_is_read(tmp_path):
    restore("0005", tmp_path / "leases.db")
    with closing(Store(tmp_path / "leases.db")) as store, store.reading() as connection:
        rows = connection.execute(tables.bookings.select()).all()
        assert len(rows) == 2
        assert all(holds(msgspec.to_builtins(store.booking(row.id)), json.loads(row.content)) for row in rows)


def test_old_leases_keep_their_gpus_shares_and_slices(cluster):
    live = [lease["lease"] for lease in cluster.get("/leases")["leases"]]
    assert live == ["whole", "share", "vram", "slice", "gang"]  # nothing of the orphan runs any more
    assert cluster.gpus("big")[1:4] == ["leased", "leased", "shared"]
    assert cluster.get("/nodes/big")["gpus"][3]["free_share"] == 0.497
    assert cluster.gpus("mig") == ["split", "leased", "free"]
    assert cluster.http.post("/leases/share/renew").status_code == 200
    cluster.release({"lease": "whole"}, stopped=True)
    cluster.scrape()
    assert indices(cluster.grant(gpus=5)) == [0, 1, 2, 4, 5]


def test_old_drains_hold(cluster):
    drained = {each["name"]: each["reason"] for each in cluster.get("/nodes")["nodes"] if each["drained"]}
    assert list(drained) == ["spare"]
    assert "new fans" in drained["spare"]


def test_an_old_idempotency_key_gives_its_lease(cluster):
    request = {"gpus": 2, "cpus": 1.5, "memory": "8GiB", "disk": "1GiB", "gpu_model": "H100"}
    request |= {"min_gpu_memory": "80GB", "select": {"pool": "training"}, "job": "café", "user": "user-1"}
    request |= {"team": "vision", "priority": 3, "ttl": "2h", "max_runtime": "1d"}
    reply = cluster.http.post("/allocate", json=request, headers={"Idempotency-Key": "key-1"})
    assert (reply.status_code, reply.json.get("lease")) == (200, "whole")


def test_old_gpu_drains_and_newcomers_hold(tmp_path):
    restore("0003", tmp_path / "leases.db")
    with closing(Cluster(tmp_path, [node("a", 6), node("b", 4)])) as cluster:
        assert cluster.get("/nodes/a")["gpus"][5]["drain_reason"] == "fan"
        assert [each["state"] for each in cluster.get("/newcomers")["newcomers"]] == ["accepted", "rejected"]


def test_the_newest_dump_s_rows_mean_the_same_in_each_database(open_store, location, tmp_path):
    restore("0006", tmp_path / "dump.db")
    dump, store = open_store(tmp_path / "dump.db"), open_store(location)
    with dump.reading() as source, store.write() as transaction:
        for table in tables.metadata.sorted_tables:
            transaction.connection.execute(table.delete())
            transaction.connection.execute(table.insert(), source.execute(table.select()).mappings().all())
    everything = LeaseFilter(tuple(LeaseState))
    assert store.leases(everything) == dump.leases(everything)
    assert [member.node for member in store.lease("held").waiting.hold.members] == ["b", "a"]
    assert [each.node for each in store.read(partial(newcomers.announcements, heard_after=0))] == ["wait"]
    with store.reading() as connection:
        assert OLD_USAGE in connection.execute(tables.gpu_time.select()).all()
        assert [each.actor for each in events.page(connection, EventFilter())[0]] == ["ops"]
    with store.write() as transaction:
        assert [each.token.teams for each in transaction.current(0).tokens] == [("vision", "nlp")]


@pytest.mark.parametrize("version", ["0004", "0005"])
def test_old_usage_totals_stay_with_an_unknown_model(tmp_path, version):
    restore(version, tmp_path / "leases.db")
    with closing(Store(tmp_path / "leases.db")) as store, store.reading() as connection:
        assert OLD_USAGE in connection.execute(tables.gpu_time.select()).all()


def test_a_damaged_row_is_named(tmp_path):
    restore("0001", tmp_path / "leases.db")
    with closing(sqlite3.connect(tmp_path / "leases.db")) as database:
        database.executescript("UPDATE leases SET members = '[{'; UPDATE nodes SET spec = '1'")
    with closing(Store(tmp_path / "leases.db")) as store:
        with pytest.raises(StoreError, match="lease whole is damaged"):
            store.lease("whole")
        with pytest.raises(StoreError, match="node big is damaged"):
            store.inventory()


def test_an_old_queue_keeps_its_order_and_its_hold_promises_nothing(tmp_path):
    restore("0004", tmp_path / "leases.db")
    with closing(sqlite3.connect(tmp_path / "leases.db")) as database, database:
        database.row_factory = sqlite3.Row
        held = dict(database.execute("SELECT * FROM leases WHERE id = 'held'").fetchone())
        database.execute("DELETE FROM leases WHERE state = 'queued' AND id != 'held'")
        for serial, (name, since, priority) in enumerate(
            [("newer", 300, 0), ("older", 200, 0), ("urgent", 400, 9)]
        ):
            request = {"user": "user-2", "gpus": 4000, "workers": 2, "priority": priority}
            row = held | {
                "id": name,
                "serial": 100 + serial,
                "idempotency_key": None,
                "request": json.dumps(request),
            }
            row |= {"granted_at": 1800000000 + since, "waiting": json.dumps({"since": 1800000000 + since})}
            database.execute(f"INSERT INTO leases VALUES ({', '.join('?' * len(row))})", list(row.values()))
    with closing(Cluster(tmp_path, [node("a", 6), node("b", 4)])) as cluster:
        waiting = cluster.get("/queue")["leases"]
        assert [each["lease"] for each in waiting] == ["urgent", "held", "older", "newer"]
        assert not (waiting[1]["queue"]["hold"] or {}).get("starts_by")
