import gc
import os
import subprocess
import sys
import threading
import traceback

import flask
import pytest

from promalloc import Client, PromallocError, Refused, Unreachable
from promalloc.web.errors import HttpProblem
from tests.cli.connections import hang_up
from tests.support.waiting import wait_until


def test_a_held_lease_is_renewed_and_then_released(cluster):
    with Client().lease(gpus=1, ttl="1s", stopped=True) as held:
        assert held.members[0]["env"]["PROMALLOC_LEASE"] == held.id
        for _ in range(2):
            cluster.now += 10
            wait_until(lambda: cluster.service.store.lease(held.id).expires_at > cluster.now)
    assert cluster.state_of({"lease": held.id}) == "released"
    assert cluster.gpus(held.head["node"])[0] == "free"
    assert not held.lost.is_set()


def test_a_failing_job_releases_too_but_its_gpus_settle(cluster):
    with pytest.raises(ZeroDivisionError), Client().lease(gpus=1) as held:
        raise ZeroDivisionError
    lease = Client().get_lease(held.id)
    assert (lease["state"], lease["ttl_seconds"]) == ("released", 120)
    assert cluster.gpus(held.head["node"])[0] == "settling"


def test_lost_is_set_when_someone_else_ends_the_lease(cluster):
    with Client().lease(gpus=1, ttl="1s") as held:
        cluster.release({"lease": held.id})
        assert held.lost.wait(30)


def test_lost_is_set_at_max_runtime(cluster):
    with Client().lease(gpus=1, ttl="1s", max_runtime="5s") as held:
        cluster.now += 6
        assert held.lost.wait(30)


def test_renewal_outlasts_a_failing_allocator(cluster):
    failures = [HttpProblem("store_unavailable", "The disk is full.") for _ in range(3)]

    @cluster.app.before_request
    def fail_renewals():
        if flask.request.path.endswith("/renew") and failures:
            raise failures.pop()

    with Client().lease(gpus=1, ttl="1s") as held:
        cluster.now += 10
        wait_until(lambda: cluster.service.store.lease(held.id).expires_at > cluster.now)
        assert not failures and not held.lost.is_set()


def refuse_renewals(cluster, code):
    @cluster.app.before_request
    def refuse():
        if flask.request.path.endswith("/renew"):
            raise HttpProblem(code, "Not for you.")


@pytest.mark.parametrize("code", ["unauthenticated", "store_unavailable"])
def test_lost_is_set_at_max_runtime_while_renewals_fail(cluster, caplog, code):
    refuse_renewals(cluster, code)
    with Client().lease(gpus=1, max_runtime="1s") as held:
        assert held.lost.wait(30)
    assert "max_runtime of 1 s" in held.lost_reason
    assert f"cannot be renewed: {code}: Not for you" in caplog.text


def test_lost_is_set_at_max_runtime_while_a_renewal_hangs(cluster):
    over = threading.Event()
    cluster.app.before_request(lambda: over.wait(200) and None if "renew" in flask.request.path else None)
    with Client(timeout=200).lease(gpus=1, ttl="1h", max_runtime="1s") as held:
        try:
            assert held.lost.wait(30)
        finally:
            over.set()


def test_max_runtime_counts_from_the_grant_that_a_repeated_key_returns(cluster):
    request = {"gpus": 1, "ttl": "1s", "max_runtime": "10m", "idempotency_key": "key"}
    refuse_renewals(cluster, "store_unavailable")
    lease = Client().allocate(**request)
    cluster.now += 599
    cluster.service.allocator.renew(lease["lease"])
    with Client().lease(**request) as held:
        assert held.lost.wait(30)


def test_a_refused_token_loses_the_lease_after_its_ttl(cluster):
    refuse_renewals(cluster, "unauthenticated")
    with Client().lease(gpus=1, ttl="1s") as held:
        assert held.lost.wait(30)
    assert "token was refused" in held.lost_reason


