"""Runs one allocator: the service and its HTTP server, in one process."""

import gc
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from promalloc.rules.file import RulesFile
from promalloc.service.clock import SteadyClock
from promalloc.service.service import Service
from promalloc.store.store import Store
from promalloc.telemetry.direct import DirectSource
from promalloc.telemetry.prometheus import PrometheusSource
from promalloc.telemetry.prometheus_api import PrometheusAccess, PrometheusClient
from promalloc.telemetry.source import Source
from promalloc.web.app import create_app
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.http_server import TlsFiles, serving


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


@contextmanager
def allocator(
    listener: socket.socket,
    store: Store,
    rules: RulesFile,
    telemetry: PrometheusAccess | Sequence[str],
    access: AccessControl | None = None,
    tls: TlsFiles | None = None,
    scrape_token_file: Path | None = None,
) -> Iterator[Service]:
    """Runs an allocator until the block ends. `telemetry` is a Prometheus, or the exporters' addresses."""
    # A request releases the GIL at each I/O. By default it would then wait 5 ms for any busy thread.
    sys.setswitchinterval(0.001)
    # A large cluster is millions of objects without cycles. Pause the collector while they are loaded,
    # then exempt them from it.
    gc.set_threshold(0)
    clock, known = SteadyClock(), {spec.instance for spec, _ in store.inventory()}
    source: Source
    if isinstance(telemetry, PrometheusAccess):
        source = PrometheusSource(PrometheusClient(telemetry), clock, known)
    else:
        source = DirectSource(
            telemetry, clock, known, lambda: service.newcomers.accepted_targets(), scrape_token_file
        )
    with ExitStack() as stack:
        service: Service = stack.enter_context(closing(Service(store, rules, source, clock)))
        gc.freeze()
        gc.set_threshold(50_000)
        stack.enter_context(service.running())
        stack.enter_context(serving(create_app(service, access), listener, tls))
        yield service
