"""Serves /metrics and /-/healthy over HTTP or HTTPS."""

import contextlib
import gzip
import socket
import socketserver
import ssl
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from promalloc_exporter.access import ScrapeAuthorizer
from promalloc_exporter.scraper import CONTENT_TYPE, MAX_BUDGET, Scraper

MAX_CONNECTIONS = 64
MAX_REFUSED_CONNECTIONS = 8
MIN_BUDGET = 0.1


def scrape_budget(scrape_timeout: str | None) -> float:
    """Returns the seconds that the collectors get, from the scrape timeout that Prometheus sends.

    They get half of it, which leaves the rest for waiting behind another scrape and for the network.
    """
    try:
        seconds = float(scrape_timeout or "")
    except ValueError:
        return MAX_BUDGET
    return min(MAX_BUDGET, max(MIN_BUDGET, seconds / 2)) if seconds > 0 else MAX_BUDGET


class MetricsServer(socketserver.TCPServer):
    """Answers each connection in a thread of its own, up to MAX_CONNECTIONS at once.

    It does not derive from HTTPServer, which looks up its own name in DNS when it binds.
    """

    allow_reuse_address = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(
        self,
        host: str,
        port: int,
        scraper: Scraper,
        authorizer: ScrapeAuthorizer,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.scraper = scraper
        self.authorizer = authorizer
        self._tls = tls
        self._connections = threading.Semaphore(MAX_CONNECTIONS)
        self._refused_connections = threading.Semaphore(MAX_REFUSED_CONNECTIONS)
        super().__init__((host, port), _MetricsHandler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self._tls:  # the handshake is left to the connection's own thread, where a timeout applies
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def process_request(self, request: Any, client_address: Any) -> None:
        allowed = self.authorizer.allows_address(client_address[0])
        # Refused callers have a few connections of their own, so they cannot keep Prometheus waiting.
        semaphore = self._connections if allowed else self._refused_connections
        if not semaphore.acquire(blocking=allowed):
            self.shutdown_request(request)
            return
        handler = _MetricsHandler if allowed else _ForbiddenHandler
        try:
            arguments = (handler, request, client_address, semaphore)
            threading.Thread(target=self._handle_connection, args=arguments, daemon=True).start()
        except RuntimeError:  # the thread that would release the semaphore did not start
            semaphore.release()
            raise

    def _handle_connection(
        self,
        handler: type["_MetricsHandler"],
        request: Any,
        client_address: Any,
        semaphore: threading.Semaphore,
    ) -> None:
        try:
            handler(request, client_address, self)
        finally:
            self.shutdown_request(request)
            semaphore.release()


class _MetricsHandler(BaseHTTPRequestHandler):
    server: MetricsServer
    timeout = 5

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics" if not self.server.authorizer.allows_authorization(
                self.headers.get("Authorization", "")
            ):
                self._reply(
                    HTTPStatus.UNAUTHORIZED, b"Send the token from --scrape-token-file as a bearer token.\n"
                )
            case "/metrics":
                budget = scrape_budget(self.headers["X-Prometheus-Scrape-Timeout-Seconds"])
                self._reply(HTTPStatus.OK, self.server.scraper.scrape(budget), CONTENT_TYPE)
            case "/" | "/-/healthy":
                self._reply(HTTPStatus.OK, b"promalloc-exporter is running. See /metrics.\n")
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"Not found. See /metrics.\n")

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        if status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, because a line for every scrape would bury the messages about faults."""


class _ForbiddenHandler(_MetricsHandler):
    """Answers a caller whose address is not allowed."""

    def do_GET(self) -> None:
        self._reply(
            HTTPStatus.FORBIDDEN, b"This address is not allowed. Start the exporter with --allow to add it.\n"
        )
