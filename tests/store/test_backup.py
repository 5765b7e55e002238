"""The manual's commands for a backup and a restore, as it gives them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from promalloc.cli.main import main
from tests.store.samples import add, lease
from tests.support.cluster import node
from tests.support.manual import read_pages
from tests.support.postgres import programs


def run_from_manual(start, folder, **variables):
    manual = read_pages("how-to/back-up-and-restore", "how-to/move-the-database")
    [commands] = re.findall(rf"```sh\n({start}.*?)```", manual, re.DOTALL)
    path = os.pathsep.join([str(Path(sys.executable).parent), str(programs()), os.environ["PATH"]])
    subprocess.run(
        ["sh", "-ec", commands], cwd=folder, env={"PATH": path} | variables, check=True, timeout=60
    )


def assert_restored(cluster, kept, lost):
    """The lost lease's job still runs, and keeps its GPU as any foreign process does."""
    assert cluster.http.post(f"/leases/{kept['lease']}/renew").status_code == 200
    assert cluster.http.post(f"/leases/{lost['lease']}/renew").status_code == 404
    cluster.refusal("busy", gpus=2)


def test_sqlite(make_cluster, tmp_path):
    cluster = make_cluster(node("a", 3))
    kept = cluster.grant(gpus=1)
    run_from_manual("promalloc db backup", tmp_path, DB=str(cluster.database))
    assert [each.name for each in tmp_path.iterdir() if each.is_file()] == ["backup.db"]
    lost = cluster.grant(gpus=1)
    cluster.start(lost)
    cluster.scrape()
    cluster.close()
    run_from_manual("rm ", tmp_path, DB=str(cluster.database))
    cluster.restart()
    assert_restored(cluster, kept, lost)


def test_postgres(postgres, cluster_on, open_store, tmp_path):
    url = postgres.new_database()
    cluster, forgotten = cluster_on(url, node("a", 3)), open_store(url)
    kept = cluster.grant(gpus=1)
    run_from_manual(".umask 077 && pg_dump", tmp_path, DB=url)
    assert (tmp_path / "leases.dump").stat().st_mode & 0o777 == 0o600
    lost = cluster.grant(gpus=1)
    cluster.start(lost)
    cluster.scrape()
    before = add(forgotten)
    cluster.close()
    run_from_manual("pg_restore", tmp_path, DB=url)
    cluster.restart()
    assert_restored(cluster, kept, lost)

    # An allocator that was left running can tell, even once the revision has passed the one it knew.
    assert add(cluster.service.store, *map(lease, "abcdef")).revision > before.revision
    assert not add(forgotten).follows(before.epoch, before.revision)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("leases.db", "leases.db", "already exists"),
        ("leases.db", "missing/new.db", "cannot write missing/new.db"),
        ("missing.db", "new.db", "no such file"),
        ("notes.txt", "new.db", "not a database"),
        ("postgresql://user:secret@127.0.0.1/leases", "new.db", "pg_dump"),
    ],
)
def test_a_backup_that_cannot_be_made_changes_nothing(
    open_store, tmp_path, monkeypatch, source, target, message
):
    monkeypatch.chdir(tmp_path)
    store = open_store("leases.db")
    add(store, lease("kept"))
    Path("notes.txt").write_text("version: 1\n")
    before = set(tmp_path.iterdir())
    done = CliRunner().invoke(main, ["db", "backup", target, "--db", source])
    assert (done.exit_code, message in done.output, "secret" in done.output) == (1, True, False), done.output
    assert set(tmp_path.iterdir()) == before
    assert store.lease("kept")
