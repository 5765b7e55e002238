"""Runs processes as two Unix users, beside an exporter that runs as a third and cannot read their tags."""

import json
import os
import pwd
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from promalloc.model.units import GIB
from promalloc_exporter import names
from tests.live.harness import IDLE, granted, release
from tests.support.allocator import Allocator
from tests.support.exporter import COMMAND, running_exporter
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("CI"), reason="only root can start processes as other users"
)

# Accounts that every Linux system has.
HOLDER, OTHER, EXPORTER = "daemon", "bin", "nobody"
WORKING, SLEEPING, LOGIN_SHELL = (
    ("sh", "-c", "while :; do :; done"),
    ("sleep", "600"),
    ("bash", "--norc", "-i"),
)


def as_user(name):
    account = pwd.getpwnam(name)
    return "setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"


@pytest.fixture
def exporter():
    # Python and the test's files may lie in folders that only root can enter. This right opens those, and
    # not another user's /proc/PID/environ.
    files = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    command = (*as_user(EXPORTER), *files, "env", "PYTHONDONTWRITEBYTECODE=1", *COMMAND)
    with running_exporter("dgx-h100", "--node=a", lines=IDLE, command=command) as running:
        yield running


@pytest.fixture
def allocator(exporter, tmp_path):
    with Allocator(tmp_path, "--scrape", exporter.target) as running:
        yield running


@pytest.fixture
def start():
    """Starts a command as a user, with the `env` of a lease if one is given."""
    with ExitStack() as stack:

        def run(user, command, lease=None):
            process = subprocess.Popen(
                [*as_user(user), *command],
                env={"PATH": os.defpath} | (lease["members"][0]["env"] if lease else {}),
                cwd="/",
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield run


def shown(allocator, lease):
    return allocator.get(f"/leases/{lease['lease']}")


def state_after_deadline(allocator, lease):
    allocator.call("POST", lease["renew_url"], json={"ttl": "1s"})
    return wait_until(lambda: (state := shown(allocator, lease)["state"]) != "active" and state, 60)


def run_on_gpu(exporter, lease, process, gib):
    index = lease["members"][0]["gpus"][0]["index"]
    exporter.append(
        f"gpu.{index}.memory_used_mib={gib * 1024}",
        f"gpu.{index}.compute_processes={process.pid}:{gib * 1024}",
        f"gpu.{index}.utilization=90",
    )


def test_a_job_outlives_its_ttl_and_an_idle_login_does_not(exporter, allocator, start):
    with_job, with_login = (granted(allocator, gpus=4, user=user) for user in (HOLDER, OTHER))
    job = start(HOLDER, SLEEPING, with_job)
    start(OTHER, LOGIN_SHELL, with_login)
    metrics = exporter.scrape_until(lambda seen: seen.value(names.USAGE_WORK_AGE, user=HOLDER) is not None)
    assert not metrics.series(names.USAGE_PROCESSES, lease=with_job["lease"]), "it could read the tag"
    assert state_after_deadline(allocator, with_login) == "expired"
    assert state_after_deadline(allocator, with_job) == "orphaned"
    assert allocator.ask(gpus=5).json()["code"] == "busy"
    job.kill()
    wait_until(lambda: shown(allocator, with_job)["state"] == "expired", 60)


def test_work_on_the_cpu_is_not_idle_and_an_idle_login_is(exporter, make_cluster, start):
    """The allocator's clock is the test's, so that a rule's minutes pass at once."""
    real_node = SimpleNamespace(name="a", up=True, exposition=lambda: exporter.scrape().text)
    exporter.scrape_until(lambda seen: seen.series(names.USAGE_CPU))
    cluster = make_cluster(real_node, rules="version: 1\nrules: [{reclaim_idle: 1m}]")
    working, logged_in = (cluster.grant(gpus=4, user=user) for user in (HOLDER, OTHER))
    start(HOLDER, WORKING, working)
    start(OTHER, LOGIN_SHELL, logged_in)
    exporter.scrape_until(lambda seen: (seen.value(names.USAGE_CPU, user=HOLDER) or 0) > 0.15)
    for _ in range(2):
        cluster.scrape(after=120)
    assert [cluster.state_of(each) for each in (working, logged_in)] == ["active", "expired"]


def test_overuse_and_intruders_are_credited_to_their_owners(exporter, allocator, start):
    share = granted(allocator, vram="30GiB", user=HOLDER)
    run_on_gpu(exporter, share, start(HOLDER, SLEEPING, share), 68)
    assert wait_until(lambda: shown(allocator, share)["overuse"], 60) == {"vram": 2.267}
    assert shown(allocator, share)["usage"]["vram_bytes"] == 68 * GIB
    release(allocator, share)

    held, own = (granted(allocator, gpus=1, user=user) for user in (HOLDER, OTHER))
    run_on_gpu(exporter, held, start(OTHER, SLEEPING, own), 7)
    (intruder,) = wait_until(lambda: shown(allocator, held)["intruders"], 60)
    assert (intruder["user"], intruder["vram_bytes"]) == (OTHER, 7 * GIB)
    usage = shown(allocator, held)["usage"]
    assert (usage["vram_bytes"], usage["gpu_utilization"]) == (0, 0)
    theirs = shown(allocator, own)
    assert ([each["lease"] for each in theirs["trespasses"]], theirs["usage"]["vram_bytes"]) == (
        [held["lease"]],
        7 * GIB,
    )
    findings = json.loads(allocator.cli("doctor", "--json").stdout)["findings"]
    assert [each["code"] for each in findings if each["severity"] == "problem"] == ["gpu_intruder"]
