"""The HTTP side: /metrics and /-/healthy."""

import contextlib
import gzip
import socket
import socketserver
import ssl
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from promalloc_exporter.readings import CONTENT_TYPE
from promalloc_exporter.scraper import LONGEST_BUDGET, Scraper

MAX_CONNECTIONS = 64
SHORTEST_BUDGET = 0.1


def budget_for(scrape_timeout: str | None) -> float:
    """Half of the scraper's own timeout, which leaves the rest for a queue and the network."""
    try:
        seconds = float(scrape_timeout or "")
    except ValueError:
        return LONGEST_BUDGET
    return min(LONGEST_BUDGET, max(SHORTEST_BUDGET, seconds / 2)) if seconds > 0 else LONGEST_BUDGET


# Not HTTPServer, which looks its own name up in DNS as it binds.
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, scraper: Scraper, tls: ssl.SSLContext | None = None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.scraper = scraper
        self._tls = tls
        self._connections = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self._tls:  # the first read shakes hands, in the connection's own thread and under its timeout
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.acquire()
        try:
            super().process_request(request, client_address)
        except RuntimeError:  # no thread was started, so none will release
            self._connections.release()
            raise

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._connections.release()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 5

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                budget = budget_for(self.headers["X-Prometheus-Scrape-Timeout-Seconds"])
                self._reply(HTTPStatus.OK, self.server.scraper.scrape(budget), CONTENT_TYPE)
            case "/" | "/-/healthy":
                self._reply(HTTPStatus.OK, b"promalloc-exporter is running. See /metrics.\n")
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"Not found. See /metrics.\n")

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every scrape would bury the faults."""
