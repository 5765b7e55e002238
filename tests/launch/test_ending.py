"""However a job ends, none of its processes is left, and its GPUs are free only once that is known."""

import re
import signal
import subprocess
import sys
from contextlib import suppress

import flask
import psutil
import pytest

from promalloc import server
from promalloc.site.demo import simulated_exporters
from promalloc.web.app import create_app
from promalloc.web.errors import HttpProblem
from promalloc.web.http_server import serving
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.running import is_alive, processes_of, runs
from tests.support.waiting import wait_until

# A child, and a daemon that has left its parent, session and environment.
FAMILY = """
sleep 600 & echo pid $!
(setsid env -i sleep 600 & echo pid $!)
echo pid $$
"""
UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"
# Processes for which SIGTERM is not enough.
STUBBORN = f"trap '' TERM; {FAMILY} wait"
# After a signal it saves for 2.5 s, and like most programs it would not survive a second one.
SAVER = """
import os, signal, sys, time
def save(number, _frame):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print("saving")
    time.sleep(2.5)
    print("saved")
    sys.exit(0)
for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
    signal.signal(number, save)
print("up")
time.sleep(600)
"""


@pytest.fixture
def family():
    """Waits for the processes of FAMILY on each worker."""
    seen = []

    def find(job, workers=2):
        found = [psutil.Process(int(pid)) for pid in job.wait_for(r"pid (\d+)\n", 3 * workers)]
        seen.extend(found)
        return found

    yield find
    for process in seen:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def living(processes):
    return [process for process in processes if is_alive(process)]


def wait_until_gone(job, processes):
    wait_until(lambda: not living(processes) and not processes_of(job.lease), what="every process to go")


def heed_ctrl_c():
    """A test run in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def login_of(process):
    """The process of sshd that carries this one's connection."""
    return next(parent for parent in process.parents() if parent.name().startswith("sshd"))


def test_what_a_finished_job_left_running_is_ended(run, cluster, family, tmp_path):
    job = run("--workers 2 --gpus 8", "sh", "-c", FAMILY + UNTIL_TOLD)
    processes = family(job)
    bystander = run("--cpus 1", "sh", "-c", FAMILY + "wait")
    others = family(bystander, workers=1)
    (tmp_path / "go").touch()
    job.ends_with(0)
    assert living(processes) == [] and living(others) == others
    assert cluster.gpus("gpu-1") == ["free"] * 8


def test_one_failed_worker_ends_the_job_with_its_code(run, cluster, family, tmp_path):
    script = f"trap '' TERM; {FAMILY} [ $RANK = 0 ] && wait; {UNTIL_TOLD}; exit 7"
    job = run("--workers 2 --gpus 8 --grace 1s", "sh", "-c", script)
    processes = family(job)
    (tmp_path / "go").touch()
    wait_until(lambda: not cluster.get("/leases")["leases"], interval=0.01)
    assert living(processes) == []
    assert "[1] on gpu-2 exited with 7" in job.ends_with(7).err


def test_a_worker_that_finishes_first_does_not_end_the_others(run, tmp_path):
    job = run("--workers 2 --cpus 1", "sh", "-c", f"[ $RANK = 0 ] || {UNTIL_TOLD}; echo done")
    job.wait_for("done")
    wait_until(lambda: len(psutil.Process(job.process.pid).children()) == 1, what="one link to close")
    (tmp_path / "go").touch()
    assert job.ends_with(0).out == "[0] done\n[1] done\n"


