"""A job outlives its terminal, its runner and its link, and its user hears of what it cannot outlive."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from promalloc.launch.granted_lease import parse_lease
from promalloc.launch.run.parts import job_parts
from promalloc.launch.run.spec import job_spec
from promalloc.runner.daemon import LINGER_SECONDS
from promalloc.runner.folder import RunnerFolder
from promalloc.runner.task.node import NodeLinks
from promalloc.runner.task.part import DetachedPart, PartState
from tests.launch.stand_ins import StandIns
from tests.support.allocator import COMMAND
from tests.support.other_user import other_user
from tests.support.running import is_alive, kill_processes_of, processes_of
from tests.support.tools import REPOSITORY
from tests.support.waiting import wait_until

UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"
ONCE = f"echo run >>runs; echo before; {UNTIL_TOLD}; echo after; touch ended"
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="it runs as other users"
)


def settings(text):
    path = Path(os.environ["XDG_CONFIG_HOME"]) / "promalloc/config.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_a_stopped_runner_ends_no_job_and_leaves_no_lease_in_the_queue(user, allocator):
    job = user.submit("--always-ssh --gpus 2 --workers 2 --array 1-2", f"[ $RANK = 1 ] || {{ {ONCE}; }}")
    user.wait_for_log(job, "before")
    wait_until(
        lambda: (
            allocator.get("/cluster")["queued"] == 1 and all(t["lease"] for t in user.job(job)["task_list"])
        )
    )
    user("runner stop")
    assert user.runner_pid is None and allocator.get("/cluster")["queued"] == 0
    user.touch("go")
    wait_until((user.directory / "ended").exists)
    user(f"wait {job}")
    assert user.jobs.log(f"{job}.1") == "[0] before\n[0] after\n"
    assert (user.directory / "runs").read_text() == "run\n" * 2


def test_a_laptop_sleeps_for_longer_than_its_leases_last(user, allocator):
    job = user.submit("--always-ssh --gpus 2 --node gpu-1 --array 1-3 --ttl 1s", ONCE)
    user.wait_for_log(job, "before")
    wait_until(lambda: allocator.get("/cluster")["queued"] == 2)
    runner = psutil.Process(user.runner_pid)
    runner.suspend()
    wait_until(lambda: not allocator.get("/leases")["leases"])  # the simulated exporter sees no job
    runner.resume()
    wait_until(lambda: "cannot be renewed" in user("jobs", job).stdout)
    user.touch("go")
    user(f"wait {job}")
    assert (user.directory / "runs").read_text() == "run\n" * 3


def test_the_wrapper_keeps_the_time_limit_with_no_runner(user):
    job = user.submit("--cpus 1 --max-runtime 3s --grace 1s", "trap '' TERM; echo up; sleep 600")
    user.wait_for_log(job, "up")
    lease = user.task(job)["lease"]
    os.kill(user.runner_pid, signal.SIGKILL)
    wait_until(lambda: not processes_of(lease))
    assert "reached its max_runtime" in user(f"wait {job}", status=1).stderr


@pytest.mark.parametrize(("retries", "state"), [(0, "lost"), (1, "succeeded")])
def test_a_reboot_makes_a_task_lost_and_retries_cover_it(user, retries, state):
    job = user.submit(f"--gpus 1 --retries {retries}", "echo up; [ $PROMALLOC_RESTARTS = 1 ] || sleep 600")
    user.wait_for_log(job, "up")
    lease = user.task(job)["lease"]
    user("runner stop")
    processes = processes_of(lease)
    for process in processes:  # all at one moment, as in a power cut
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    kill_processes_of(lease)
    with closing(sqlite3.connect(RunnerFolder().database)) as database, database:
        database.execute("UPDATE attempts SET boots = ?", [json.dumps(["an earlier boot"])])
    task = user.jobs.wait(job, 60)["task_list"][0]
    assert task["state"] == state and user.jobs.log(job).count("up") == 1 + retries
    assert retries or "has rebooted" in task["reason"]


def test_a_job_whose_wrapper_is_killed_is_ended_and_lost(user):
    job = user.submit("--cpus 1", "echo up; sleep 600")
    user.wait_for_log(job, "up")
    lease = user.task(job)["lease"]
    wrappers = [each for each in processes_of(lease) if "-s" in each.cmdline()]
    os.killpg(os.getpgid(wrappers[0].pid), signal.SIGKILL)
    assert "was killed" in user(f"wait {job}", status=1).stderr and processes_of(lease) == []


def test_a_start_is_safe_to_repeat_and_never_happens_late(user, allocator):
    spec, links = job_spec(["sh", "-c", "echo run >>runs"], {}), NodeLinks("test", lambda _: None)
    lease = parse_lease(allocator.grant(cpus=1))
    parts = []
    for number in range(4):
        [part] = job_parts(lease, spec, str(number))
        parts.append(DetachedPart(part, spec, lease.id, number, links.to(part.member, spec)))
        parts[-1].prepare()
        parts[-1].copy_log_to(user.directory, number, "job")
    repeated, late, stopped, removed = parts
    stopped.stop()
    removed.remove()
    for part in (repeated, repeated, late, stopped, removed):
        part.start(-1 if part is late else 30, 60, 60)
    wait_until(lambda: [part.poll() for part in parts] and repeated.state is PartState.ENDED)
    repeated.start(30, 60, 60)
    repeated.poll()
    links.close()
    assert [part.state for part in parts] == ["ended", "prepared", "abandoned", "missing"]
    assert (user.directory / "runs").read_text() == "run\n"


def test_a_runner_that_was_suspended_for_longer_than_it_lingers_carries_on(user):
    job = user.submit("--cpus 1", f"echo up; {UNTIL_TOLD}")
    user.wait_for_log(job, "up")
    runner = psutil.Process(user.runner_pid)
    runner.suspend()
    time.sleep(LINGER_SECONDS + 1)
    runner.resume()
    later = user.submit("--cpus 1", "true")
    user(f"wait {later}")
    assert user.runner_pid == runner.pid
    user.touch("go")


def test_a_login_that_stops_working_fails_the_task_with_advice_and_holds_no_gpu(user, allocator, logins):
    stand_ins = StandIns(user.directory)
    stand_ins.write(
        "ssh", f'#!/bin/sh\n[ -e {user.directory}/broken ] && exit 255; exec {logins.client} "$@"\n'
    )
    first = user.submit("--cpus 1", UNTIL_TOLD)
    job = user.submit(
        f"--gpus 1 --after {first} --always-ssh --ssh {stand_ins.programs}/ssh --link-timeout 3s", "true"
    )
    user.touch("broken")
    user.touch("go")
    assert "works with no prompt" in user(f"wait {job}", status=1).stderr
    assert allocator.get("/cluster")["free_gpus"] == 4
    (user.directory / "broken").unlink()
    user(f"retry {job}")
    user(f"wait {job}")
    assert user.task(job)["restarts"] == 0


def test_many_tasks_on_one_node_share_one_login(user, logins):
    job = user.submit("--always-ssh --cpus 1 --node gpu-1 --array 1-15", UNTIL_TOLD)
    wait_until(lambda: user.job(job)["tasks"]["running"] == 15)
    assert [each.name() for each in psutil.Process(user.runner_pid).children()] == ["ssh"]


def test_submit_warns_of_a_forwarded_agent_and_of_logind(user, logins, monkeypatch):
    stand_ins = StandIns(user.directory)
    stand_ins.write(
        "ssh", f'#!/bin/sh\ncase "$*" in *IdentityAgent=none*) exit 255;; esac; exec {logins.client} "$@"\n'
    )
    stand_ins.write("busctl", "#!/bin/sh\necho b true\n")
    flags = f"submit --cpus 1 --always-ssh --ssh {stand_ins.programs}/ssh -- true"
    assert user(flags).stderr == ""
    login = {
        "SSH_AUTH_SOCK": "/nowhere",
        "SSH_CONNECTION": "a 1 b 2",
        "XDG_SESSION_ID": "7",
        "PATH": stand_ins.path,
    }
    said = user(flags, env=login).stderr
    assert "forwarded agent" in said and "This machine ends a user's processes at logout" in said


def test_a_job_that_submits_jobs_does_not_take_their_runner_with_it(user):
    inner = {"XDG_STATE_HOME": str(user.directory / "inner")}
    run = subprocess.run(
        [*COMMAND, "run", "--cpus", "1", "--", *COMMAND, "submit", "--cpus", "1", "--", "sh", "-c", ONCE],
        env=os.environ | inner,
        stdin=subprocess.DEVNULL,
    )
    assert run.returncode == 0 and json.loads(user("runner status --json", env=inner).stdout)["pid"]
    user.touch("go")
    user("wait 1", env=inner)
    user("runner stop", env=inner)


def test_the_runner_exits_when_it_has_no_work_and_prunes_old_jobs(user):
    user("wait", old := user.submit("--cpus 1", "echo old"))
    runner = psutil.Process(user.runner_pid)
    wait_until(lambda: not is_alive(runner))
    assert user.jobs.log(old) == "old\n" and user.runner_pid is None
    settings("keep_jobs: 2s")
    new = user.submit("--cpus 1", UNTIL_TOLD)
    wait_until(lambda: not RunnerFolder().logs_of(old).exists())
    assert [job["id"] for job in user.jobs.list()] == [new] != [old]


def test_machines_that_share_a_home_keep_their_jobs_apart_and_runner_host_joins_them(
    user, logins, monkeypatch
):
    """The login's home has its own state folder, so it stands for another machine."""
    user("wait", local := user.submit("--cpus 1", "true"))
    with monkeypatch.context() as elsewhere:
        name = os.uname().nodename
        elsewhere.setattr(os, "uname", lambda: os.uname_result(("Linux", "laptop", "", "", "")))
        assert f"Jobs from {name} are known only there" in user(f"jobs {local}", status=1).stderr
    settings("runner_host: head")
    job = user.submit("--gpus 1 --param x=1,2", "echo $x $PWD; [ $x = 1 ]")
    user(f"wait {job}", status=1)
    assert user(f"logs {job}.2").stdout == f"2 {user.directory}\n"
    assert json.loads(user("runner status --json").stdout)["folder"].startswith(str(logins.directory))
    assert "never_fits" in user("submit --gpus 3 -- true", status=1).stderr
    assert "On head: There is no job 99" in user("logs 99", status=1).stderr
    user("runner stop")
    assert "ssh head promalloc --version" in user("jobs", status=1, env={"PROMALLOC_SSH": "false"}).stderr


