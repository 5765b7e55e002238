"""One allocator process: the service behind a threaded HTTP server."""

import gc
import ipaddress
import logging
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import msgspec
from flask import Flask
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask

from promalloc.rules.file import RulesFile
from promalloc.service.clock import SteadyClock
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.telemetry.connection import Access, Connection
from promalloc.telemetry.direct import DirectSource
from promalloc.telemetry.prometheus import PrometheusSource
from promalloc.telemetry.source import Source
from promalloc.web.app import create_app
from promalloc.web.failures import too_large
from promalloc.web.problems import MEDIA_TYPE, Problem

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("There is no authentication: anyone who can reach %s can take and end leases", host)
    return listener


@contextmanager
def allocator(
    listener: socket.socket, store: Store, rules: RulesFile, telemetry: Access | Sequence[str]
) -> Iterator[Service]:
    """Serves until the block ends. `telemetry` is a Prometheus, or the exporters' addresses."""
    # A request gives up the interpreter at each I/O, and would wait 5 ms for a refresh to give it back.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(50_000)  # a fleet is millions of objects, with no cycles to find
    clock, known = SteadyClock(), {spec.instance for spec, _ in store.inventory()}
    source: Source
    if isinstance(telemetry, Access):
        source = PrometheusSource(Connection(telemetry), clock, known)
    else:
        source = DirectSource(telemetry, clock, known, store.accepted_targets)
    with ExitStack() as stack:
        stack.enter_context(closing(store))
        service = Service(store, rules, source, clock)
        stack.enter_context(service.running())
        stack.enter_context(serving(create_app(service), listener))
        yield service


@contextmanager
def serving(app: Flask, listener: socket.socket) -> Iterator[None]:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # a burst of requests is nothing to warn of
    sockets: dict[Any, Any] = {}
    server: Any = create_server(
        app,
        map=sockets,
        sockets=[listener],
        threads=8,
        connection_limit=900,  # under the usual limit of 1,024 open files
        asyncore_use_poll=True,
        max_request_body_size=8 * 1024 * 1024,  # below this a body is read, so its sender sees the 413
        max_request_header_size=32 * 1024,
        ident="promalloc",
    )
    server.channel_class = _Channel
    thread = threading.Thread(target=server.run, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown(timeout=3)
        server.trigger.pull_trigger(lambda: wasyncore.close_all(sockets))
        thread.join(3)


class _ProblemTask(ErrorTask):
    """Answers what never reaches Flask, such as broken HTTP, with problem JSON too."""

    def execute(self) -> None:
        error = self.request.error  # type: ignore[attr-defined]
        problem = {413: too_large(), 500: Problem("internal_error", "The allocator failed.")}.get(error.code)
        problem = problem or Problem("invalid_request", f"The HTTP request was refused: {error.reason}.")
        body = msgspec.json.encode(problem.body)
        self.status = f"{problem.body['status']} {problem.body['title']}"
        self.response_headers = [("Content-Type", MEDIA_TYPE), ("Connection", "close")]
        self.close_on_finish = True
        self.content_length = len(body)
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _ProblemTask