@pytest.mark.parametrize("name", ["INT", "TERM"])
def test_signals_reach_every_worker(run, name):
    script = f"trap 'echo saving' USR1; trap 'echo ending; exit 3' {name}; echo up; {UNTIL_TOLD}"
    job = run("--workers 2 --cpus 1", "sh", "-c", script, preexec_fn=heed_ctrl_c)
    job.wait_for("up", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("saving", 2)
    job.process.send_signal(signal.Signals[f"SIG{name}"])
    assert job.ends_with(3).out.count("ending") == 2


def test_after_ctrl_c_the_job_takes_its_time_even_if_its_parent_has_gone(run, cluster):
    parent = "import subprocess, sys; subprocess.Popen(sys.argv[1:]).wait()"  # it dies at once
    script = f'sleep 600 & exec "$0" -c "{parent}" "$0" -c "$1"'
    job = run(
        "--workers 2 --cpus 1 --grace 1s --ttl 1s",
        "sh",
        "-c",
        script,
        sys.executable,
        SAVER,
        preexec_fn=heed_ctrl_c,
    )
    job.wait_for("up\n", 2)
    job.process.send_signal(signal.SIGINT)
    job.wait_for("saving", 2)
    job.process.send_signal(signal.SIGHUP)  # the user closes the terminal
    cluster.now += 10
    wait_until(lambda: cluster.service.store.lease(job.lease).expires_at > cluster.now, what="a renewal")
    assert job.ends_with(128 + signal.SIGINT).out.count("saved") == 2
    assert "Another Ctrl-C kills it" in job.err and "SIGKILL" not in job.err
    assert processes_of(job.lease) == []


def test_signals_that_arrive_together_count_as_one(run):
    job = run("--cpus 1", sys.executable, "-c", SAVER)
    job.wait_for("up\n")
    job.process.send_signal(signal.SIGSTOP)  # so that they arrive together, however busy the machine is
    wait_until(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCONT):  # as systemd sends them
        job.process.send_signal(number)
    assert job.ends_with(0).out.endswith("saved\n")


def test_a_sigkill_from_elsewhere_is_reported(run):
    assert "SIGKILL, and not by promalloc" in run("--cpus 1", "sh", "-c", "kill -KILL $$").ends_with(137).err


def test_ctrl_z_costs_neither_the_job_nor_its_lease(run, cluster, tmp_path):
    script = f"echo up; {UNTIL_TOLD}; sleep 5; touch lived; until [ -e end ]; do sleep 0.05; done; echo done"
    job = run("--cpus 1 --ttl 1s --link-timeout 3s", "sh", "-c", script, process_group=0)
    job.wait_for("up")
    job.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED)
    (tmp_path / "go").touch()
    cluster.now += 10
    wait_until(lambda: cluster.service.store.lease(job.lease).expires_at > cluster.now, what="a renewal")
    wait_until((tmp_path / "lived").exists)
    job.process.send_signal(signal.SIGCONT)
    (tmp_path / "end").touch()
    assert job.ends_with(0).out == "up\ndone\n"


def test_a_job_ends_with_its_lease_while_the_command_is_stopped(run, cluster, family):
    job = run("--cpus 1 --ttl 1s", "sh", "-c", FAMILY + "wait", process_group=0)
    processes = family(job, workers=1)
    job.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED)
    cluster.release({"lease": job.lease})
    wait_until(lambda: not living(processes))
    job.process.send_signal(signal.SIGCONT)
    assert "was lost while this command was stopped: lease_ended" in job.ends_with(125).err


def test_a_job_whose_token_is_revoked_ends_by_its_limit_and_is_told_why(cluster, logins, family, tmp_path):
    app = create_app(cluster.service)

    @app.before_request
    def revoked():
        if flask.request.path != "/allocate":
            raise HttpProblem("unauthenticated", "The token is not known.")

    listener = server.listen("127.0.0.1", 0)
    url = f"127.0.0.1:{listener.getsockname()[1]}"
    with serving(app, listener), runs(tmp_path, PROMALLOC_URL=url, PROMALLOC_SSH=str(logins.client)) as run:
        job = run("--gpus 1 --max-runtime 3s", "sh", "-c", FAMILY + "wait")
        processes = family(job, workers=1)
        said = job.ends_with(125).err
    assert re.search(
        "(?s)cannot be renewed: unauthenticated.*reached its max_runtime of 3 s.*not released", said
    )
    assert living(processes) == []


def test_a_member_that_is_given_back_ends_and_the_rest_go_on(run, cluster, tmp_path):
    job = run("--workers 2 --gpus 1 --ttl 1s", "sh", "-c", f"echo pid $$; {UNTIL_TOLD}; echo done")
    second = psutil.Process(int(job.wait_for(r"\[1\] pid (\d+)\n")[0]))
    assert cluster.http.delete(f"/leases/{job.lease}/members/worker-1").status_code == 200
    wait_until(lambda: not is_alive(second))
    (tmp_path / "go").touch()
    assert job.ends_with(0).out.endswith("[0] done\n") and "[1] on gpu-2 is no longer in the lease" in job.err


def test_a_job_that_ignores_a_signal_is_killed_after_its_grace(run, family):
    job = run("--workers 2 --cpus 1 --grace 1s", "sh", "-c", STUBBORN)
    processes = family(job)
    job.process.terminate()
    said = job.ends_with(128 + signal.SIGTERM).err
    assert said.count("killed with SIGKILL, because they were still running after the --grace of 1 s") == 2
    assert living(processes) == []


def test_a_second_signal_kills_at_once(run, family):
    job = run("--cpus 1 --grace 1h", "sh", "-c", f"trap 'echo no' TERM; {FAMILY} while :; do sleep 1; done")
    processes = family(job, workers=1)
    job.process.terminate()
    job.wait_for("no")
    wait_until(lambda: job.process.terminate() or job.process.poll() is not None, interval=0.2)
    # A further signal may end `run` itself once the job has gone. A shell shows both as 143.
    assert job.process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM)
    assert "killed with SIGKILL, because a second signal" in job.err
    assert living(processes) == []