def test_a_sweep_gives_one_notice_of_each_kind(user):
    notices = []

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["message"])
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"json://127.0.0.1:{server.server_port}/s3cret"
        job = user.submit(
            f"--cpus 1 --array 1-5 --max-runtime 8s --notify {url}", "[ {task} -gt 2 ] || exit 3; sleep 600"
        )
        user(f"wait {job}", status=1)
        wait_until(lambda: "5 failed" in "".join(notices))
        server.shutdown()
    kinds = (
        "has started on",
        "did not succeed: it exited with 3",
        "is near its time limit",
        "Of 5 tasks: 5 failed",
    )
    assert len(notices) == 4 and all(kind in notice for kind, notice in zip(kinds, notices, strict=True))
    assert "s3cret" not in user("jobs --json").output + RunnerFolder().log.read_text()


@needs_root
def test_another_user_can_neither_read_a_users_jobs_nor_drive_their_runner(allocator, tmp_path):
    with other_user(54001) as (home, as_ann), other_user(54002) as (_, as_eve):

        def run(user, *command, **variables):
            env = os.environ | {"PROMALLOC_URL": allocator.url} | variables
            return subprocess.run([*user, *command], env=env, capture_output=True, text=True)

        state = home / ".local/state"
        run(as_ann, "mkdir", "-p", f"{state}/promalloc/runner", f"{state}/promalloc/tasks")  # open to all
        script = f'echo "$SECRET"; {UNTIL_TOLD}'
        assert (
            run(as_ann, *COMMAND, "submit", "--cpus", "1", "--", "sh", "-c", script, SECRET="s3cret").stdout
            == "1\n"
        )
        try:
            wait_until(lambda: run(as_ann, *COMMAND, "logs", "1").stdout == "s3cret\n", 60)
            everything = f"find {home} -type f -exec cat {{}} +; cat /proc/[0-9]*/cmdline"
            everything += "; for p in $(pgrep -u 54001); do cat /proc/$p/environ; done"
            seen = subprocess.run([*as_eve, "sh", "-c", everything], capture_output=True).stdout
            assert b"promalloc.runner.daemon" in seen and b"s3cret" not in seen
            assert run(as_eve, "sh", "-c", f"find {home} -writable").stdout == ""
            for command in (["jobs"], ["cancel", "1"], ["runner", "stop"]):
                said = run(as_eve, "env", f"XDG_STATE_HOME={state}", *COMMAND, *command)
                assert "Traceback" not in said.stderr and "running " not in said.stdout
            assert "running" in run(as_ann, *COMMAND, "jobs").stdout
        finally:
            (home / "go").touch()
            assert run(as_ann, *COMMAND, "wait", "1").returncode == 0
            run(as_ann, *COMMAND, "runner", "stop")


@needs_root
def test_every_task_runs_once_while_everything_is_killed_cut_and_frozen():
    command = [sys.executable, "-m", "tests.runner.faults", "--tasks", "80", "--seed", "1"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
