"""A user's own Prometheus, through a real `promalloc serve`."""

import base64
import socket
from contextlib import contextmanager

import pytest
import trustme

from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient
from promalloc.telemetry.source import TelemetryError
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.ports import free_port
from tests.support.prometheus import PASSWORD, USER
from tests.support.waiting import wait_until
from tests.telemetry.nodes import scraped
from tests.telemetry.proxy import error
from tests.telemetry.reader import rules_for

TOKEN, NEW_TOKEN, TENANT = "first-t0ken", "second-t0ken", "tenant-k3y"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Behind TLS, basic auth and a path prefix."""
    options = {"basic_auth": True, "tls": True, "route_prefix": "/metrics/eu"}
    with scraped(tmp_path_factory.mktemp("guarded"), {"promalloc": [node("a", 1)]}, **options) as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with scraped(tmp_path_factory.mktemp("plain"), {"promalloc": [node("a", 1)]}) as server:
        yield server


@contextmanager
def serving(directory, url, secrets=(), **flags):
    """Checks at the end that no secret was logged or served."""
    arguments = [f"--prometheus-{name.replace('_', '-')}={value}" for name, value in flags.items()]
    with Allocator(
        directory, f"--prometheus={url}", *arguments, rules=rules_for(stale_after="3s")
    ) as allocator:
        yield allocator
        replies = [allocator.call("GET", path) for path in ("/-/ready", "/nodes", "/cluster", "/metrics")]
        shown = allocator.log + allocator.ask(cpus=1, dry_run=True).text + "".join(r.text for r in replies)
    assert [secret for secret in secrets if secret in shown] == []


def wait_for_cause(allocator, cause):
    def names_it():
        reply = allocator.call("GET", "/-/ready")
        return reply.status_code == 503 and cause in reply.json()["detail"]

    try:
        wait_until(names_it)
    except AssertionError:
        pytest.fail(f"/-/ready never named {cause!r}: {allocator.call('GET', '/-/ready').text}")


def wait_for_grant(allocator):
    wait_until(lambda: allocator.ask(gpus=1, dry_run=True).ok, what="a request to fit")


def test_each_wrong_file_is_named_and_is_mended_without_a_restart(guarded, tmp_path):
    password, ca = tmp_path / "password", tmp_path / "ca.pem"
    password.write_text("wrong-passw0rd\n")
    ca.write_text("no certificate")
    flags = {"user": USER, "password_file": password, "ca_file": ca}
    with serving(tmp_path, guarded.url, ["wrong-passw0rd", PASSWORD], **flags) as allocator:
        wait_for_cause(allocator, f"{ca} holds no certificate")
        ca.unlink()
        wait_for_cause(allocator, f"{ca} cannot be read")
        trustme.CA().cert_pem.write_to_path(ca)
        wait_for_cause(allocator, "certificate that is not trusted")
        ca.write_bytes(guarded.ca_file.read_bytes())
        wait_for_cause(allocator, "401, unauthorised")
        password.write_text(f"{PASSWORD}\n")
        wait_for_grant(allocator)


def test_a_password_in_the_url_works_and_is_never_shown(guarded, tmp_path):
    url = guarded.url.replace("//", f"//{USER}:{PASSWORD}@")
    with serving(tmp_path, f"{url}/", [PASSWORD], ca_file=guarded.ca_file) as allocator:
        wait_for_grant(allocator)
        assert guarded.url in allocator.log


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda url: url.removesuffix("/metrics/eu"), "404: check the URL's scheme and path prefix"),
        (lambda url: url.replace("https:", "http:"), "is it an https URL?"),
        (lambda _: f"http://{USER}:{PASSWORD}@127.0.0.1:{free_port()}", "connection refused"),
    ],
    ids=["no prefix", "no TLS", "nothing listens"],
)
def test_a_wrong_url_is_named(guarded, tmp_path, wrong, cause):
    url = wrong(guarded.url.replace("//", f"//{USER}:{PASSWORD}@"))
    with serving(tmp_path, url, [PASSWORD], ca_file=guarded.ca_file) as allocator:
        wait_for_cause(allocator, cause)


def test_a_token_rotates_and_headers_are_sent(proxy, tmp_path):
    token = tmp_path / "token"
    token.write_text(f"{TOKEN}\n")
    demanded = {"authorization": f"Bearer {TOKEN}", "x-scope-orgid": TENANT}
    proxy.answer = lambda query: (
        query.forward() if demanded.items() <= query.headers.items() else (401, b"no")
    )
    flags = {"token_file": token, "header": f"X-Scope-OrgID: {TENANT}"}
    with serving(tmp_path, proxy.url, [TOKEN, NEW_TOKEN, TENANT], **flags) as allocator:
        wait_for_grant(allocator)

        demanded["authorization"] = f"Bearer {NEW_TOKEN}"
        wait_for_cause(allocator, "unauthorised")
        assert allocator.ask(gpus=1).json()["code"] == "telemetry_stale"
        assert "unauthorised" in allocator.cli("doctor").stdout
        token.unlink()
        wait_for_cause(allocator, f"{token} cannot be read")
        token.write_text(f"{TOKEN}\n{NEW_TOKEN}\n")
        wait_for_cause(allocator, "the secret alone, on one line")
        token.write_text(NEW_TOKEN)
        wait_for_grant(allocator)

        proxy.answer = lambda query: error(500, f"no such tenant: {query.headers}")
        wait_for_cause(allocator, "no such tenant")


def failure(access, **options):
    with pytest.raises(TelemetryError) as caught:
        PrometheusClient(access).query("up", **options)
    return str(caught.value)


def test_credentials_that_a_gateway_repeats_are_hidden_in_every_form(proxy):
    encoded = base64.b64encode(f"{USER}:{TOKEN}".encode()).decode()
    proxy.answer = lambda _: error(500, f"bad {encoded},\nkey_{TENANT} or {TOKEN}")
    access = PrometheusAccess(
        proxy.url.replace("//", f"//{USER}:{TOKEN}@"), headers={"X-Key": f"ApiKey {TENANT}"}
    )
    assert failure(access) == f"Prometheus at {proxy.url} answered 500: bad ***, key_*** or ***"


@pytest.mark.parametrize(("is_local", "encoding"), [(True, "identity"), (False, "gzip")])
def test_only_a_remote_server_is_asked_to_compress(proxy, monkeypatch, is_local, encoding):
    if not is_local:
        monkeypatch.setattr("promalloc.telemetry.prometheus_api.is_loopback", lambda _: False)
    assert list(PrometheusClient(PrometheusAccess(proxy.url)).query("up"))
    assert proxy.queries[-1].headers["accept-encoding"] == encoding


def test_https_to_a_plain_server_is_named(prometheus):
    assert "is it an http URL?" in failure(PrometheusAccess(prometheus.url.replace("http:", "https:")))


def test_a_server_that_hangs_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "does not answer in time" in failure(PrometheusAccess(url), timeout=0.2)
