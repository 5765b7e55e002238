"""Implements the `promalloc-exporter` command: serving metrics, `withdraw`, `rejoin` and --clear-fault."""

import errno
import ipaddress
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

from promalloc_exporter import names
from promalloc_exporter.access import ScrapeAuthorizer, TokenError
from promalloc_exporter.announcer import Announcer
from promalloc_exporter.collectors.gpu import GpuCollector
from promalloc_exporter.collectors.node import NodeCollector
from promalloc_exporter.collectors.ports import PortsCollector
from promalloc_exporter.collectors.resident import ResidentCollector
from promalloc_exporter.collectors.resources import CpuCollector, DiskCollector, MemoryCollector
from promalloc_exporter.collectors.usage import UsageCollector
from promalloc_exporter.gpu.driver import NvmlDriver
from promalloc_exporter.gpu.health import FaultTracker, NoSuchGpuError, clear_faults
from promalloc_exporter.gpu.state_file import DamagedStateError, GpuStateFile
from promalloc_exporter.host.cgroup import Cgroup
from promalloc_exporter.host.programs import ProgramList
from promalloc_exporter.options import PROGRAM, ExporterOptions, parse_options
from promalloc_exporter.scraper import Collector, Scraper
from promalloc_exporter.server import MetricsServer
from promalloc_exporter.tls import CertificateError, client_context, server_context
from promalloc_exporter.withdrawal import Withdrawal

log = logging.getLogger(__name__)

# Without scrapes, the exporter scrapes itself this often, to save faults and keep the CPU average current.
MAX_IDLE_SECONDS = 45.0
FINAL_SCRAPE_BUDGET = 1.5
GPU_WATCH_INTERVAL = 1.0
RELEASE_TIMEOUT = 10.0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    options = parse_options(arguments)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if options.clear_fault is not None:
        return _clear_faults(GpuStateFile(options.state_dir), options.clear_fault)
    if options.action:
        return _withdraw_or_rejoin(options)
    return _serve(options)


def _withdraw_or_rejoin(options: ExporterOptions) -> int:
    withdrawal = Withdrawal(options.state_dir)
    try:
        if not options.offline and not withdrawal.exporter_running.is_set():
            return _fail(
                f"no exporter runs with the state directory {withdrawal.directory}, so nothing was changed; "
                "run as the exporter's user, with its --state-dir, or add --offline if it is stopped"
            )
        if options.action == "withdraw":
            withdrawal.withdraw(options.reason or "")
            message = "Withdrawn: this machine gets no new work. Running jobs are not stopped."
            message += _wait_for_gpu_release(withdrawal)
        else:
            message = "Back in service." if withdrawal.rejoin() else "This machine was not withdrawn."
    except OSError as error:
        hint = "remove it by hand" if error.errno == errno.EISDIR else "run as the exporter's user"
        return _fail(f"cannot change {withdrawal.path}: {error.strerror}; {hint}")
    print(message)
    if options.offline:
        print(f"This affects only an exporter that uses the state directory {withdrawal.directory}.")
    return 0


def _wait_for_gpu_release(withdrawal: Withdrawal) -> str:
    """Waits for the running exporter to close the GPUs, and returns a line that says whether it did.

    The operator's next command may be a GPU reset, which fails while any program has the GPU open.
    """
    if not withdrawal.gpus_open.is_set():
        return ""
    deadline = time.monotonic() + RELEASE_TIMEOUT
    while withdrawal.gpus_open.is_set():
        if time.monotonic() > deadline:
            return "\nThe exporter could not close the GPUs in time. Stop it before you reset a GPU."
        time.sleep(0.05)
    return "\nThe exporter has closed the GPUs. Those with no job can be reset, or partitioned with MIG."


def _clear_faults(state_file: GpuStateFile, target: str) -> int:
    try:
        cleared = clear_faults(state_file, target)
    except FileNotFoundError:
        return _fail(
            f"no GPUs are recorded in {state_file.directory}; run as the exporter's user or give --state-dir"
        )
    except OSError as error:
        return _fail(f"cannot change {state_file.path}: {error.strerror}; run as the exporter's user")
    except DamagedStateError as error:
        return _fail(f"{error}; delete it to clear every fault")
    except NoSuchGpuError as error:
        return _fail(str(error))
    for uuid, faults in cleared.items():
        print(f"{uuid}: cleared {', '.join(faults)}")
    if not cleared:
        print("No fault to clear.")
    return 0


