"""Tests --announce against a fake allocator."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler
from itertools import islice
from socketserver import TCPServer

import pytest

from promalloc_exporter import names
from promalloc_exporter.announcer import Announcer
from promalloc_exporter.options import parse_allocator_url, parse_options
from tests.support.ports import free_port
from tests.support.waiting import wait_until

FULL = (429, {"code": "rate_limited", "detail": "100 are waiting"})


def reply_with(state):
    return 200, {"address": "127.0.0.1:10835", "node": "ws-1", "state": state}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.client_address[0], self.path, self.headers["Content-Type"], body))
        status, reply = self.server.replies.pop(0)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def allocator():
    with TCPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.replies = [], []
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def delays(url, count, listen_host="127.0.0.1"):
    return list(islice(Announcer(parse_allocator_url(url), "ws-1", listen_host, 10835).rounds(), count))


def test_the_exporter_announces_its_real_port_and_ignores_proxy_settings(
    start_exporter, allocator, monkeypatch
):
    for variable in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{free_port()}")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    allocator.replies = [reply_with("pending")]
    exporter = start_exporter(None, "--node", 'é "1"', "--announce", f"{allocator.url}/prefix/")
    wait_until(lambda: "pending" in exporter.log)
    body = {"node": 'é "1"', "port": exporter.port}
    assert allocator.calls == [("127.0.0.1", "/prefix/announce", "application/json", body)]
    assert exporter.scrape().value(names.NODE_INFO) == 1
    assert exporter.stop() == 0


def test_the_announcer_backs_off_repeats_and_logs_only_changes(allocator, caplog):
    caplog.set_level(logging.INFO)
    allocator.replies = [*[FULL] * 8, *map(reply_with, ["pending", "pending", "accepted", "rejected"]), FULL]
    assert delays(allocator.url, 13) == [1, 2, 4, 8, 16, 32, 60, 60, 60, 60, 60, 60, 1]
    words = ["list is full", "pending", "accepted", "rejected", "list is full"]
    assert all(word in line for word, line in zip(words, caplog.messages, strict=True))


def test_the_announcer_calls_from_the_listening_address(allocator):
    allocator.replies = [reply_with("pending")]
    delays(allocator.url, 1, listen_host="127.0.0.7")
    assert allocator.calls[0][0] == "127.0.0.7"


@pytest.mark.parametrize(
    ("reply", "hint"),
    [
        ((307, b""), "redirects are not followed"),
        ((200, b"<html>\xff"), "check --announce"),
        ((200, b"[" * 5000), "check --announce"),
        ((200, {"address": None, "state": []}), "check --announce"),
        ((400, {"code": "invalid_request", "detail": "two\nlines\x1b[0m"}), "invalid_request: two lines"),
    ],
    ids=["redirect", "page", "nested", "other JSON", "problem"],
)
def test_an_error_reply_is_logged_in_one_line_and_retried(allocator, caplog, reply, hint):
    allocator.replies = [reply] * 2
    assert delays(allocator.url, 2) == [1, 2]
    (line,) = caplog.messages
    assert hint in line and line.isprintable()
    assert [path for _, path, *_ in allocator.calls] == ["/announce"] * 2


def test_an_allocator_that_is_down_is_logged_once(caplog):
    assert delays(f"127.0.0.1:{free_port()}", 3) == [1, 2, 4]
    (line,) = caplog.messages
    assert "refused" in line


def test_a_password_in_the_url_is_refused_and_not_shown(capsys):
    with pytest.raises(SystemExit):
        parse_options(["--announce", "http://ann:hunter2@127.0.0.1:10836"])
    error = capsys.readouterr().err
    assert "password" in error and "hunter2" not in error
