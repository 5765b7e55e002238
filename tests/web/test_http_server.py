"""The HTTP server, with and without TLS, beside clients that stall, overstep or send nonsense."""

import json
import socket
import ssl
import threading
import time
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import flask
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from promalloc import server
from promalloc.web import connections, http_server
from promalloc.web.http_server import MAX_HEAD_BYTES, TlsFiles, serving
from promalloc.web.schemas.parsing import MAX_BODY_BYTES
from tests.support.waiting import wait_until
from tests.web.auth.guarded import write_certificates

GET = b"GET /echo/a HTTP/1.1\r\nHost: here\r\n\r\n"
SLEEP = b"GET /sleep HTTP/1.1\r\n\r\n"
POST = b"POST /echo/a HTTP/1.1\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


class Site:
    def __init__(self, stack, certificates):
        self.stack, self.sleepers, self.wake, self.closed = stack, [], threading.Event(), threading.Event()
        self.scheme, self.client_tls, server_tls = "http", None, None
        if certificates:
            self.scheme, self.client_tls = "https", ssl.create_default_context(cafile=certificates.ca)
            server_tls = TlsFiles.checked(certificates.cert, certificates.key)
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.server = stack.enter_context(ExitStack())
        self.server.enter_context(serving(self.app(), listener, server_tls))
        stack.callback(self.wake.set)

    def app(self):
        app, request = flask.Flask("test"), flask.request

        @app.route("/echo/<path:name>", methods=["GET", "POST"])
        def echo(name):
            seen = {"name": name, "query": request.args, "body": request.get_data(as_text=True)}
            return seen | {"peer": request.remote_addr, "scheme": request.scheme, **request.headers}

        @app.get("/sleep")
        def sleep():
            self.sleepers.append(True)
            return {"woken": self.wake.wait(60)}

        @app.get("/then")
        def then():
            response = flask.jsonify()
            response.call_on_close(lambda: self.wake.wait(60) and self.closed.set())
            return response

        app.add_url_rule("/stream", "stream", lambda: (part for part in ("[1,", "2]")))
        app.add_url_rule("/nothing", "nothing", lambda: ("", 204))
        app.add_url_rule("/broken", "broken", lambda: (str(1 / each) for each in (1, 0)))
        app.add_url_rule("/huge", "huge", lambda: bytes(32 * 1024 * 1024))
        return app

    def send(self, data, raw=False):
        client = socket.create_connection(self.address, timeout=30)
        if self.client_tls and not raw:
            client = self.client_tls.wrap_socket(client, server_hostname="127.0.0.1")
        self.stack.enter_context(client)
        with suppress(ConnectionError, ssl.SSLEOFError):  # the server may refuse before it has read all
            client.sendall(data)
        return client

    def stall(self):
        """Opens four clients that stall: before sending, in the handshake, in the headers and in the body."""
        early = [self.send(b"", raw=True), self.send(b"\x16\x03\x01" if self.client_tls else b"GE", raw=True)]
        return [*early, self.send(GET[:-6]), self.send(POST + b"Content-Length: 9\r\n\r\nabc")]


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def make_site(request, caplog, capfd, monkeypatch, tmp_path):
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.05)
    monkeypatch.setattr(http_server, "STOP_SECONDS", 0.1)
    crashes = []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with ExitStack() as stack:
        yield lambda: Site(stack, request.param and write_certificates(tmp_path))
    assert (crashes, caplog.get_records("call"), capfd.readouterr().err) == ([], [], "")


@pytest.fixture
def site(make_site):
    return make_site()


def reply(client, method="GET"):
    response = HTTPResponse(client, method=method)
    response.begin()
    return response.status, json.loads(response.read() or "null")


def rest(client):
    """Returns everything that arrives until the server closes the connection."""
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while part := client.recv(1 << 20):
            received += part
    return received


def test_the_app_sees_the_request_as_sent_and_the_true_peer(site):
    sent = b"POST /echo/a%20b%2Fc%C3%A9%2541?x=%26 HTTP/1.1\r\nX-Forwarded-For: 10.0.0.1\r\n"
    sent += b"X-Forwarded-Proto: ftp\r\nX-A: 1\r\nx-a: 2 \r\nContent-Length: 2\r\n\r\nhi"
    _, seen = reply(site.send(sent))
    assert (seen["name"], seen["query"], seen["body"]) == ("a b/cé%41", {"x": "&"}, "hi")
    assert (seen["peer"], seen["scheme"], seen["X-A"]) == ("127.0.0.1", site.scheme, "1,2")