def _serve(options: ExporterOptions) -> int:
    if options.mdns and not find_spec("zeroconf"):
        return _fail(
            "--mdns needs zeroconf; install the exporter with its extra: pip install './exporter[mdns]'"
        )
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.put(received))

    withdrawal = Withdrawal(options.state_dir)
    fault_tracker = FaultTracker(GpuStateFile(options.state_dir), options.fault_xids, options.node)
    gpus = GpuCollector(
        NvmlDriver(), fault_tracker, withdrawal, ProgramList([*names.HELPER_PROGRAMS, *options.helpers])
    )
    scraper = Scraper(_collectors(options, withdrawal, gpus))
    authorizer = ScrapeAuthorizer(options.allow, options.scrape_token_file)
    try:
        # The token and CA files are read at each use. Reading them here reports a mistake at start-up.
        authorizer.required_token()
        if options.ca_file:
            client_context(options.ca_file)
        server = MetricsServer(
            *options.listen, scraper, authorizer, server_context(options.tls_cert, options.tls_key)
        )
    except (CertificateError, TokenError) as error:
        return _fail(str(error))
    except OSError as error:
        hint = (
            "stop the program that uses the port, or choose another with --listen HOST:PORT"
            if error.errno == errno.EADDRINUSE
            else "give --listen an address of this machine and a port above 1023"
        )
        return _fail(f"cannot listen on {_endpoint(*options.listen)}: {error.strerror or error}; {hint}")

    host, port = server.socket.getsockname()[:2]
    if options.mdns and ipaddress.ip_address(host).is_loopback:
        return _fail(
            f"--mdns cannot advertise {host}, which the LAN cannot reach; give --listen another address"
        )

    scraper.scrape()  # subscribes to Xid errors at once, because the driver does not replay earlier ones
    threading.Thread(target=server.serve_forever, args=(None,), name="http", daemon=True).start()
    threading.Thread(target=_watch_gpus, args=(gpus, scraper), name="gpu-watch", daemon=True).start()
    scheme = "https" if options.tls_cert else "http"
    log.info("serving node %s on %s://%s/metrics", options.node, scheme, _endpoint(host, port))
    if options.announce:
        Announcer(options.announce, options.node, host, port, options.token_file, options.ca_file).start()
    with _advertising(options, host, port):
        _scrape_while_idle(scraper, until=signals)
        scraper.scrape(FINAL_SCRAPE_BUDGET)  # saves the Xids raised since the last scrape
    log.info("stopped")
    # An ordinary exit runs the NVIDIA library's own clean-up, which may wait for a hung call.
    os._exit(0)


def _advertising(options: ExporterOptions, host: str, port: int) -> AbstractContextManager[None]:
    if not options.mdns:
        return nullcontext()
    from promalloc_exporter.mdns import advertising

    return advertising(options.node, options.address, host, port)


def _scrape_while_idle(scraper: Scraper, until: queue.SimpleQueue[int]) -> None:
    """Scrapes whenever nobody else has for MAX_IDLE_SECONDS. Returns once a signal is put in `until`."""
    while True:
        try:
            until.get(timeout=max(0.0, MAX_IDLE_SECONDS - scraper.idle_seconds))
            return
        except queue.Empty:
            if scraper.idle_seconds >= MAX_IDLE_SECONDS:
                scraper.scrape()


def _watch_gpus(gpus: GpuCollector, scraper: Scraper) -> None:
    """Scrapes as soon as there is an Xid error to save, a withdrawal or a rejoin."""
    while True:
        time.sleep(GPU_WATCH_INTERVAL)
        if gpus.needs_scrape():
            scraper.scrape()


def _collectors(options: ExporterOptions, withdrawal: Withdrawal, gpus: GpuCollector) -> list[Collector]:
    cgroup = Cgroup() if options.limits == "host" else Cgroup.find(own=options.limits == "cgroup")
    return [
        NodeCollector(options.node, options.address, options.listen[0], dict(options.labels), withdrawal),
        CpuCollector(cgroup),
        MemoryCollector(cgroup),
        DiskCollector(options.disk),
        ResidentCollector(options.resident),
        PortsCollector(),
        gpus,
        UsageCollector(),
    ]


def _endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _fail(message: str) -> int:
    print(f"{PROGRAM}: {message}", file=sys.stderr)
    return 1
