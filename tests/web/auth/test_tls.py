"""Real processes that speak TLS and tokens to each other, under a private CA."""

import re
import socket
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path

import pytest
import requests
from cryptography.hazmat.primitives import serialization

from promalloc import Client, server
from promalloc.cli.option_types import exporter_addresses
from promalloc.web.http_server import TlsFiles
from promalloc_exporter import names
from promalloc_exporter.announcer import Announcer
from promalloc_exporter.options import parse_allocator_url
from promalloc_exporter.tls import CertificateError
from tests.cli.up import running_up
from tests.support.allocator import Allocator
from tests.support.exporter import running_exporter
from tests.support.prometheus import Prometheus
from tests.support.waiting import wait_until
from tests.web.auth.guarded import promalloc, write_certificates, write_tokens


@pytest.fixture
def tls(tmp_path):
    return write_certificates(tmp_path)


@pytest.fixture
def allocator_url(guarded, tls):
    listener = server.listen("127.0.0.1", 0)
    with server.serving(guarded.app, listener, TlsFiles(tls.cert, tls.key)):
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"


def test_an_exporter_announces_and_is_scraped_over_https(guarded, tls, allocator_url, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    token_file = tmp_path / "node.token"
    token_file.write_text(f"\ufeff{guarded.secrets['node']}\r\n", encoding="utf-8")
    flags = ["--node", "new", "--announce", allocator_url, "--token-file", str(token_file), *tls.flags]
    with running_exporter("dgx-h100", *flags) as exporter:
        wait_until(lambda: "pending" in exporter.log)
        assert [each["address"] for each in guarded.cluster.get("/newcomers")["newcomers"]] == [
            exporter.target
        ]

        address = ("127.0.0.1", exporter.port)
        trust = ssl.create_default_context(cafile=tls.ca)
        with socket.create_connection(address) as stalled, socket.create_connection(address) as plain:
            stalled.sendall(b"\x16\x03\x01")
            plain.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            with closing(HTTPSConnection(*address, context=trust, timeout=30)) as link:
                link.request("GET", "/-/healthy")
                assert link.getresponse().status == 200
            with pytest.raises(BlockingIOError):  # it has not yet been given up on
                stalled.recv(1, socket.MSG_DONTWAIT)

        job = {
            "job_name": "promalloc",
            "scheme": "https",
            "tls_config": {"ca_file": str(tls.ca)},
            "static_configs": [{"targets": [exporter.target]}],
        }
        with Prometheus(tmp_path / "prometheus", config={"scrape_configs": [job]}) as prometheus:
            assert prometheus.wait_for(names.NODE_INFO, 60)[0].labels["node"] == "new"
        assert "Traceback" not in exporter.log and "pma_" not in exporter.log


def test_an_announcer_says_what_it_lacks_and_never_logs_a_token(
    guarded, tls, allocator_url, monkeypatch, caplog
):
    caplog.set_level("INFO", "promalloc_exporter")
    rounds = Announcer(parse_allocator_url(allocator_url), "new", "127.0.0.1", 1).rounds()
    node = guarded.secrets["node"]
    steps = [
        ({"PROMALLOC_TOKEN": node}, "certificate verify failed"),
        ({"PROMALLOC_TOKEN": "", "SSL_CERT_FILE": str(tls.ca)}, "--token-file or PROMALLOC_TOKEN"),
        ({"PROMALLOC_TOKEN": f"{node}\n{node}"}, "a token and no more"),
        ({"PROMALLOC_TOKEN": guarded.secrets["viewer"]}, "needs the role node"),
        ({"PROMALLOC_TOKEN": node}, "pending"),
    ]
    for variables, news in steps:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        next(rounds)
        assert news in caplog.messages[-1]
    assert "pma_" not in caplog.text


@pytest.mark.parametrize("prometheus", [True, False], ids=["with Prometheus", "without"])
def test_up_with_tokens_and_tls_grants_and_shows_nothing_to_others(tls, tmp_path, monkeypatch, prometheus):
    secrets = write_tokens(tmp_path / "tokens")
    for variable in ("SSL_CERT_FILE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(tls.ca))
    monkeypatch.setenv("PROMALLOC_TOKEN", secrets["owner"])
    flags = ["--tokens", "tokens", *tls.flags]
    with running_up(tmp_path, *flags, prometheus=prometheus) as up, requests.Session() as http:
        http.trust_env = False
        assert up.shown("Allocator").startswith("https://")
        assert up.try_request()["user"] == "ann"
        assert [each["team"] for each in Client(up.shown("Allocator")).leases()] == ["vision"]
        assert http.get(up.shown("Exporter"), timeout=30).status_code == 401
        if prometheus:
            query = f'{up.shown("Prometheus")}/api/v1/query?query=up{{job="promalloc-allocator"}}==1'
            assert http.get(query, timeout=30).status_code == 401
            user, file = re.search(r"the user (\w+), with the password in (.*)", up.output).groups()
            http.auth = user, Path(file).read_text()
            wait_until(lambda: http.get(query, timeout=30).json()["data"]["result"])

        promalloc("tokens", "revoke", "ann", "--tokens", tmp_path / "tokens")
        wait_until(lambda: up.try_request().get("code") == "unauthenticated")
        assert "pma_" not in up.output and "Traceback" not in up.output


def test_serve_scrapes_and_probes_an_exporter_that_asks_for_a_token(tls, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    (tmp_path / "scrape.token").write_text("only-for-scrapes\n")
    token = ["--scrape-token-file", str(tmp_path / "scrape.token")]
    with (
        running_exporter("dgx-h100", "--address", "127.0.0.1", *token, *tls.flags) as exporter,
        Allocator(tmp_path, "--scrape", f"https://{exporter.target}", *token) as allocator,
    ):
        allocator.wait_for_nodes(1)
        assert allocator.grant(gpus=1)["state"] == "active"
        assert "only-for-scrapes" not in exporter.log + allocator.log and "Traceback" not in exporter.log


def test_bad_certificate_files_are_explained(tls, tmp_path):
    locked = tmp_path / "locked.pem"
    key = serialization.load_pem_private_key(tls.key.read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"phrase")
    locked.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    for pair, hint in (
        ((tls.cert, None), "together"),
        ((tls.key, tls.cert), "PEM"),
        ((tls.ca, tls.key), "its own private key"),
        ((tls.cert, tmp_path / "missing"), "No such file"),
        ((tls.cert, locked), "passphrase"),
    ):
        with pytest.raises(CertificateError, match=hint):
            TlsFiles.checked(*pair)


def test_a_key_that_the_server_cannot_use_is_explained(tmp_path):
    both = tmp_path / "both.pem"
    request = "req -x509 -nodes -subj /CN=a -newkey ec -pkeyopt ec_paramgen_curve:P-521"
    subprocess.run(["openssl", *request.split(), "-keyout", both, "-out", both], check=True)
    with pytest.raises(CertificateError, match="ECDSA on P-256"):
        TlsFiles.checked(both, both)


def test_scrape_keeps_https():
    assert exporter_addresses(("https://a/metrics, http://b:1",)) == ["https://a:10835", "b:1"]
