"""A gateway on loopback in front of a real Prometheus, for the answers that Prometheus itself never gives."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import requests


@dataclass
class Query:
    form: dict[str, str]
    headers: dict[str, str]  # names in lower case
    upstream: str

    @property
    def text(self):
        return self.form["query"]

    @property
    def is_for_readings(self):
        return "promalloc_" in self.text

    def forward(self):
        """Sends the query to Prometheus, and returns the status and the parsed reply."""
        with requests.Session() as http:
            http.trust_env = False
            reply = http.post(f"{self.upstream}/api/v1/query", data=self.form, timeout=30)
        return reply.status_code, reply.json()


class Proxy(ThreadingHTTPServer):
    """`answer` takes a Query, and gives a status and either bytes or something to send as JSON."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = upstream
        self.answer = Query.forward
        self.queries = []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        query = Query(
            form, {name.lower(): value for name, value in self.headers.items()}, self.server.upstream
        )
        self.server.queries.append(query)
        status, reply = self.server.answer(query)
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_proxy(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def error(status, message):
    return status, {"status": "error", "errorType": "execution", "error": message}


def with_series(change):
    """Returns an answer in which `change` has rewritten the list of series."""

    def answer(query):
        status, reply = query.forward()
        reply["data"]["result"] = change(reply["data"]["result"])
        return status, reply

    return answer


def with_values(text, prefix=""):
    """Returns an answer in which each metric whose name starts with `prefix` has this value."""

    def change(result):
        for series in result:
            if series["metric"].get("__name__", "").startswith(prefix):
                for point in series.get("values") or [series["value"]]:
                    point[1] = text
        return result

    return with_series(change)
