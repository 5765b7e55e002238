"""Preemption of jobs that `submit` and `run` have started."""

import json
import shlex
import sys
from contextlib import contextmanager

import pytest

from tests.support.allocator import QUICK_RULES
from tests.support.manual import code_blocks, command_lines, read_pages
from tests.support.running import runs
from tests.support.waiting import wait_until

PAGE = read_pages("how-to/save-and-resume")
# It ends well at its second start. At its first it waits, and the trap decides how it leaves.
UNTIL_RESTARTED = (
    "echo start $PROMALLOC_RESTARTS; [ $PROMALLOC_RESTARTS = 1 ] && exit; while :; do sleep 0.1; done"
)


@pytest.fixture(scope="module", autouse=True)
def no_min_runtime(allocator):
    allocator.rules_file.write_text(QUICK_RULES + "queue: {min_runtime: 0s}")
    yield
    allocator.rules_file.write_text(QUICK_RULES)


@contextmanager
def urgent_job(allocator):
    """Takes every GPU, and gives them back after the block."""
    request = {"gpus": 2, "workers": 2, "wait": True, "user": "urgent"}
    path = f"/leases/{allocator.call('POST', '/allocate', json=request).json()['lease']}"
    wait_until(lambda: allocator.get(path)["state"] == "active")
    yield
    allocator.call("DELETE", f"{path}?stopped=true")


def test_the_manuals_training_loop_saves_and_resumes(user, allocator):
    (user.directory / "train.py").write_text(code_blocks(PAGE, "python")[0])
    [line] = command_lines(PAGE)
    job = int(user(line.removeprefix("promalloc ").replace("python", shlex.quote(sys.executable))).stdout)
    user.wait_for_log(job, "starting at step 0")
    first = user.task(job)["lease"]
    with urgent_job(allocator):
        saved = json.loads((user.directory / "checkpoint.json").read_text())["step"]
        assert allocator.get(f"/leases/{first}")["end_reason"] == "preempted"
        user.wait_for_state(job, "queued")
    user.wait_for_log(job, f"restart 1\nstarting at step {saved}\n")
    assert saved > 0


def test_a_task_that_ignores_its_signal_is_killed_after_its_grace_and_runs_again(user, allocator):
    flags = "--always-ssh --gpus 1 --preemptible --signal USR1 --grace 2s"
    job = user.submit(flags, f"trap 'echo told' USR1; {UNTIL_RESTARTED}")
    user.wait_for_log(job, "start 0")
    with urgent_job(allocator):
        user.wait_for_log(job, "told")
    user(f"wait {job}")
    assert user.jobs.log(job).endswith("start 1\n")


@pytest.mark.parametrize("trap", ["echo saved; exit 0", "echo saved"], ids=["leaves", "stays"])
def test_run_gives_the_grace_and_queues_again(user, allocator, trap):
    with runs(user.directory) as start:
        job = start("--gpus 1 --preemptible --grace 2s", "sh", "-c", f"trap '{trap}' TERM; {UNTIL_RESTARTED}")
        job.wait_for("start 0")
        with urgent_job(allocator):
            assert allocator.get(f"/leases/{job.lease}")["end_reason"] == "preempted"
        assert job.ends_with(0).out == "start 0\nsaved\nstart 1\n"
    assert "It is preemptible" in job.err and "goes back in the queue" in job.err
