"""Submitting jobs and sweeps, and what their user sees of them."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from promalloc import PromallocError, Refused
from promalloc.model.units import GIB, MIB
from promalloc.runner.store.attempts import QUEUE_WINDOW
from promalloc.site.demo import Process
from tests.launch.stand_ins import HOSTILE, Call, StandIns
from tests.support.allocator import COMMAND
from tests.support.running import processes_of
from tests.support.waiting import wait_until

UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"
WHEREVER = pytest.mark.parametrize("where", ["", "--always-ssh"], ids=["local", "ssh"])


def counts(job):
    return {state: count for state, count in job["tasks"].items() if count}


@WHEREVER
def test_a_grid_runs_each_combination_once_on_a_lease_of_its_own(user, allocator, where):
    script = "echo {lr} {seed} $lr $PROMALLOC_TASK $PROMALLOC_RESTARTS {other}; [ {seed} != 3 ] || exit 7"
    job = user.submit(f"{where} --gpus 1 --param lr=0.1,0.01 --param seed=1,2,3", script)
    assert "4 succeeded, 2 failed" in user(f"wait {job}", status=1).stderr
    assert user(f"logs {job}.5").stdout == "0.01 2 0.01 5 0 {other}\n"
    assert user(f"logs {job}").stdout.startswith(
        f"==> {job}.1 <==\n0.1 1 0.1 1 0 {{other}}\n==> {job}.2 <==\n"
    )
    tasks = user.job(job)["task_list"]
    assert [each["exit_code"] for each in tasks] == [0, 0, 7, 0, 0, 7]
    leases = [allocator.get(f"/leases/{each['lease']}") for each in tasks]
    assert len({each["lease"] for each in leases}) == 6
    assert [(each["state"], each["exit_code"]) for each in leases[1:3]] == [("released", 0), ("released", 7)]
    wait_until(lambda: not any(processes_of(each["lease"]) for each in leases))
    user(f"wait {job}.1 {job}.2")


@WHEREVER
def test_parameters_variables_and_the_directory_arrive_as_they_are(user, monkeypatch, where):
    stand_ins, directory = StandIns(user.directory), user.directory / HOSTILE
    directory.mkdir()
    monkeypatch.chdir(directory)
    for name, value in {
        "MINE": HOSTILE,
        "PROMALLOC_TOKEN": "s3cret",
        "LOCAL_RANK": "5",
        "folder": "x",
    }.items():
        monkeypatch.setenv(name, value)
    value = HOSTILE + " {task} \udcff\n$HOME"
    job = user(
        f"submit {where} --gpus 2 --param", f"p={value}", "--", stand_ins.programs / "program", "<{p}>", ""
    )
    user("wait", job.stdout.strip())
    call = Call(*json.loads(user.jobs.log(job.stdout)))
    assert call.argv == ["program", f"<{value}>", ""]
    assert (call.env["p"], call.env["MINE"], call.env["folder"]) == (value, HOSTILE, "x")
    assert call.env["PWD"] == str(directory) and ("SSH_CONNECTION" in call.env or not where)
    assert not call.env.keys() & {"PROMALLOC_TOKEN", "LOCAL_RANK"}
    assert list(user.directory.rglob("pwned")) == []
    assert "s3cret" not in user("jobs --json").output + user(f"jobs {job.stdout}").output


def test_one_jobs_variables_never_reach_another(user, monkeypatch):
    monkeypatch.setenv("OF_THE_FIRST", "1")
    first = user.submit("--cpus 1", UNTIL_TOLD)
    monkeypatch.setenv("OF_THE_SECOND", "2")
    clean = user.submit("--cpus 1 --clean-env --env GIVEN=3", "echo $OF_THE_FIRST $OF_THE_SECOND $GIVEN")
    monkeypatch.delenv("OF_THE_FIRST")
    second = user.submit("--cpus 1", "echo $OF_THE_FIRST $OF_THE_SECOND")
    user.touch("go")
    user(f"wait {first} {clean} {second}")
    assert (user.jobs.log(clean), user.jobs.log(second)) == ("3\n", "2\n")


@WHEREVER
def test_a_job_gets_the_umask_that_it_was_submitted_with(user, where):
    user.submit("--cpus 1", UNTIL_TOLD)  # the runner starts with the usual one
    usual = os.umask(0o027)
    job = user.submit(f"{where} --cpus 1", "umask")
    os.umask(usual)
    user(f"wait {job}")
    assert user.jobs.log(job) == "0027\n"


def test_a_task_does_not_run_elsewhere_if_its_directory_has_been_deleted(user, monkeypatch):
    first = user.submit("--cpus 1", UNTIL_TOLD)
    (directory := user.directory / "gone").mkdir()
    monkeypatch.chdir(directory)
    job = user.submit(f"--cpus 1 --after {first}", "echo ran")
    monkeypatch.chdir(user.directory)
    directory.rmdir()
    user.touch("go")
    user(f"wait {job}", status=1)
    assert user.jobs.log(job) == f"promalloc: the directory {directory} is gone\n"


def test_a_job_cannot_be_retried_while_it_is_being_cancelled(user):
    job = user.submit("--cpus 1", f"trap '' TERM; echo up; {UNTIL_TOLD}")
    user.wait_for_log(job, "up")
    user(f"cancel {job}")
    assert "still being cancelled" in user(f"retry {job}", status=1).stderr
    user.touch("go")


def test_an_array_and_a_file_of_lines(user):
    (user.directory / "lines").write_bytes("\ufeffa b\r\n\r\n  it's $x \r\n".encode())
    array, lines = (
        user.submit("--cpus 1 --array 0-10:5,7", "echo {task}"),
        user.submit("--cpus 1 --each-line lines", 'echo "$line"'),
    )
    user(f"wait {array} {lines}")
    assert [each["task"] for each in user.job(array)["task_list"]] == [0, 5, 7, 10]
    assert [user.jobs.log(each) for each in (f"{array}.7", f"{lines}.1", f"{lines}.2")] == [
        "7\n",
        "a b\n",
        "it's $x\n",
    ]


def test_a_sweep_keeps_to_its_cap_and_its_window_and_lets_a_later_job_in(user, allocator):
    capped = user.submit("--cpus 1 --array 1-6%2", UNTIL_TOLD)
    wait_until(lambda: counts(user.job(capped)) == {"running": 2, "queued": 4})
    sweep = user.submit("--gpus 1 --array 1-5000", "until [ -e go -o -e go{task} ]; do sleep 0.05; done")
    wait_until(lambda: allocator.get("/cluster")["queued"] == QUEUE_WINDOW)
    assert len(allocator.get("/leases")["leases"]) == 2 + 4 + QUEUE_WINDOW
    assert "Not now" in wait_until(
        lambda: user.task(f"{sweep}.12")["reason"] or user.job(sweep)["task_list"][9]["reason"]
    )
    later = user.submit("--gpus 1", "true")
    for task in range(1, 20):
        user.touch(f"go{task}")
    user(f"wait {later}")
    assert counts(user.job(capped)) == {"running": 2, "queued": 4}


def test_retries_and_retry_keep_every_log(user):
    job = user.submit(
        "--cpus 1 --array 1-2 --retries 1", "printf try$PROMALLOC_RESTARTS; [ {task} = 1 -o -e fixed ]"
    )
    user(f"wait {job}", status=1)
    user.touch("fixed")
    assert "Queued 1 task" in user(f"retry {job}").stdout
    user(f"wait {job}")
    assert user.jobs.log(f"{job}.1") == "try0"
    assert user.jobs.log(f"{job}.2") == "try0\npromalloc: restart 1\ntry1\npromalloc: restart 2\ntry2"
    assert "nothing to retry" in user(f"retry {job}").stdout


def test_a_job_waits_for_its_parents_and_not_for_ever_if_one_fails(user):
    good, bad = user.submit("--cpus 1", UNTIL_TOLD), user.submit("--cpus 1", f"{UNTIL_TOLD}; [ -e fixed ]")
    child, both = (
        user.submit(f"--cpus 1 --after {good}", "[ -e go ]"),
        user.submit(f"--cpus 1 --after {good} --after {bad}", "true"),
    )
    grandchild = user.submit(f"--cpus 1 --after {both}", "true")
    assert (user.job(both)["state"], user.job(both)["reason"]) == ("waiting", f"after job {good}, {bad}")
    user.touch("go")
    user(f"wait {child}")
    assert f"job {both}, which it waited for, did not succeed" in user(f"wait {grandchild}", status=1).stderr
    assert "retry it first" in user(f"retry {both}", status=1).stderr
    assert "retry it first" in user(f"submit --cpus 1 --after {bad} -- true", status=1).stderr
    user.touch("fixed")
    user(f"retry {bad}")
    user(f"wait {grandchild}")


def test_cancel_ends_running_and_queued_tasks_and_frees_their_gpus(user, allocator):
    job = user.submit(
        "--gpus 2 --job sweep-a --array 1-30 --grace 1s", "trap '' TERM; echo up; setsid sleep 600 & wait"
    )
    other, third = (
        user.submit("--cpus 1 --job other", UNTIL_TOLD),
        user.submit("--cpus 1 --job otter", UNTIL_TOLD),
    )
    wait_until(lambda: user.jobs.log(job).count("up") == 2)
    leases = [each["lease"] for each in user.job(job)["task_list"] if each["state"] == "running"]
    assert "could mean" in user("cancel ot", status=1).stderr
    assert "no job 99" in user(f"cancel {job} 99", status=1).stderr
    user(f"cancel {job}.30 oth")
    assert user.task(f"{job}.30")["state"] == "cancelled"
    assert "29 tasks" in user("cancel --job sweep-a").stdout
    user(f"wait {job} {other}", status=1)
    assert counts(user.job(job)) == {"cancelled": 30} and user.job(third)["state"] == "running"
    wait_until(lambda: not any(map(processes_of, leases)))
    assert allocator.get("/cluster")["free_gpus"] == 4 and allocator.get("/cluster")["queued"] == 0
    assert allocator.get(f"/leases/{leases[0]}")["end_reason"] == "its job was cancelled"


def test_releasing_a_tasks_lease_cancels_the_task(user):
    running = user.submit("--gpus 2 --workers 2 --ttl 2s --retries 1", "echo up; sleep 600")
    user.wait_for_log(running, "up")
    queued = user.submit("--gpus 1", "true")
    for job in (queued, running):
        user("release", wait_until(lambda job=job: user.task(job)["lease"])[:8])
        assert "its lease was released" in user(f"wait {job}", status=1).stderr


@WHEREVER
def test_a_log_can_be_read_and_followed_while_the_job_runs(user, where):
    job = user.submit(
        f"{where} --cpus 1", f"printf 'one\\r'; echo two >&2; touch printed; {UNTIL_TOLD}; seq 99999"
    )
    wait_until((user.directory / "printed").exists)
    assert user(f"logs {job}").stdout_bytes == b"one\rtwo\n"
    with subprocess.Popen([*COMMAND, "logs", "-f", str(job)], stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == b"one\rtwo\n"
        user.touch("go")
        assert follower.stdout.read().split() == [b"%d" % n for n in range(1, 100_000)]


def test_a_job_that_prints_without_end_fills_no_disk_and_keeps_both_ends(user):
    script = f"echo first; head -c {300 * MIB} /dev/zero; echo last; touch printed; {UNTIL_TOLD}"
    job = user.submit("--cpus 1", script)
    wait_until((user.directory / "printed").exists)

    def size(pattern):
        return sum(each.stat().st_size for each in (user.directory / "state").rglob(pattern))

    assert 64 * MIB < size("log.*") <= 108 * MIB
    user.touch("go")
    user(f"wait {job}")
    log = b"".join(user.jobs.stream_log(job))
    assert log.startswith(b"first\n") and log.endswith(b"last\n") and b"is left out here" in log
    assert size("log.*") == 0 and 64 * MIB < size("*.log") <= 108 * MIB
    assert psutil.Process(user.runner_pid).memory_info().rss < 100 * MIB


def test_one_failed_worker_ends_a_job_cluster_and_the_head_ends_with_the_workers(user):
    script = "echo rank $RANK; printf cut; [ $RANK = 0 ] && { touch up; exec sleep 600; }"
    script += "; until [ -e up ]; do sleep 0.05; done; exit 5"
    failing = user.submit("--always-ssh --workers 2 --gpus 1", script)
    headed = user.submit("--head --cpus 1 --head-command 'echo serving; touch go; sleep 600'", UNTIL_TOLD)
    assert "[1] on gpu-" in user(f"wait {failing}", status=1).stderr and user.task(failing)["exit_code"] == 5
    assert sorted(user.jobs.log(failing).splitlines()) == ["[0] cut", "[0] rank 0", "[1] cut", "[1] rank 1"]
    user(f"wait {headed}")
    assert user.jobs.log(headed) == "[head] serving\n"


def test_the_ray_and_mpi_launchers_start_their_daemons(user, monkeypatch):
    stand_ins = StandIns(user.directory)
    monkeypatch.setenv("PATH", stand_ins.path)
    stand_ins.write("ray", '#!/bin/sh\necho "$RAY_AUTH_TOKEN" >>tokens; exec sleep 600\n')
    stand_ins.write(
        "python3",
        "#!/bin/sh\n[ $# = 3 ] || exit 1\nuntil [ $(cat tokens 2>&1 | wc -l) = 2 ]; do sleep 0.05; done\n",
    )
    agent = "for host in 127.0.0.1 127.0.0.2; do $OMPI_MCA_plm_rsh_agent $host 'touch daemon'; done"
    stand_ins.write(
        "mpirun", f"#!/bin/sh\n{agent}\nuntil [ -e daemon ]; do sleep 0.05; done; echo ranks ran\n"
    )
    ray = user.submit("--always-ssh --workers 2 --gpus 1 --launcher ray", 'echo "$RAY_AUTH_TOKEN"')
    mpi = user.submit("--always-ssh --workers 2 --gpus 1 --launcher mpi", "true")
    user(f"wait {ray} {mpi}")
    [token] = set((user.directory / "tokens").read_text().split())
    assert (user.jobs.log(ray), user.jobs.log(mpi)) == (f"[driver] {token}\n", "[mpirun] ranks ran\n")


def test_a_job_is_warned_and_can_be_given_more_time(user, allocator):
    script = "trap 'echo warned' INT; echo up; while :; do sleep 0.1; done"
    job = user.submit("--cpus 1 --max-runtime 8s --signal INT@4 --ttl 2s", script)
    user.wait_for_log(job, "warned")
    lease = user.task(job)["lease"]
    user(f"renew {lease} --max-runtime 13s")
    assert "reached its max_runtime" in user(f"wait {job}", status=1).stderr
    assert user.jobs.log(job).count("warned") == 2
    ended = allocator.get(f"/leases/{lease}")
    assert ended["running_seconds"] >= 13 and ended["exit_code"] == 143


def test_a_job_that_used_far_less_is_told_so(user, allocator):
    job = user.submit("--gpus 1 --memory 64GiB --node gpu-1", UNTIL_TOLD)
    lease, host = user.wait_for_state(job, "running")["lease"], allocator.nodes[0]
    gpu = host.gpus[allocator.get(f"/leases/{lease}")["members"][0]["gpus"][0]["index"]]
    host.processes.append(Process("root", 2 * GIB, lease))
    gpu.processes.append(Process("root", 3 * GIB, lease))
    wait_until(
        lambda: all(
            allocator.get(f"/leases/{lease}")["usage_summary"][f"peak_{it}_bytes"]
            for it in ("memory", "vram")
        )
    )
    host.processes.clear()
    gpu.processes.clear()
    user.touch("go")
    user(f"wait {job}")
    for shown in (user(f"jobs {job}").stdout, user(f"leases {lease}").stdout):
        assert "Peak RAM: 2GiB of the 64GiB granted" in shown and "far less RAM" in shown
        assert "Peak GPU memory: 3GiB of" in shown and "--vram 5GiB" in shown
    assert "exited with 0" in user(f"leases {lease}").stdout


def test_the_tables_fit_80_columns(user):
    job = user.submit(
        f"--gpus 2 --job {'long-name' * 9} --param learning_rate=0.00001,0.1,1 --param x={'y' * 70}",
        UNTIL_TOLD,
    )
    wait_until(lambda: counts(user.job(job)) == {"running": 2, "queued": 1})
    assert max(map(len, user("jobs").stdout.splitlines())) <= 80
    for command in ("jobs", "leases", "nodes", "nodes gpu-1", f"jobs {job}"):
        lines = user(command, env={"COLUMNS": "80"}).stdout.splitlines()
        first = next(at for at, line in enumerate(lines) if "STATE" in line)
        rows = lines[first : (*lines, "").index("", first)]
        assert len(rows) > 1 and max(map(len, rows)) <= 80, command


def test_python_submits_waits_and_reads_results(user):
    program = "import os, sys; print('hello')"
    program += "; open(os.environ['PROMALLOC_RESULT'], 'w').write(str(2 * float(sys.argv[1])))"
    job = user.jobs.submit(
        [sys.executable, "-c", program, "{x}"], gpus=1, params={"x": [0.5, 4]}, env={"A": 1}
    )
    ended = user.jobs.wait(job, timeout=60)
    assert [(each["params"], each["result"]) for each in ended["task_list"]] == [
        ({"x": "0.5"}, "1.0"),
        ({"x": "4"}, "8.0"),
    ]
    assert user.jobs.log(f"{job}.2") == "hello\n"
    with pytest.raises(TimeoutError):
        user.jobs.wait(user.jobs.submit(["sleep", 600], cpus=1), timeout=0.1)
    with pytest.raises(Refused, match="never_fits"):
        user.jobs.submit(["true"], gpus=3)
    with pytest.raises(PromallocError, match="as lists"):
        user.jobs.submit("python train.py", gpus=1)


@pytest.mark.parametrize(
    ("flags", "status", "advice"),
    [
        ("--gpus 3", 1, "promalloc submit --gpus 2"),
        ("--gpus 1 --array 5-1", 2, "such as 1-40"),
        ("--gpus 1 --array 1-999999999", 2, "at most 250,000"),
        ("--gpus 1 --array 1-200000 --param a=1,2", 2, "400,000 tasks"),
        ("--gpus 1 --param lr", 2, "NAME=VALUE"),
        ("--gpus 1 --param a=1 --param a=2", 2, "once"),
        ("--gpus 1 --param learning-rate=1", 2, "letters, digits and _"),
        ("--gpus 1 --param CUDA_VISIBLE_DEVICES=1", 2, "the lease decides"),
        ("--gpus 1 --each-line nowhere", 2, "cannot be read"),
        ("--gpus 1 --after 7", 1, "no job 7"),
        ("--gpus 1 --after 1,2", 2, "repeat --after"),
        ("--gpus 1 --array ''", 2, "cannot be empty"),
        ("--gpus 1 --signal KILL", 2, "USR1"),
        ("--gpus 1 --notify nonsense://s3cret", 1, "does not know a URL"),
        ("--gpus 1 --always-ssh --ssh false", 1, "check that `ssh 127.0.0."),
        ("--memory 1MiB --launcher ray", 1, "256MiB"),
        ("--gpus 1 --url 127.0.0.1:1", 1, "no allocator answers"),
    ],
)
def test_what_cannot_run_is_refused_at_submit(user, flags, status, advice):
    said = user(f"submit {flags} -- true", status=status)
    assert advice in said.stderr and "s3cret" not in said.output and said.stdout == ""
    assert user.jobs.list() == [] and user.runner_pid is None


def test_a_mistyped_placeholder_is_pointed_out(user):
    assert "{Lr} is not a parameter" in user("submit --cpus 1 --param lr=1 -- echo {Lr}").stderr