def test_an_outage_of_many_ttls_loses_nothing_and_is_logged_once(cluster, caplog):
    failures = [HttpProblem("store_unavailable", "The disk is full.") for _ in range(15)]

    @cluster.app.before_request
    def fail_renewals():
        if flask.request.path.endswith("/renew") and failures:
            raise failures.pop()

    with Client().lease(gpus=1, ttl="1s", max_runtime="1h") as held:
        wait_until(lambda: "is being renewed again" in caplog.text)
        assert not held.lost.is_set() and caplog.text.count("cannot be renewed") == 1


def test_a_lease_outlives_garbage_collection_and_a_failing_callback(cluster):
    replies = []
    held = Client().lease(gpus=1, ttl="1s", renewed=lambda reply: replies.append(reply) or 1 / 0).__enter__()
    gc.collect()
    wait_until(lambda: len(replies) > 1)
    assert cluster.state_of({"lease": held.id}) == "active"
    held.release(stopped=True)
    assert cluster.gpus(held.head["node"])[0] == "free" and not held.lost.is_set()


def test_the_interpreter_releases_at_its_exit_but_a_forked_child_does_not(cluster):
    program = """
import os, sys, promalloc
client = promalloc.Client()
lease = client.lease(gpus=1).id
if not os.fork():
    sys.exit()
os.wait()
print(client.get_lease(lease)["state"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "active\n"
    assert [each["state"] for each in cluster.get("/leases?state=all")["leases"]] == ["released"]


def test_a_dry_run_cannot_be_held(cluster):
    with pytest.raises(PromallocError, match="no active lease"), Client().lease(gpus=1, dry_run=True):
        pytest.fail("the job started without a lease")


def test_a_retry_after_a_lost_reply_makes_no_second_grant(cluster):
    statuses = []

    @cluster.app.after_request
    def lose_the_first_reply(response):
        statuses.append(response.status_code)
        if len(statuses) == 1:
            hang_up()
        return response

    lease = Client().allocate(gpus=1)
    assert statuses == [201, 200]
    assert [each["lease"] for each in cluster.get("/leases")["leases"]] == [lease["lease"]]


def test_lists_follow_every_page(cluster):
    granted = [cluster.grant(cpus=1, user="ab"[number % 2])["lease"] for number in range(6)]
    assert [lease["lease"] for lease in Client().leases(user="a", limit="2")] == granted[::2]
    assert [each["name"] for each in Client().nodes(limit="1")] == ["gpu-1", "gpu-2"]


def test_a_refusal_carries_its_problem(cluster):
    with pytest.raises(Refused, match=r"^never_fits: ") as caught:
        Client().allocate(gpus=5)
    assert (caught.value.code, caught.value.problem["status"]) == ("never_fits", 422)


def test_the_token_is_sent(cluster, monkeypatch):
    sent = []
    cluster.app.before_request(lambda: sent.append(flask.request.headers.get("Authorization")))
    monkeypatch.setenv("PROMALLOC_TOKEN", "abc\n")
    Client().nodes()
    assert sent == ["Bearer abc"]


@pytest.mark.parametrize(
    ("url", "token"),
    [("{}", "s3cret"), ("{}", "s3cret\nx"), ("{}", "s3creté"), ("me:s3cret@{}", ""), ("me:s3cret/@{}", "")],
)
def test_no_secret_is_in_an_error(url, token):
    client = Client(url.format(os.environ["PROMALLOC_URL"].removeprefix("http://")), token)
    with pytest.raises(PromallocError) as caught:
        client.nodes()
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + repr(client)


@pytest.mark.parametrize(
    "reply",
    ["<html>", {"status": "success"}, {"nodes": 3}, ({"code": 404}, 404), ("", 302, {"Location": "/"})],
)
def test_a_server_that_is_no_allocator(serve, reply):
    other = flask.Flask(__name__)
    other.before_request(lambda: reply)
    serve(other)
    with pytest.raises(Unreachable, match="not as an allocator"):
        Client().nodes()
