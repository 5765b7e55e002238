"""Runs a sweep through a real sshd while its runner and allocator are killed, and links are cut and frozen.

`python -m tests.runner.faults --tasks 1000 --seed 1`. Started by root, it runs as another user.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import click
import psutil

from promalloc import Jobs
from promalloc.site.demo import simulated_exporters
from tests.support.allocator import COMMAND, Allocator
from tests.support.cluster import node
from tests.support.other_user import other_user
from tests.support.sshd import Logins
from tests.support.tools import REPOSITORY, tool
from tests.support.waiting import wait_until

# Each task notes that it ran, prints for up to a second, and fails if its number is a multiple of 10.
TASK = """echo >>runs/{task}; seq {task}; sleep 0.$(({task} % 10))
seq $((50 * {task})) >&2; [ $(({task} % 10)) != 0 ]"""
TTL, LINK_TIMEOUT = 3, 3
FAULTS = ("kill_runner", "kill_allocator", "kill_ssh", "kill_login", "freeze_login", "freeze_client", "sleep")


def expected_log(task):
    return "".join(f"{line}\n" for length in (task, 50 * task) for line in range(1, length + 1))


@contextmanager
def frozen(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    yield
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()


class Faults:
    """Each method causes one fault, and returns whether it found something to hit."""

    def __init__(self, rng, jobs, allocator, sshd, client):
        self._rng, self._jobs, self._allocator = rng, jobs, allocator
        self._sshd, self._client = psutil.Process(sshd.pid), psutil.Process(client.pid)

    def kill_runner(self):
        return self._kill(self._runner())

    def kill_allocator(self):
        self._allocator.kill()
        time.sleep(self._rng.uniform(0, 1))
        self._allocator.start()
        return True

    def kill_ssh(self):
        return self._kill([child for runner in self._runner() for child in runner.children()])

    def kill_login(self):
        return self._kill(self._logins())

    def freeze_login(self):
        """What the runner sends meanwhile arrives late, after it has logged in again."""
        return self._freeze(self._logins(), LINK_TIMEOUT + 3)

    def freeze_client(self):
        return self._freeze([self._client], 1)

    def sleep(self):
        """The whole laptop sleeps, often for longer than its leases last."""
        runner = self._runner()
        links = [child for each in runner for child in each.children()]
        return self._freeze([self._client, *runner, *links], 2 * TTL) and bool(runner)

    def _runner(self):
        pid = self._jobs.runner_status()["pid"]
        return [psutil.Process(pid)] if pid else []

    def _logins(self):
        return [each for each in self._sshd.children(recursive=True) if each.name().startswith("sshd")]

    def _kill(self, processes):
        for process in processes:
            process.kill()
        return bool(processes)

    def _freeze(self, processes, longest):
        with frozen(processes):
            time.sleep(self._rng.uniform(longest / 2, longest))
        return bool(processes)


def violations(directory, jobs, job, tasks):
    listed = jobs.get(job)["task_list"]
    if [each["task"] for each in listed] != list(range(1, tasks + 1)):
        yield "the list of tasks is wrong"
    for each in listed:
        task, runs = each["task"], directory / "runs" / str(each["task"])
        if (times := len(runs.read_text()) if runs.exists() else 0) != 1:
            yield f"task {task} ran {times} times"
        if (each["state"], each["exit_code"]) != (("succeeded", 0) if task % 10 else ("failed", 1)):
            yield f"task {task} is {each['state']}: {each['reason']}"
        if jobs.log(f"{job}.{task}") != expected_log(task):
            yield f"the log of task {task} is not whole"


def leftovers(directory, allocator, spared):
    """Returns the leases, the processes and the started tasks' folders that are still there."""
    processes = [
        " ".join(each.info["cmdline"])
        for each in psutil.process_iter(["cmdline", "environ"])
        if each.pid not in spared
        and any(str(directory) in value for value in (each.info["environ"] or {}).values())
    ]
    folders = [str(each) for each in directory.glob("ssh/.local/state/promalloc/tasks/*/*/wrapper")]
    return [each["lease"] for each in allocator.get("/leases")["leases"]] + processes + folders


def fault_run(directory, tasks, seed):
    """Returns the run's figures and its violations."""
    rng, caused, started = random.Random(seed), Counter(), time.monotonic()
    for name in ("ssh", "runs"):
        (directory / name).mkdir()
    logins, nodes = (
        Logins(directory / "ssh", "127.0.0.1"),
        [node(f"gpu-{n}", 4, address=f"127.0.0.{n}") for n in (1, 2)],
    )
    os.chdir(directory)
    with (
        simulated_exporters(nodes) as targets,
        Allocator(directory / "allocator", "--scrape", *targets) as allocator,
        logins.serving("127.0.0.1") as sshd,
    ):
        allocator.wait_for_nodes(2)
        os.environ.update(PROMALLOC_URL=allocator.url, PROMALLOC_SSH=str(logins.client))
        os.environ.update(XDG_STATE_HOME=str(directory / "state"), XDG_CONFIG_HOME=str(directory / "config"))
        flags = f"--gpus 1 --array 1-{tasks} --always-ssh --ttl {TTL}s --link-timeout {LINK_TIMEOUT}s".split()
        job, jobs = int(subprocess.check_output([*COMMAND, "submit", *flags, "--", "sh", "-c", TASK])), Jobs()
        with subprocess.Popen([*COMMAND, "wait", str(job), "--timeout", f"{180 + 2 * tasks}s"]) as client:
            faults = Faults(rng, jobs, allocator, sshd, client)
            for fault in (each for _ in count() for each in rng.sample(FAULTS, len(FAULTS))):
                with suppress(subprocess.TimeoutExpired):
                    client.wait(rng.uniform(0.5, 2))
                    break
                with suppress(psutil.NoSuchProcess):
                    caused[fault] += getattr(faults, fault)()
        found = list(violations(directory, jobs, job, tasks))
        spared = {os.getpid(), sshd.pid, allocator.process.pid}
        with suppress(AssertionError):
            wait_until(lambda: not leftovers(directory, allocator, spared), interval=0.5)
        found += [f"left behind: {each}" for each in leftovers(directory, allocator, spared)]
        leases = Counter(each["state"] for each in allocator.get("/leases?state=all&limit=10000")["leases"])
        log = Path(jobs.runner_status()["folder"], "runner.log").read_text()
        jobs.stop_runner()
    found += [f"the runner logged:\n{log}"] if log else []
    found += [] if caused.total() >= 4 else ["too few faults were caused"]
    seconds = round(time.monotonic() - started)
    return {
        "uid": os.geteuid(),
        "seconds": seconds,
        "tasks": tasks,
        "faults": caused,
        "leases": leases,
    }, found


@click.command()
@click.option("--tasks", type=click.IntRange(1, 5000), default=1000, show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
def main(tasks, seed):
    """Prints the run's figures and violations, and exits with 1 if there is any."""
    if os.geteuid() == 0:
        path = f"PATH={tool('sshd').resolve().parent}:{os.environ['PATH']}"
        with other_user(54003) as (_, as_user):
            command = [
                *as_user,
                path,
                f"PYTHONPATH={REPOSITORY}",
                sys.executable,
                "-m",
                __spec__.name,
                *sys.argv[1:],
            ]
            raise SystemExit(subprocess.run(command).returncode)
    with tempfile.TemporaryDirectory() as directory:
        figures, found = fault_run(Path(directory), tasks, seed)
    print(json.dumps(figures), *found[:20], f"{len(found)} violations", sep="\n")
    raise SystemExit(bool(found))


if __name__ == "__main__":
    main()