def test_one_connection_carries_every_kind_of_reply(site):
    client = site.send(b"HEAD /echo/a HTTP/1.1\r\n\r\n")
    assert reply(client, "HEAD") == (200, None)
    for path, expected in [(b"/stream", (200, [1, 2])), (b"/nothing", (204, None))] * 2:
        client.sendall(b"GET %s HTTP/1.1\r\n\r\n" % path)
        assert reply(client) == expected


@pytest.mark.parametrize("last", [b"HTTP/1.0", b"HTTP/1.1\r\nConnection: close"])
def test_requests_sent_together_are_answered_in_order(site, last):
    answers = rest(site.send(GET + b"GET /echo/b %s\r\n\r\n" % last))
    assert answers.index(b'"name":"a"') < answers.index(b'"name":"b"')


@pytest.mark.parametrize(
    "sent",
    [
        CHUNKED + b"1\r\nh\r\n1\r\ni\r\n0\r\nX-Late: 1\r\n\r\n",
        POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhi",
    ],
    ids=["chunks", "an offer of HTTP/2"],
)
@pytest.mark.parametrize("step", [1, 1000])
def test_a_body_arrives_whole(site, sent, step):
    client = site.send(b"")
    for start in range(0, len(sent), step):
        client.sendall(sent[start : start + step])
    _, seen = reply(client)
    assert seen["body"] == "hi" and "X-Late" not in seen


def test_a_client_that_asks_first_is_told_to_continue(site):
    client = site.send(POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"hi")
    assert reply(client)[1]["body"] == "hi"


def sized(head=100, body=0):
    start = POST + b"Content-Length: %d\r\nX: " % body
    return start.ljust(head - 4, b"x") + b"\r\n\r\n" + b"x" * body


def test_a_request_at_both_limits_is_served(site):
    client = site.send(b"")
    for _ in range(2):
        client.sendall(sized(MAX_HEAD_BYTES - 100, MAX_BODY_BYTES))
        assert len(reply(client)[1]["body"]) == MAX_BODY_BYTES


REFUSED = {
    "a body one byte over": (sized(body=MAX_BODY_BYTES + 1), 413),
    "a body that outlasts the buffers": (sized(body=20_000_000), 413),
    "a huge body announced": (POST + b"Content-Length: 9000000000\r\n\r\n", 413),
    "endless chunks": (CHUNKED + (b"400\r\n" + b"x" * 1024 + b"\r\n") * 100, 413),
    "long headers": (sized(MAX_HEAD_BYTES + 100), 400),
    "a long URL": (b"GET /%s HTTP/1.1\r\n\r\n" % (b"a" * MAX_HEAD_BYTES), 400),
}
MALFORMED = {
    "an endless URL": b"GET /" + b"a" * 100_000,
    "nonsense": b"nonsense\r\n\r\n",
    "two lengths": POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nhi",
    "a bad URL": b"GET http://[ HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("case", REFUSED)
def test_the_sender_of_an_oversized_request_sees_problem_json(site, case):
    sent, status = REFUSED[case]
    answer, problem = reply(site.send(sent))
    assert (answer, problem["code"]) == (status, {400: "invalid_request", 413: "too_large"}[status])


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_http_is_refused_and_the_connection_closed(site, case):
    assert rest(site.send(MALFORMED[case])).startswith(b"HTTP/1.1 4")


@pytest.mark.parametrize(
    "sent",
    [
        CHUNKED + b"0\r\n" + b"A: b\r\n" * 20_000,
        CHUNKED + b"xyz\r\n",
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ],
    ids=["endless trailers", "a bad chunk", "a length and chunks"],
)
def test_no_request_is_read_after_a_body_with_broken_framing(site, sent):
    assert b'"name":"b"' not in rest(site.send(sent + b"GET /echo/b HTTP/1.1\r\n\r\n"))


def test_a_request_whose_body_is_cut_short_does_not_reach_the_app(site):
    site.send(b"GET /sleep HTTP/1.1\r\nContent-Length: 9\r\n\r\nabc").close()
    assert reply(site.send(GET))[0] == 200
    site.server.close()
    assert not site.sleepers


@pytest.mark.parametrize("make_site", [False], indirect=True)
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.integers(0, 90), st.integers(0, 5), st.binary(max_size=5))
def test_no_damaged_request_is_the_servers_failure(site, at, cut, added):
    whole = (
        b"POST /echo/%41?a=b HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
    )
    with site.send(whole[:at] + added + whole[at + cut :]) as client:
        client.shutdown(socket.SHUT_WR)
        assert b"HTTP/1.1 5" not in rest(client)


