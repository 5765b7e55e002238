"""Serves any number of simulated nodes on one loopback port, each under its own path."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from promalloc.site.demo.simulated import SimulatedNode


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    nodes: dict[str, SimulatedNode]

    def handle_error(self, request: object, client_address: object) -> None:
        """A scraper that hangs up is no fault."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        node = self.server.nodes.get(self.path)
        if node is None or not node.up:
            self.send_error(503 if node else 404)
            return
        body = node.exposition().encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes are not worth a line each."""


@contextmanager
def simulated_exporters(nodes: Sequence[SimulatedNode]) -> Iterator[list[str]]:
    """Yields each node's address as HOST:PORT/PATH. Changes to a node show in its next scrape."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.nodes = {f"/{number}/metrics": node for number, node in enumerate(nodes)}
        threading.Thread(target=server.serve_forever, args=(0.1,), name="demo", daemon=True).start()
        try:
            yield [f"127.0.0.1:{server.server_port}/{number}" for number in range(len(nodes))]
        finally:
            server.shutdown()
