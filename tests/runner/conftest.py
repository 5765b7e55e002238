"""A real allocator on two simulated nodes, which are both this machine, and a user with a runner."""

import json
import shlex
from contextlib import suppress

import pytest
from click.testing import CliRunner

from promalloc import Jobs, PromallocError
from promalloc.cli.main import main
from promalloc.site.demo import simulated_exporters
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.sshd import Logins
from tests.support.waiting import wait_until


@pytest.fixture(scope="session")
def allocator(tmp_path_factory):
    nodes = [node(f"gpu-{n}", 2, address=f"127.0.0.{n}") for n in (1, 2)]
    with (
        simulated_exporters(nodes) as targets,
        Allocator(tmp_path_factory.mktemp("allocator"), "--scrape", *targets) as running,
    ):
        running.nodes = nodes
        running.wait_for_nodes(2)
        yield running


@pytest.fixture(scope="session")
def logins(tmp_path_factory):
    made = Logins(tmp_path_factory.mktemp("ssh"), host="127.0.0.1")
    with made.serving("127.0.0.1") as made.server:
        yield made


class User:
    """Runs the commands in this process. The runner is a real process all the same."""

    def __init__(self, directory):
        self.directory, self.jobs = directory, Jobs()

    def __call__(self, line, *more, status=0, **options):
        result = CliRunner().invoke(
            main, [*shlex.split(line), *map(str, more)], catch_exceptions=False, **options
        )
        assert result.exit_code == status, result.output
        return result

    def submit(self, flags, script):
        return int(self(f"submit {flags} -- sh -c", script).stdout)

    def job(self, job):
        return json.loads(self(f"jobs {job} --json").stdout)["jobs"][0]

    def task(self, job):
        return self.job(job)["task_list"][0]

    def wait_for_state(self, job, state):
        return wait_until(lambda: (task := self.task(job))["state"] == state and task, what=f"{job} {state}")

    def wait_for_log(self, job, text):
        return wait_until(lambda: text in (log := self.jobs.log(job)) and log, what=f"{text!r} from {job}")

    def touch(self, name):
        (self.directory / name).touch()

    @property
    def runner_pid(self):
        return json.loads(self("runner status --json").stdout)["pid"]


@pytest.fixture
def user(allocator, logins, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMALLOC_URL", allocator.url)
    monkeypatch.setenv("PROMALLOC_SSH", str(logins.client))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    wait_until(lambda: allocator.get("/cluster")["free_gpus"] == 4, what="an empty cluster")
    made = User(tmp_path)
    yield made
    with suppress(PromallocError):
        unfinished = [job["id"] for job in made.jobs.list() if not job["ended_at"]]
        for job in unfinished:
            made.jobs.cancel(job)
        for job in unfinished:
            made.jobs.wait(job, 60)
    made.jobs.stop_runner()
    for lease in allocator.get("/leases")["leases"]:
        allocator.call("DELETE", f"/leases/{lease['lease']}?stopped=true")
