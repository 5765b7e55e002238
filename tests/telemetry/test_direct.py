"""`--scrape`: the allocator reads the exporters itself."""

import threading
from contextlib import ExitStack

import pytest
import trustme

from promalloc.site.demo import simulated_exporters
from promalloc.telemetry import direct
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.exporter import running_exporter
from tests.support.ports import free_port
from tests.support.waiting import wait_until
from tests.telemetry.nodes import MINIMAL, TextNode
from tests.telemetry.raw_server import OK, SLOW_OR_LARGE, raw_server, sends
from tests.telemetry.reader import rules_for

BAD_EXPORTERS = {
    **SLOW_OR_LARGE,
    "not HTTP": (sends(b"SSH-2.0-server\r\n"), "connection failed"),
    "500": (sends(b"HTTP/1.0 500 Broken\r\n\r\n"), "answered 500"),
    "web page": (sends(OK + b"\r\n<html>Welcome</html>"), "is it a promalloc exporter?"),
    "binary": (sends(OK + b"\r\n\xff\xfe\x00"), "does not serve the Prometheus text format"),
    "bad number": (
        sends(OK + b"\r\npromalloc_cpu_cores many\n"),
        "does not serve the Prometheus text format",
    ),
    "cut short": (sends(OK + b"Content-Length: 9999\r\n\r\n" + MINIMAL.encode()), "broke off"),
    "403": (sends(b"HTTP/1.0 403 Forbidden\r\n\r\n"), "start the exporter with --allow"),
    "one byte too many": (sends(OK + b"\r\n" + b"#" * (direct.MAX_BYTES + 1)), "more than 8MiB"),
}


def unexplained(reader, causes):
    reasons = {name: each["reason"] for name, each in reader.nodes().items()}
    return [address for address, cause in causes.items() if cause not in reasons.get(address, "")]


def test_bad_exporters_each_get_their_reason_and_hold_up_no_other(make_reader, monkeypatch):
    monkeypatch.setattr(direct, "TIMEOUT", 1)
    with ExitStack() as stack:
        causes = {stack.enter_context(raw_server(how)): cause for how, cause in BAD_EXPORTERS.values()}
        causes[f"127.0.0.1:{free_port()}"] = "connection refused"
        good = stack.enter_context(simulated_exporters([TextNode(MINIMAL)]))
        reader = make_reader([*causes, *good])
        reader.until(lambda: not unexplained(reader, causes))
        reader.until_states(plain="ready", **dict.fromkeys(causes, "provisioning"))
    assert reader.dry_run(gpus=1)["head"]["node"] == "plain"


def test_an_https_exporter_is_read_only_if_its_certificate_is_trusted(make_reader, tmp_path, monkeypatch):
    authority, ca_file = trustme.CA(), tmp_path / "ca.pem"
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    serves = sends(OK + b"\r\n" + MINIMAL.encode())
    with (
        raw_server(serves, authority.issue_cert("127.0.0.1")) as good,
        raw_server(serves, authority.issue_cert("other.example")) as misnamed,
        raw_server(serves, trustme.CA().issue_cert("127.0.0.1")) as unknown,
        raw_server(serves) as no_tls,
        simulated_exporters([node("b")]) as plain,
    ):
        reader = make_reader([*(f"https://{each}" for each in (good, misnamed, unknown, no_tls)), *plain])
        reader.until(lambda: not unexplained(reader, {good: f"SSL_CERT_FILE is wrong: {ca_file} cannot be"}))
        authority.cert_pem.write_to_path(ca_file)
        causes = dict.fromkeys(
            (misnamed, unknown), "not trusted for that name: give its CA with the variable"
        )
        causes[no_tls] = "fails the TLS handshake"
        reader.until(lambda: not unexplained(reader, causes))
        reader.until_states(plain="ready", b="ready", **dict.fromkeys(causes, "provisioning"))


