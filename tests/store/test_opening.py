import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import PIPE

import pytest

from promalloc.store.backends.locations import database_path
from promalloc.store.backup import back_up
from promalloc.store.errors import StoreError
from promalloc.store.store import Store
from tests.store.samples import add, lease
from tests.support.allocator import COMMAND
from tests.support.ports import free_port
from tests.support.waiting import wait_until

ALEMBIC = "CREATE TABLE alembic_version (version_num); CREATE TABLE users (id); INSERT INTO alembic_version"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def newer(path):
    Store(path).close()
    run_sql(path, "UPDATE alembic_version SET version_num = '9999'")


def newer_and_killed(path):
    """Its upgrade is still in the write-ahead log."""
    running = path.parent / "running" / path.name
    Store(running).close()
    with closing(sqlite3.connect(running)) as database:
        database.executescript("UPDATE alembic_version SET version_num = '9999'")
        for suffix in ("", "-wal"):
            shutil.copy(f"{running}{suffix}", f"{path}{suffix}")
    shutil.rmtree(running.parent)


def contents(folder):
    # -shm is SQLite's scratch index of the log, which every reader rebuilds.
    return {each.name: each.read_bytes() for each in folder.iterdir() if not each.name.endswith("-shm")}


NOT_OURS = {
    "newer": (newer, "format 9999, from a newer promalloc"),
    "newer and killed": (newer_and_killed, "format 9999, from a newer promalloc"),
    "foreign": (lambda path: run_sql(path, "CREATE TABLE leases (id)"), "another program"),
    "only a view": (lambda path: run_sql(path, "CREATE VIEW one AS SELECT 1"), "another program"),
    "foreign alembic": (lambda path: run_sql(path, f"{ALEMBIC} VALUES ('ae10')"), "another program"),
    "foreign 0001": (lambda path: run_sql(path, f"{ALEMBIC} VALUES ('0001')"), "another program"),
    "text": (lambda path: path.write_text("version: 1\n"), "not a database"),
}


@pytest.mark.parametrize("kind", NOT_OURS)
def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, kind):
    make, message = NOT_OURS[kind]
    path = tmp_path / "odd ?#% name.db"
    make(path)
    path.chmod(0o644)
    before = contents(tmp_path)
    with pytest.raises(StoreError, match=message):
        Store(path)
    assert (contents(tmp_path), modes(path)) == (before, [0o644])


def test_serve_names_the_file_that_it_refuses(tmp_path):
    path = tmp_path / "leases.db"
    newer(path)
    options = ["--db", path, "--listen", f"127.0.0.1:{free_port()}", "--scrape", f"127.0.0.1:{free_port()}"]
    done = subprocess.run([*COMMAND, "serve", *options], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: cannot use the lease database {path}: it has format 9999")


def modes(*paths):
    return [path.stat().st_mode & 0o777 for path in paths]


def test_the_database_and_the_folders_made_for_it_are_private(open_store, tmp_path):
    tmp_path.chmod(0o755)
    path = tmp_path / "new/folder/leases.db"
    files = [Path(f"{path}{suffix}") for suffix in ("", "-wal", "-shm")]
    add(open_store(path), lease("a"))
    back_up(str(path), tmp_path / "backup.db")
    assert modes(*files, tmp_path / "backup.db") == [0o600] * 4
    assert modes(*path.parents[:3]) == [0o700, 0o700, 0o755]

    for each in files:
        each.chmod(0o664)
    (tmp_path / "link").symlink_to(path)
    assert open_store(tmp_path / "link").lease("a")
    assert modes(*files) == [0o600] * 3


def test_a_new_file_syncs_every_commit(open_store, tmp_path):
    with open_store(tmp_path / "new/folder/leases.db").write() as transaction:
        assert transaction.connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
        assert transaction.connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2  # FULL


def test_the_log_is_copied_into_the_file_long_before_a_commit_must_do_it(open_store, tmp_path):
    path = tmp_path / "leases.db"
    store = open_store(path)
    for number in range(100):
        add(store, lease(f"lease-{number}"))
    wait_until(lambda: b"lease-99" in path.read_bytes())


OPEN_EACH_PATH = """
import sys
from promalloc.store.store import Store
for line in sys.stdin:
    store = Store(line.strip())
    with store.write() as transaction:
        transaction.probe()
    store.close()
    print(transaction.revision, flush=True)
"""


def test_several_processes_migrate_one_database_at_once(new_location):
    command, pipes = [sys.executable, "-c", OPEN_EACH_PATH], {"stdin": PIPE, "stdout": PIPE, "text": True}
    with ExitStack() as stack:
        openers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3)]
        for _ in range(5):
            location = new_location()
            for opener in openers:
                print(location, file=opener.stdin, flush=True)
            assert sorted(opener.stdout.readline() for opener in openers) == ["1\n", "2\n", "3\n"]


@pytest.mark.parametrize(
    ("location", "path"),
    [
        ("sqlite:////var/a.db", Path("/var/a.db")),
        ("sqlite:///a.db", Path("a.db")),
        ("~/a.db", Path.home() / "a.db"),
        ("~no-such-user/a.db", Path("~no-such-user/a.db")),
    ],
)
def test_locations(location, path):
    assert database_path(location) == path


@pytest.mark.parametrize("location", ["", ":memory:", "mysql://user:secret@localhost/leases"])
def test_a_location_that_is_no_file_is_refused_without_its_password(location):
    with pytest.raises(StoreError, match="give the path of") as caught:
        database_path(location)
    assert "secret" not in str(caught.value)