def test_a_failure_outside_the_apps_handlers_is_problem_json_and_logged(site, caplog):
    assert reply(site.send(b"GET /broken HTTP/1.1\r\n\r\n"))[1]["code"] == "internal_error"
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("make_site", [True], indirect=True)
def test_a_client_without_tls_or_trust_is_turned_away(site):
    assert rest(site.send(GET, raw=True)).startswith(b"\x15\x03")  # a TLS alert
    with pytest.raises(ssl.SSLCertVerificationError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(site.send(b"", raw=True), server_hostname="a")
    assert reply(site.send(GET))[0] == 200


def test_work_left_for_after_the_reply_does_not_delay_it(site):
    assert reply(site.send(b"GET /then HTTP/1.1\r\n\r\n"))[0] == 200
    assert not site.closed.is_set()
    site.wake.set()
    assert site.closed.wait(30)


def test_stalled_clients_and_long_polls_delay_nobody(site):
    for _ in range(10):
        site.stall()
    polls = [site.send(SLEEP) for _ in range(128)]
    wait_until(lambda: len(site.sleepers) == 128)
    assert reply(site.send(GET))[0] == 200
    site.wake.set()
    assert all(reply(poll) == (200, {"woken": True}) for poll in polls)


def test_a_stalled_client_is_dropped_in_time_and_a_long_poll_is_not(make_site, monkeypatch):
    monkeypatch.setattr(connections, "KEEP_ALIVE_SECONDS", 1)
    site = make_site()
    poll, dripping = site.send(SLEEP), site.send(GET[:-4])
    drip_until_dropped(dripping)
    assert b"HTTP" not in rest(site.send(GET[:-6]))
    site.wake.set()
    assert reply(poll)[0] == 200

    monkeypatch.setattr(connections, "REPLY_TIMEOUT_SECONDS", 1)
    deaf = site.send(b"GET /huge HTTP/1.1\r\n\r\n")
    assert deaf.recv(4) == b"HTTP"
    stalled = site.stall()
    drip_until_dropped(site.send(POST + b"Content-Length: 9000\r\n\r\n"))
    assert all(b"HTTP" not in rest(client) for client in stalled)
    drip_until_dropped(site.send(CHUNKED + b"1000\r\n"))
    assert len(rest(deaf)) < 32 * 1024 * 1024


def drip_until_dropped(client):
    with pytest.raises(OSError):
        for _ in range(600):
            client.sendall(b"e")
            time.sleep(0.05)


def test_at_the_limit_the_longest_silent_client_gives_way(make_site, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(connections, "MIN_EVICTION_SECONDS", 0)
    site = make_site()
    older, poll = site.send(GET[:-2]), site.send(SLEEP[:-2])
    time.sleep(0.1)  # the kernel's timestamps are coarse
    poll.sendall(b"\r\n")
    wait_until(lambda: site.sleepers)
    newer = site.send(GET[:-2]), site.send(GET[:-2])
    assert b"HTTP" not in rest(older)
    monkeypatch.setattr(connections, "MIN_EVICTION_SECONDS", 60)
    assert reply(site.send(GET))[0] == 200
    for client in newer:
        client.sendall(b"\r\n")
    site.wake.set()
    assert [reply(client)[0] for client in (*newer, poll)] == [200] * 3


def test_at_the_limit_a_recent_request_does_not_give_way(make_site, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(connections, "MIN_EVICTION_SECONDS", 60)
    site = make_site()
    polls = site.send(SLEEP), site.send(SLEEP)
    wait_until(lambda: len(site.sleepers) == 2)
    time.sleep(4 * connections.SWEEP_SECONDS)
    site.wake.set()
    assert [reply(poll)[0] for poll in polls] == [200, 200]


def test_a_stop_answers_the_request_in_hand_and_frees_the_port(site, monkeypatch):
    monkeypatch.setattr(http_server, "STOP_SECONDS", 60)
    idle, poll = site.send(GET), site.send(SLEEP)
    assert reply(idle)[0] == 200
    wait_until(lambda: site.sleepers)
    stopping = threading.Thread(target=site.server.close)
    stopping.start()
    assert rest(idle) == b""
    site.wake.set()
    assert reply(poll)[0] == 200
    stopping.join(30)
    assert not stopping.is_alive()
    socket.create_server(site.address).close()


def test_a_stop_waits_out_neither_a_long_poll_nor_a_stalled_client(site, monkeypatch):
    monkeypatch.setattr(http_server, "STOP_SECONDS", 0.1)
    stalled, poll = site.stall(), site.send(SLEEP)
    wait_until(lambda: site.sleepers)
    site.server.close()
    assert all(b"HTTP" not in rest(client) for client in (*stalled, poll))


def test_ipv6_is_served():
    listener = server.listen("::1", 0)
    app = flask.Flask("test")
    app.add_url_rule("/", "peer", lambda: [flask.request.remote_addr])
    with serving(app, listener), socket.create_connection(listener.getsockname()[:2], timeout=30) as client:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert reply(client) == (200, ["::1"])