@pytest.mark.parametrize("address", ["127.0.0.1", "198.51.100.1"], ids=["local", "ssh"])
def test_sigkill_leaves_no_process(run, cluster, family, address):
    for each in cluster.nodes.values():
        each.address = address
    cluster.scrape()
    job = run("--workers 2 --gpus 8 --grace 1s --link-timeout 1h", "sh", "-c", STUBBORN)
    processes = family(job)
    job.process.kill()
    wait_until_gone(job, processes)
    cluster.scrape(after=121)
    assert cluster.get(f"/leases/{job.lease}")["state"] == "expired"


def test_a_broken_link_ends_the_job_and_its_gpus_settle(run, cluster, family):
    job = run("--workers 2 --gpus 8 --grace 1s --link-timeout 1h", "sh", "-c", STUBBORN)
    processes = family(job)
    psutil.Process(job.process.pid).children()[0].kill()
    assert "the link to it broke" in job.ends_with(125).err
    wait_until_gone(job, processes)
    assert cluster.gpus("gpu-1") == ["settling"] * 8


def test_both_ends_notice_a_link_that_falls_silent(run, cluster, family):
    job = run("--workers 2 --gpus 8 --link-timeout 3s", "sh", "-c", FAMILY + "wait")
    processes = family(job)
    login = login_of(processes[0])
    login.suspend()  # nothing passes, and nothing is closed
    try:
        assert "nothing was heard from it for 3 s" in job.ends_with(125).err
        wait_until_gone(job, processes)
    finally:
        with suppress(psutil.NoSuchProcess):
            login.kill()
    assert cluster.gpus("gpu-1") == ["settling"] * 8


def test_a_job_whose_wrapper_is_killed_ends(run, family):
    job = run("--cpus 1", "sh", "-c", FAMILY + "wait")
    processes = family(job, workers=1)
    login_of(processes[0]).children()[0].kill()
    job.ends_with(125)
    wait_until_gone(job, processes)


def test_a_node_that_cannot_look_for_processes_does_not_say_that_they_have_gone(run, cluster, stand_ins):
    for each in cluster.nodes.values():
        each.address = "127.0.0.1"
    cluster.scrape()
    stand_ins.write("grep", "#!/bin/sh\nexit 2\n")
    job = run("--workers 2 --gpus 8", "true", env={"PATH": stand_ins.path})
    job.process.wait()
    assert "could not be ended" in job.err
    assert cluster.gpus("gpu-1") == ["settling"] * 8


def test_a_stalled_reader_does_not_keep_a_signal_from_the_job(run, tmp_path):
    script = "trap 'touch told; exit' TERM; yes & wait"
    job = run("--cpus 1", "sh", "-c", script, stdout=subprocess.PIPE)
    job.process.stdout.readline()
    job.process.terminate()
    wait_until((tmp_path / "told").exists)
    job.process.communicate()
    assert processes_of(job.lease) == []


def test_a_lost_lease_ends_the_job(run, cluster, family):
    job = run("--gpus 8 --ttl 1s", "sh", "-c", FAMILY + "wait")
    processes = family(job, workers=1)
    cluster.release({"lease": job.lease})
    assert "The lease was lost" in job.ends_with(125).err
    assert living(processes) == []


def test_a_reader_that_goes_away_ends_the_job(run):
    job = run("--cpus 1", "yes", stdout=subprocess.PIPE)
    assert job.process.stdout.readline() == b"y\n"
    job.process.stdout.close()
    job.ends_with(128 + signal.SIGPIPE)
    assert processes_of(job.lease) == []


def test_a_job_rides_out_a_restart_of_the_allocator(logins, family, tmp_path):
    with (
        simulated_exporters([node("gpu-1", 1, address="127.0.0.1")]) as targets,
        Allocator(tmp_path / "allocator", "--scrape", *targets) as allocator,
        runs(tmp_path, PROMALLOC_URL=allocator.url, PROMALLOC_SSH=str(logins.client)) as run,
    ):
        allocator.wait_for_nodes(1)
        job = run("--gpus 1 --ttl 6s --link-timeout 5s --always-ssh", "sh", "-c", FAMILY + UNTIL_TOLD)
        processes, path = family(job, workers=1), f"/leases/{job.lease}"
        allocator.kill()
        allocator.start()
        deadlines = set()
        wait_until(lambda: deadlines.add(allocator.get(path)["expires_at"]) or len(deadlines) > 2)
        assert living(processes) == processes
        (tmp_path / "go").touch()
        job.ends_with(0)
        assert allocator.get(path)["state"] == "released"
