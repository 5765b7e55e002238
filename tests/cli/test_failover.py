"""Several allocators on one database, and what stands between them and the client."""

import json
import socket
import threading
import time
from contextlib import ExitStack, closing

import flask
import pytest
import trustme

from promalloc import Client, Refused, Unreachable, server
from promalloc.client import transport
from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.web.app import create_app
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.auth.keyring import Keyring
from promalloc.web.errors import HttpProblem
from promalloc.web.http_server import TlsFiles, serving
from tests.cli.connections import hang_up
from tests.support.ports import free_port
from tests.support.waiting import wait_until


@pytest.fixture
def allocator(cluster):
    """Starts another allocator on the cluster's database."""
    with ExitStack() as stack:

        def start(access_control=None, tls=None):
            store, rules = Store(cluster.database), RulesFile(cluster.rules_file)
            service = stack.enter_context(closing(Service(store, rules, cluster, lambda: cluster.now)))
            service.refresher.refresh()
            app, listener = create_app(service, access_control), server.listen("127.0.0.1", 0)
            app.url = f"http{'s' if tls else ''}://127.0.0.1:{listener.getsockname()[1]}"
            app.keys = []
            app.before_request(lambda: app.keys.append(flask.request.headers.get("Idempotency-Key")))
            stack.enter_context(serving(app, listener, tls))
            return app

        yield start


@pytest.fixture
def hung():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def dead():
    return f"127.0.0.1:{free_port()}"


def failing(app, code, retry_after=None, times=99):
    @app.before_request
    def fail():
        if len(app.keys) <= times:
            raise HttpProblem(code, "Not now.", retry_after)

    return app


def test_commands_take_several_urls(allocator, run, monkeypatch):
    urls = f" {dead()} , {allocator().url}/,"
    assert "gpu-1" in run("nodes", "--url", urls).stdout
    monkeypatch.setenv("PROMALLOC_URL", urls)
    assert "gpu-1" in run("nodes").stdout


@pytest.mark.parametrize("code", ["store_unavailable", "telemetry_stale"])
def test_the_client_stays_with_the_allocator_that_works(allocator, hung, code):
    sick, well = failing(allocator(), code), allocator()
    client = Client([dead(), hung, sick.url, well.url], timeout=1)
    assert [client.allocate(gpus=1)["state"] for _ in range(2)] == ["active"] * 2
    assert (len(sick.keys), len(well.keys), client.urls[0]) == (1, 2, well.url)


@pytest.mark.parametrize("damage", ["hang up", "cut short", "bad gateway"])
def test_a_reply_lost_after_the_commit_makes_no_second_grant(cluster, allocator, damage):
    first, second = allocator(), allocator()

    @first.after_request
    def lose(response):
        if damage == "hang up":
            hang_up()
        response.set_data(response.get_data()[:50])
        return flask.Response("<html>", 502) if damage == "bad gateway" else response

    lease = Client([first.url, second.url]).allocate(gpus=1)
    assert first.keys == second.keys != []
    assert [each["lease"] for each in cluster.get("/leases")["leases"]] == [lease["lease"]]


def test_a_refusal_is_not_taken_to_the_next(allocator):
    first, second = allocator(), allocator()
    with pytest.raises(Refused, match="never_fits"):
        Client([first.url, second.url]).allocate(gpus=5)
    assert second.keys == []


def test_when_all_fail_the_error_says_the_most_that_is_known(allocator):
    with pytest.raises(Refused, match="store_unavailable"):
        Client([dead(), failing(allocator(), "store_unavailable").url]).nodes()
    one, other = dead(), dead()
    with pytest.raises(Unreachable, match=f"at http://{one} or http://{other}:"):
        Client(f"me:secret@{one},{other}").nodes()


@pytest.mark.parametrize("bad", ["ftp://127.0.0.1", "127.0.0.1:port", "http://[::1", "http://a..b"])
def test_a_mistyped_spare_url_is_found_before_it_is_needed(allocator, run, bad):
    assert "URL is not valid" in run("nodes", "--url", f"{allocator().url},{bad}", status=1).stderr


def test_a_short_rate_limit_is_waited_out(allocator):
    app, started = failing(allocator(), "rate_limited", 1, times=1), time.monotonic()
    assert Client(app.url).allocate(gpus=1)["state"] == "active"
    assert time.monotonic() - started >= 1 and app.keys == app.keys[:1] * 2


@pytest.mark.parametrize(("code", "retry_after"), [("rate_limited", 60), ("queue_full", None)])
def test_a_long_one_is_not(allocator, code, retry_after):
    app = failing(allocator(), code, retry_after)
    with pytest.raises(Refused, match=code):
        Client(app.url).allocate(gpus=1)
    assert len(app.keys) == 1


