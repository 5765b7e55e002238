"""A real `promalloc run`, whose output can be read while it goes on."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import psutil

from promalloc import server
from promalloc.web.app import create_app
from promalloc.web.http_server import serving
from tests.support.allocator import COMMAND
from tests.support.waiting import wait_until


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_of(lease):
    """Jobs, wrappers and ssh clients: all that name the lease in their arguments or environment."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if f"--promalloc-lease={lease}" in " ".join(process.info["cmdline"] or ())
        or (process.info["environ"] or {}).get("PROMALLOC_LEASE") == lease
    ]


def kill_processes_of(lease):
    for parent in processes_of(lease):
        with suppress(psutil.NoSuchProcess):
            for process in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Run:
    def __init__(self, stem, arguments, env, inside=(), **options):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {
                "cwd": stem.parent,
                "stdin": subprocess.DEVNULL,
                "stdout": out,
                "stderr": err,
                **options,
            }
            self.process = subprocess.Popen(
                [*inside, *COMMAND, "run", *arguments], env=os.environ | env, **options
            )

    @property
    def out(self):
        return self._out.read_text(errors="surrogateescape")

    @property
    def err(self):
        return self._err.read_text(errors="surrogateescape")

    @property
    def lease(self):
        found = re.search(r"promalloc: lease (\w+)", self.err)
        return found and found[1]

    def wait_for(self, pattern, times=1):
        def printed():
            status, found = self.process.poll(), re.findall(pattern, self.out)
            assert len(found) >= times or status is None, self.out + self.err
            return len(found) >= times and found

        return wait_until(printed, 60)

    def ends_with(self, status):
        assert self.process.wait(180) == status, self.out + self.err
        return self

    def clear_away(self):
        self.process.kill()
        self.process.wait()
        if self.lease:
            kill_processes_of(self.lease)


@contextmanager
def runs(directory, **shared_env):
    """Yields a function that takes the flags as one text, then the words of the command."""
    numbers = count()
    with ExitStack() as stack:

        def start(flags, *command, env=None, **options):
            words = flags.split() if isinstance(flags, str) else flags
            arguments = [*words, "--", *command] if command else words
            run = Run(directory / f"run-{next(numbers)}", arguments, shared_env | (env or {}), **options)
            stack.callback(run.clear_away)
            return run

        yield start


@contextmanager
def served(cluster):
    """Yields the URL of an in-process cluster."""
    listener = server.listen("127.0.0.1", 0)
    with serving(create_app(cluster.service), listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
