"""One client's connection: its requests go to the Flask app, in order."""

import logging
import math
import socket
import ssl
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any
from wsgiref.handlers import format_date_time
from wsgiref.types import WSGIApplication, WSGIEnvironment

from promalloc.http_server.huddle import Huddle
from promalloc.http_server.reader import RequestReader
from promalloc.web.failures import as_problem
from promalloc.web.problems import Problem

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 120.0  # for a client to send a whole request, or to take a reply
_TLS_HANDSHAKE = b"\x16"
_date = lru_cache(maxsize=1)(format_date_time)


class Connection(threading.Thread):
    """The socket blocks with no timeout, which saves a system call at each step: see `deadline`."""

    def __init__(
        self,
        app: WSGIApplication,
        client: socket.socket,
        peer: Any,
        tls: ssl.SSLContext | None,
        huddle: Huddle,
    ) -> None:
        super().__init__(name="http-connection", daemon=True)
        self._app, self._socket, self._peer, self._tls = app, client, peer, tls
        self._huddle = huddle
        self._socket_lock = threading.Lock()  # a closed socket's number may be another's by now
        self._takes_more = True
        self.deadline = time.monotonic() + TIMEOUT_SECONDS
        """When to hang up on the client. Infinite while it is the client that waits."""

    def hang_up(self) -> None:
        self._shut(socket.SHUT_RDWR)

    def take_no_more(self) -> None:
        self._takes_more = False
        self._shut(socket.SHUT_RD)

    def run(self) -> None:
        try:
            with suppress(OSError):  # the client left, or failed the handshake
                self._socket.setblocking(True)
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                try:
                    self._serve()
                except Problem as problem:
                    self._refuse(problem)
        finally:
            with self._socket_lock:
                self._socket.close()

    def _serve(self) -> None:
        if self._tls:
            self._shake_hands(self._tls)
        host, port = self._socket.getsockname()[:2]
        shared = {
            "SERVER_NAME": host,
            "SERVER_PORT": str(port),
            "REMOTE_ADDR": self._peer[0],
            "REMOTE_PORT": str(self._peer[1]),
            "wsgi.url_scheme": "https" if self._tls else "http",
        }
        for request in RequestReader(self._socket):
            self._huddle.follow()
            self._takes_more &= request.keep_alive
            self._answer(self._app, request.environ() | shared)
            if not self._takes_more:
                return

    def _shake_hands(self, tls: ssl.SSLContext) -> None:
        if self._socket.recv(1, socket.MSG_PEEK) not in (_TLS_HANDSHAKE, b""):
            raise Problem("invalid_request", "This port takes TLS: use https:// in the address.")
        with self._socket_lock:
            self._socket = tls.wrap_socket(self._socket, server_side=True, do_handshake_on_connect=False)
        self._socket.do_handshake()

    def _answer(self, app: WSGIApplication, environ: WSGIEnvironment) -> None:
        self.deadline = math.inf
        started: list[Any] = []

        def start_response(status: str, headers: list[tuple[str, str]], exc_info: object = None) -> Any:
            started[:] = status, headers

        chunks: Iterable[bytes] = ()
        try:
            try:
                chunks = app(environ, start_response)
                reply = self._reply(b"".join(chunks), *started)
            except Exception as error:
                log.exception("%s %r failed", environ["REQUEST_METHOD"], environ["PATH_INFO"])
                raise as_problem(error) from None
            finally:
                self.deadline = time.monotonic() + TIMEOUT_SECONDS
            self._socket.sendall(reply)
        finally:
            _close(chunks)

    def _reply(self, body: bytes, status: str, headers: list[tuple[str, str]]) -> bytes:
        lines = [f"HTTP/1.1 {status}", "Server: promalloc", f"Date: {_date(int(time.time()))}"]
        lines += [f"{name}: {value}" for name, value in headers]
        if not status.startswith(("204", "304")) and "Content-Length" not in dict(headers):
            lines.append(f"Content-Length: {len(body)}")
        if not self._takes_more:
            lines.append("Connection: close")
        return "\r\n".join([*lines, "", ""]).encode("latin-1") + body

    def _refuse(self, problem: Problem) -> None:
        self._takes_more = False
        response = problem.response()
        self._socket.sendall(self._reply(response.get_data(), response.status, list(response.headers)))
        # Closing with input unread would reset the connection, and the sender would never see why.
        self._socket.shutdown(socket.SHUT_WR)
        while self._socket.recv(64 * 1024):
            pass

    def _shut(self, how: int) -> None:
        with self._socket_lock, suppress(OSError):
            socket.socket.shutdown(self._socket, how)  # SSLSocket's own would drop TLS under a sender


def _close(chunks: Iterable[bytes]) -> None:
    """Runs the work that the app left for after its reply."""
    try:
        if hasattr(chunks, "close"):
            chunks.close()
    except Exception:
        log.exception("The work after a reply failed")