def test_renewal_moves_on_from_an_allocator_that_hangs(cluster, allocator):
    first, second, over = allocator(), allocator(), threading.Event()

    @first.before_request
    def hang():
        if flask.request.path.endswith("/renew"):
            over.wait(200)

    with Client([first.url, second.url], timeout=200).lease(gpus=1, ttl="1s") as held:
        cluster.now += 10
        try:
            wait_until(lambda: cluster.service.store.lease(held.id).expires_at > cluster.now)
        finally:
            over.set()


def test_the_doctor_finds_the_allocator_that_failover_hides(allocator, run):
    silent = dead()
    report = run("doctor", "--json", "--url", f"{allocator().url},{silent}", status=1).stdout
    [finding] = json.loads(report)["findings"]
    assert finding["code"] == "allocator_unreachable" and silent in finding["detail"]


@pytest.fixture
def private_ca(monkeypatch, tmp_path):
    """Returns a server's TLS settings, and the file of the CA that signed its certificate."""
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    return TlsFiles(pem, pem), tmp_path / "ca.pem"


@pytest.mark.parametrize("variable", ["PROMALLOC_CA_FILE", "SSL_CERT_FILE"])
def test_a_private_ca_is_trusted_through_a_variable(
    allocator, private_ca, run, monkeypatch, tmp_path, variable
):
    url, file = allocator(tls=private_ca[0]).url, tmp_path / "mine.pem"
    monkeypatch.setattr(transport, "_ROUND_DELAYS", (0,))

    def failure(url=url):
        return run("nodes", "--url", url, status=1).stderr

    assert "is not trusted (unable to get local issuer certificate): set PROMALLOC_CA_FILE" in failure()
    monkeypatch.setenv(variable, str(file))
    assert f"{variable} names {file}, which cannot be read" in failure()
    file.write_text("text")
    assert "holds no certificate" in failure()
    trustme.CA().cert_pem.write_to_path(file)
    assert f"not signed by a CA in {file}" in failure()
    file.write_bytes(private_ca[1].read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert "gpu-1" in run("nodes", "--url", url).stdout
    assert "a name or address that the certificate has" in failure(url.replace("127.0.0.1", "localhost"))


def test_the_ca_file_argument_wins_and_makes_https_the_default(allocator, private_ca, monkeypatch, tmp_path):
    address = allocator(tls=private_ca[0]).url.removeprefix("https://")
    monkeypatch.setenv("PROMALLOC_CA_FILE", str(tmp_path / "absent"))
    monkeypatch.chdir(tmp_path)
    client = Client(address, ca_file="ca.pem")
    monkeypatch.chdir("/")
    assert len(client.nodes()) == 2


def test_the_wrong_scheme_is_answered_with_the_right_url(allocator, private_ca, run):
    secure, plain = allocator(tls=private_ca[0]).url, allocator().url
    assert f"use {secure} as" in run("nodes", "--url", secure.replace("https", "http"), status=1).stderr
    assert f"use {plain} as" in run("nodes", "--url", plain.replace("http", "https"), status=1).stderr


def test_proxy_variables_and_netrc_leave_the_token_alone(allocator, monkeypatch, tmp_path):
    real, proxy, sent = allocator(), allocator(), []
    real.before_request(lambda: sent.append(flask.request.headers.get("Authorization")))
    (tmp_path / "netrc").write_text("default login me password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    Client(real.url, "abc").nodes()
    assert (sent, proxy.keys) == (["Bearer abc"], [])


@pytest.fixture
def token_for(allocator, run, tmp_path, monkeypatch):
    """Points the commands at an allocator that needs tokens."""

    def make(*arguments):
        return run("tokens", "create", *arguments, "--tokens", tmp_path / "tokens").stdout.strip()

    make("first")
    monkeypatch.setenv("PROMALLOC_URL", allocator(AccessControl(Keyring(tmp_path / "tokens"))).url)
    return make


@pytest.mark.parametrize("token", ["", "s3cret"])
def test_a_401_says_how_to_give_a_token(token_for, run, monkeypatch, token):
    monkeypatch.setenv("PROMALLOC_TOKEN", token)
    for command in (["nodes"], ["doctor"], ["usage"], ["run", "--gpus", "1", "--", "true"]):
        shown = run(*command, status=1).output
        assert "PROMALLOC_TOKEN" in shown and "s3cret" not in shown
    with pytest.raises(Refused, match="PROMALLOC_TOKEN"):
        Client().nodes()


@pytest.mark.parametrize("role", ["user", "admin"])
def test_the_token_names_the_holder_and_not_the_login(token_for, role):
    lease = Client(token=token_for("ada", "--team", "red", "--role", role)).allocate(gpus=1)
    assert (lease["user"], lease["team"]) == ("ada", "red")


def test_the_doctor_blames_no_rule_for_a_viewer(token_for, run, monkeypatch):
    monkeypatch.setenv("PROMALLOC_TOKEN", token_for("ada", "--role", "viewer"))
    [finding] = json.loads(run("doctor", "--json").stdout)["findings"]
    assert (finding["severity"], finding["code"]) == ("note", "not_all_tried")
