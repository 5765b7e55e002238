"""Runs a real PostgreSQL on loopback."""

import atexit
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

import psutil
import psycopg

from tests.support.ports import free_port
from tests.support.tools import tool
from tests.support.waiting import wait_until

PASSWORD = "hunter2-of-the-database"
_SETTINGS = (
    "listen_addresses=127.0.0.1",
    "unix_socket_directories=",
    "shared_buffers=16MB",
    "dynamic_shared_memory_type=mmap",  # so that a kill leaves nothing in /dev/shm
    "jit=off",
)


def _owner() -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _owned_folder() -> Path:
    """Outside the checkout and pytest's folders, which another user may be unable to enter."""
    folder = Path(tempfile.mkdtemp(prefix="promalloc-postgres-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    if owner := _owner():
        os.chown(folder, owner["user"], owner["group"])
    return folder


def programs() -> Path:
    """The folder of postgres, initdb, pg_dump and the rest."""
    return tool("postgres").resolve().parent


class Postgres:
    """Runs inside `with`. Stopped or killed, it starts again on the same port and data."""

    def __init__(self, directory: Path, *settings: str) -> None:
        """`settings` are such as "fsync=off", with which the data still outlasts `kill`."""
        directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.process: subprocess.Popen[bytes] | None = None
        self._log_file = directory / "postgres.log"
        self._settings = (*_SETTINGS, *settings, f"port={self.port}")
        self._numbers = count()
        self._home = _owned_folder()
        (self._home / "password").write_text(PASSWORD)
        (self._home / "password").chmod(0o644)
        options = ["--username=promalloc", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        made = self._run("initdb", "--pgdata=data", "--encoding=UTF8", "--locale=C", *options)
        assert made.wait(120) == 0, self.log

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._home)

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://promalloc:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options: str = "") -> str:
        """The URL of an empty database."""
        name = f"leases_{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop_databases(self) -> None:
        """Their many files are deleted far faster before the kernel has written them out."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            made = connection.execute("SELECT datname FROM pg_database WHERE datname LIKE 'leases%'")
            for (name,) in made.fetchall():
                connection.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def start(self) -> None:
        """Returns once it takes connections."""
        assert self.process is None, "PostgreSQL is already running"
        self.process = self._run("postgres", "-D", "data", *(f"--{each}" for each in self._settings))
        try:
            wait_until(self._answers, 60, what="PostgreSQL to answer")
        except BaseException:
            self.stop(signal.SIGQUIT)
            raise

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """By default a clean shutdown that does not wait for its clients."""
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait(60)
            self.process = None

    def kill(self) -> None:
        """A crash of every one of its processes."""
        if self.process is None:
            return
        self.process.send_signal(signal.SIGSTOP)  # so that it starts no more of them
        server = psutil.Process(self.process.pid)
        wait_until(lambda: server.status() == psutil.STATUS_STOPPED, interval=0.001)
        children = server.children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        wait_until(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in children), interval=0.005)
        self.stop(signal.SIGKILL)

    def _run(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with self._log_file.open("ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen([programs() / program, *arguments], cwd=self._home, **streams, **_owner())

    def _answers(self) -> bool:
        assert self.process and self.process.poll() is None, f"PostgreSQL exited:\n{self.log}"
        try:
            psycopg.connect(self.url(), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
