"""Waiting in the real queue, from Python and from the commands."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flask
import pytest

from promalloc import Client, Refused
from promalloc.client import waiting
from promalloc.web.errors import HttpProblem
from promalloc.web.schemas.fields import timestamp
from tests.support.running import runs
from tests.support.waiting import wait_until


@pytest.fixture
def full(cluster):
    return cluster.grant(gpus=4, workers=2, ttl="1d", max_runtime="2h")


@pytest.fixture
def meanwhile(cluster):
    """Runs a function once a client has begun to poll."""
    with ThreadPoolExecutor(1) as pool:
        plans, running = [], []

        @cluster.app.before_request
        def begin():
            if "wait" in flask.request.args and plans:
                running.append(pool.submit(plans.pop(0)))

        yield plans.append
        assert not plans
        for each in running:
            each.result()


def free(cluster, lease):
    cluster.release(lease, stopped=True)
    cluster.wait(0)


def waiter(cluster):
    return cluster.get("/leases?state=all")["leases"][-1]


def test_the_wait_and_its_short_deadline_end_with_the_grant(cluster, full, meanwhile, monkeypatch):
    monkeypatch.setattr(waiting, "_MAX_POLL_SECONDS", 60)
    seen, calls, soon = [], [], timestamp(cluster.now + 120)
    cluster.app.before_request(lambda: calls.append(flask.request.method))
    meanwhile(lambda: (seen.append(waiter(cluster)), free(cluster, full)))
    lease = Client().allocate(gpus=1, wait=True, progress=seen.append, timeout=30)
    assert (lease["state"], lease["ttl_seconds"], len(lease["members"])) == ("active", 3600, 1)
    assert (seen[0]["queue"]["position"], seen[-1]["state"], seen[-1]["expires_at"]) == (1, "queued", soon)
    assert calls == ["POST", "POST", "GET"]


def test_a_short_renewal_that_crosses_the_grant_leaves_the_ttl_as_it_was(cluster, full):
    lease = Client().allocate(gpus=1, wait=True, progress=lambda _: free(cluster, full), timeout=30)
    assert (lease["state"], lease["ttl_seconds"]) == ("active", 3600)


@pytest.mark.parametrize("named", [{"ttl": "1h"}, {"idempotency_key": "key"}])
def test_a_named_ttl_or_key_keeps_the_ttl(cluster, full, meanwhile, named):
    seen = []
    meanwhile(lambda: (seen.append(waiter(cluster)), free(cluster, full)))
    assert Client().allocate(gpus=1, wait=True, **named)["ttl_seconds"] == seen[0]["ttl_seconds"] == 3600


def test_a_rule_against_short_ttls_does_not_end_the_wait(cluster, full, meanwhile):
    cluster.set_rules("version: 1\nrules: [{name: long, when: {ttl: {max: 10m}}, deny: too short}]")
    cluster.refusal("denied", gpus=1, ttl="2m")
    meanwhile(lambda: free(cluster, full))
    assert Client().allocate(gpus=1, wait=True)["ttl_seconds"] == 3600


def test_a_queued_lease_is_renewed_through_an_outage(cluster, full):
    failures, deadlines = [HttpProblem("store_unavailable", "Gone.") for _ in range(3)], set()

    @cluster.app.before_request
    def fail():
        if flask.request.path.endswith("/renew") and failures:
            raise failures.pop()

    def progress(lease):
        deadlines.add(lease["expires_at"])
        if len(deadlines) == 3:
            free(cluster, full)
        elif not failures:
            cluster.wait(0.6)

    with Client().lease(gpus=1, ttl="1s", wait=True, progress=progress, timeout=60) as held:
        assert cluster.state_of({"lease": held.id}) == "active" and not failures


def test_a_poll_that_is_answered_at_once_is_not_repeated_at_once(cluster, full, monkeypatch):
    polls = []
    monkeypatch.setattr(cluster.service.leases, "wait", lambda *arguments: polls.append(arguments))
    with pytest.raises(Refused, match="wait_timeout"):
        Client().allocate(gpus=1, wait=True, timeout=1.9)
    assert len(polls) <= 1


def test_a_timeout_cancels_and_says_what_was_in_the_way(cluster, full, run):
    problem = json.loads(run("allocate", "--gpus", 1, "--wait-timeout", "300ms", "--json", status=1).stdout)
    assert problem["code"] == "wait_timeout" and "GPU" in problem["detail"]
    assert cluster.state_of(problem) == "cancelled"


def test_an_interrupt_just_after_the_grant_releases(cluster, full):
    def interrupt(_lease):
        free(cluster, full)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Client().allocate(gpus=1, wait=True, progress=interrupt)
    assert waiter(cluster)["state"] == "released"


def test_a_repeated_key_never_ends_a_job_that_is_running(cluster):
    request = {"gpus": 1, "max_runtime": "1m", "idempotency_key": "key", "wait": True}
    lease = Client().allocate(**request)
    cluster.start(lease)
    cluster.scrape(after=90)
    with pytest.raises(Refused, match="max_runtime"):
        Client().allocate(**request)
    assert cluster.state_of(lease) == "orphaned"


def test_no_work_starts_on_a_lease_that_another_cancelled(cluster, full, meanwhile):
    meanwhile(lambda: cluster.release(waiter(cluster)))
    with pytest.raises(Refused, match=r"lease_ended: .* is cancelled"), Client().lease(gpus=1, wait=True):
        pytest.fail("the job started")


def test_a_dry_run_does_not_wait(cluster, run):
    assert "It would fit" in run("allocate", "--gpus", 1, "--wait", "--dry-run").stdout


def test_progress_goes_to_stderr_and_only_when_it_changes(cluster, full, run):
    renewals = []

    @cluster.app.before_request
    def free_after_some():
        renewals.append(flask.request.path)
        if len(renewals) == 4:
            free(cluster, full)

    result = run("allocate", "-", "--json", input="gpus: 4\nwait: yes\nttl: 1s")
    assert json.loads(result.stdout)["state"] == "active"
    [line] = result.stderr.splitlines()
    assert line.endswith(", place 1 in the queue (busy)") and len(line) <= 80


def test_a_busy_refusal_points_to_wait(cluster, full, run):
    assert "Add --wait" in run("allocate", "-", "--no-wait", input="gpus: 1\nwait: true", status=1).stderr
    assert "--wait" not in run("allocate", "--gpus", 5, status=1).stderr


def test_commands_show_leases_that_have_no_members(cluster, full, run):
    lease = cluster.queue(gpus=1)["lease"]
    assert "place 1" in run("leases").stdout
    for command in ("leases", "renew"):
        assert "Place 1 of 1 in the queue" in run(command, lease).stdout
    for command in ("release", "release", "leases"):
        assert run(command, lease).stdout == f"Lease {lease} is cancelled.\n"
    assert "cancelled" in run("leases", "--state", "all").stdout
    assert "lease_ended" in run("renew", lease, status=1).stderr


def test_run_waits_and_a_signal_takes_it_out_of_the_queue(cluster, full, tmp_path):
    with runs(tmp_path) as start:
        jobs = [start(f"--gpus 1 --wait --job {name}", "touch", name) for name in ("stays", "leaves")]
        wait_until(lambda: all("promalloc: waiting" in job.err for job in jobs), 60)
        jobs[1].process.send_signal(signal.SIGTERM)
        jobs[1].ends_with(128 + signal.SIGTERM)
        assert not Path(tmp_path, "stays").exists()
        free(cluster, full)
        jobs[0].ends_with(0)
    states = {each["job"]: each["state"] for each in cluster.get("/leases?state=all")["leases"][1:]}
    assert states == {"stays": "released", "leaves": "cancelled"}
    assert [Path(tmp_path, name).exists() for name in ("stays", "leaves")] == [True, False]
