"""Tests the checks of a scraper's address and token, and TLS in both directions."""

import ssl
from contextlib import closing
from http.client import HTTPSConnection

import pytest

from promalloc_exporter import names
from promalloc_exporter.cli import main
from tests.support.namespaces import run_isolated
from tests.support.waiting import wait_until
from tests.web.auth.guarded import write_certificates


def test_only_private_addresses_local_subnets_and_allowed_subnets_get_metrics():
    run_isolated("tests.exporter.public_network")


def test_a_scrape_needs_the_token_which_can_be_replaced(start_exporter, tmp_path):
    file = tmp_path / "scrape.token"
    file.write_bytes(b"\xef\xbb\xbffirst-secret\r\n\r\n")
    exporter = start_exporter(None, "--scrape-token-file", str(file))

    def status(header):
        response, body = exporter.get("/metrics", {"Authorization": header} if header else {})
        assert (names.NODE_INFO.encode() in body) == (response.status == 200)
        return response.status

    assert [status("Bearer first-secret"), status("bearer first-secret")] == [200, 200]
    assert {status(each) for each in (None, "Bearer", "Bearer first", "Basic first-secret", "Bearer é")} == {
        401
    }
    assert exporter.get("/-/healthy")[0].status == 200
    file.write_text("second-secret")
    assert [status("Bearer first-secret"), status("Bearer second-secret")] == [401, 200]
    file.write_text("")
    assert [status(None), status("Bearer ")] == [401, 401]
    file.unlink()
    assert status("Bearer second-secret") == 401
    assert "-secret" not in exporter.log and "Traceback" not in exporter.log


def test_one_pem_file_can_serve_as_certificate_key_and_ca(start_exporter, tmp_path):
    tls, bundle = write_certificates(tmp_path), tmp_path / "node.pem"
    bundle.write_bytes(b"".join(path.read_bytes() for path in (tls.key, tls.cert, tls.ca)))
    server = start_exporter(None, "--tls-cert", str(bundle), "--tls-key", str(bundle))
    trust = ssl.create_default_context(cafile=tls.ca)
    with closing(HTTPSConnection("127.0.0.1", server.port, context=trust, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        assert connection.getresponse().status == 200

    # The first exporter is not an allocator, so an HTTP error from it shows that the handshake worked.
    caller = start_exporter(None, "--announce", f"https://{server.target}", "--ca-file", str(bundle))
    wait_until(lambda: "cannot announce" in caller.log)
    assert "HTTP 501" in caller.log


@pytest.mark.parametrize(
    ("flag", "content", "hint"),
    [
        ("--scrape-token-file", None, "No such file"),
        ("--scrape-token-file", "\n", "is empty"),
        ("--scrape-token-file", "two secrets", "a token and no more"),
        ("--ca-file", None, "No such file"),
        ("--ca-file", "text", "no certificate"),
    ],
)
def test_an_unusable_token_or_tls_file_fails_at_start_up(tmp_path, capsys, monkeypatch, flag, content, hint):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    file = tmp_path / "file"
    if content is not None:
        file.write_text(content)
    flags = ["--listen", "127.0.0.1:0", "--state-dir", str(tmp_path), "--announce", "https://127.0.0.1:1"]
    assert main([*flags, flag, str(file)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(file) in line and hint in line and "secrets" not in line