def test_the_scrape_token_is_read_each_round_and_follows_no_redirect(make_reader, tmp_path, caplog):
    token_file, elsewhere = tmp_path / "scrape.token", []

    def guarded(client):
        allowed = b"\r\nAuthorization: Bearer right-token\r\n" in client.request
        client.send(OK + b"\r\n" + MINIMAL.encode() if allowed else b"HTTP/1.0 401 Unauthorized\r\n\r\n")

    with (
        raw_server(guarded) as exporter,
        raw_server(elsewhere.append) as other,
        raw_server(sends(f"HTTP/1.0 302 Found\r\nLocation: http://{other}/\r\n\r\n".encode())) as redirects,
    ):
        without = make_reader([exporter])
        without.until(lambda: not unexplained(without, {exporter: "that token with --scrape-token-file"}))
        reader = make_reader([exporter, redirects], token_file=token_file)
        reader.until(lambda: f"{token_file} cannot be read" in reader.readiness()["detail"])
        token_file.write_text("wrong-token\n")
        causes = {exporter: "--scrape-token-file must hold", redirects: "answered 302"}
        reader.until(lambda: not unexplained(reader, causes))
        assert "wrong-token" not in f"{reader.nodes()}{reader.readiness()}{caplog.text}"
        token_file.write_bytes("\ufeffright-token\r\n".encode())
        reader.until(lambda: reader.states().get("plain") == "ready")
    assert elsewhere == []


def test_an_exporter_that_dies_is_down_and_then_flapping(make_reader):
    machine = node("a", 1)
    with simulated_exporters([machine, node("b")]) as addresses:
        reader = make_reader(addresses, rules_for(steady_for="30s"))
        reader.until_states(a="ready", b="ready")
        machine.up = False
        reader.until_states(a="down", b="ready")
        assert reader.dry_run(gpus=1)["code"] == "busy"
        machine.up = True
        reader.until_states(a="flapping", b="ready")
    reader.skew += 31
    assert reader.dry_run(gpus=1)["head"]["node"] == "a"


def test_a_known_node_whose_first_scrape_is_slow_is_stale_and_not_down(make_reader):
    may_answer = threading.Event()
    may_answer.set()

    def when_allowed(client):
        may_answer.wait(30)
        client.send(OK + b"\r\n" + MINIMAL.encode())

    with raw_server(when_allowed) as slow, simulated_exporters([node("quick")]) as quick:
        reader = make_reader([slow, *quick], rules_for(steady_for="1h"))
        reader.until_states(plain="ready", quick="ready")
        may_answer.clear()
        reader.restart()
        reader.until(lambda: reader.states()["quick"] == "ready")
        waiting = reader.nodes()["plain"]
        may_answer.set()
        assert (waiting["state"], waiting["reason"]) == ("stale", "its first scrape has not ended yet")
        reader.until_states(plain="ready", quick="ready")


@pytest.mark.parametrize(("missing", "fits"), [("", False), (", missing: 0", True)])
def test_a_signal_has_only_its_missing_value_and_readiness_says_why(make_reader, missing, fits):
    rules = f"signals: {{flaps: {{query: up{missing}}}}}\n"
    rules += "rules: [{name: steady, require: {signal.flaps: {max: 0}}}]"
    with simulated_exporters([node("a")]) as addresses:
        reader = make_reader(addresses, rules_for(more=rules))
        reader.until_states(a="ready")
    assert ("members" in reader.dry_run(cpus=1)) == fits
    assert reader.readiness()["warnings"] == ["signal flaps: PromQL needs --prometheus"]


def test_serve_grants_from_a_real_exporter_with_no_prometheus(tmp_path):
    with (
        running_exporter("dgx-h100", "--node=dgx-1") as exporter,
        Allocator(tmp_path, "--scrape", exporter.target, rules=rules_for()) as allocator,
    ):
        (member,) = wait_until(lambda: allocator.ask(gpus=6).json().get("members"))
        assert [gpu["uuid"] for gpu in member["gpus"]] == [exporter.uuid(index) for index in range(2, 8)]
