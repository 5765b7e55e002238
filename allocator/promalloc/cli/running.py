"""Runs `serve` and `up`: starts each part in order, waits for a signal, and stops them in reverse."""

import json
import logging
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.resources import files
from pathlib import Path

import click

from promalloc import server
from promalloc.cli.guard import GuardOptions
from promalloc.client.transport import DEFAULT_URL
from promalloc.model.addresses import local_address
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.token import Role
from promalloc.model.units import GIB, MIB, MILLI, counted
from promalloc.rules.document import RulesError
from promalloc.rules.file import RulesFile, problem_lines
from promalloc.scheduler.outcome import Placement
from promalloc.service.loops import Loop, LoopThreads
from promalloc.service.service import Service
from promalloc.site import programs
from promalloc.site.certificates import Validity
from promalloc.site.credentials import new_secret
from promalloc.site.demo import mixed_fleet, simulated_exporters
from promalloc.site.demo_jobs import DemoJobs
from promalloc.site.layout import WEB_USER
from promalloc.site.programs import Child, ChildFailed
from promalloc.store.backends.opening import shown
from promalloc.store.errors import StoreError
from promalloc.store.private_files import make_private_folder
from promalloc.store.store import Store
from promalloc.telemetry.prometheus_api import PrometheusAccess
from promalloc.web.auth.keyring import Keyring
from promalloc.web.connections import prepare_process_limits
from promalloc.web.schemas.lease_request import AllocateBody

log = logging.getLogger("promalloc")
_FIRST_READING_TIMEOUT = 45
_CERTIFICATE_CHECK_SECONDS = 24 * 3600
_HOW_TO_RENEW = (
    "Renew it, and restart the allocator. If `promalloc init` made it, run that again: "
    "it checks the nodes' certificate too, and says what to do"
)
# `up` suggests the first of these that fits. They ask for no cores, as a small machine may have none free.
_REQUESTS_TO_TRY = (Request(gpus=MILLI), Request(memory=GIB), Request(memory=256 * MIB))


def run_serve(
    listen: tuple[str, int],
    rules_path: Path | None,
    db: str | None,
    telemetry: PrometheusAccess | Sequence[str],
    scrape_token_file: Path | None,
    mdns: bool,
    guard: GuardOptions,
) -> None:
    with _until_stopped() as stack:
        rules, listener = _open_rules(rules_path), stack.enter_context(_listen(*listen))
        access, tls = guard.open(listen[0], listener)
        url = _url(listener, tls is not None)
        store, path = _open_store(db or str(_private_state_directory() / "leases.db"))
        service = stack.enter_context(
            server.allocator(listener, store, rules, telemetry, access, tls, scrape_token_file)
        )
        if mdns:
            from promalloc.telemetry.mdns import browsing

            stack.enter_context(browsing(service.newcomers.overhear))
        log.info("Serving on %s, with rules from %s and leases in %s", url, rules.path, path)
        _supervise([], guard.tls_cert)


def run_up(
    listen: tuple[str, int], rules_path: Path | None, db: str | None, demo: int | None, guard: GuardOptions
) -> None:
    with _until_stopped() as stack:
        rules, listener = _open_rules(rules_path), stack.enter_context(_listen(*listen))
        access, tls = guard.open(listen[0], listener)
        url, children = _url(listener, tls is not None), []
        # Only the `up` on the default address gives its programs the default ports, so two cannot collide.
        default_ports = _url(listener, False) == DEFAULT_URL
        log.setLevel(logging.ERROR)  # hide the warnings that Prometheus has no data yet
        if demo:
            home = directory = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="promalloc-demo-"))
            )
        else:
            home = _private_state_directory()
            directory = home / f"up-{listener.getsockname()[1]}"
        store, path = _open_store(db or str(home / "leases.db"))
        make_private_folder(directory)
        secrets = None if access.keyring is None else _local_secrets(directory, access.keyring)
        if demo:
            targets = stack.enter_context(simulated_exporters(nodes := mixed_fleet(demo)))
            click.echo(f"Nodes       {demo}, SIMULATED: none of this hardware is real")
        else:
            children.append(stack.enter_context(programs.exporter(directory, default_ports, secrets)))
            targets = [children[0].address]
            click.echo(f"Exporter    http://{targets[0]}/metrics")
        telemetry: PrometheusAccess | list[str] = targets
        if program := shutil.which("prometheus"):
            prometheus = programs.prometheus(
                program, directory, targets, default_ports, listener, secrets, tls is not None
            )
            children.append(stack.enter_context(prometheus))
            telemetry = PrometheusAccess(f"http://{children[-1].address}")
            click.echo(f"Prometheus  {telemetry.url}")
            if secrets:
                telemetry = PrometheusAccess(telemetry.url, WEB_USER, secrets.web_password_file)
                click.echo(
                    f"            for the user {WEB_USER}, with the password in {secrets.web_password_file}"
                )
        else:
            click.echo("Prometheus  not on the PATH, so the allocator does the scraping (--scrape)")
        token_file = secrets.scrape_token_file if secrets else None
        service = stack.enter_context(
            server.allocator(listener, store, rules, telemetry, access, tls, token_file)
        )
        click.echo(f"Allocator   {url}\nRules       {rules.path}\nLeases      {path}")
        _wait_for_readings(service, len(targets), children)
        if demo:
            (jobs := DemoJobs(service, nodes)).submit()
            stack.callback(LoopThreads([Loop("demo jobs", jobs.follow, 1)]).stop)
        _print_first_steps(service, url, access.keyring is not None)
        log.setLevel(logging.INFO)
        _supervise(children, guard.tls_cert)


def _local_secrets(directory: Path, keyring: Keyring) -> programs.Secrets:
    """Makes the secrets with which the programs of one run of `up` call each other."""
    return programs.Secrets(
        keyring.add_temporary(Role.VIEWER, "prometheus"),
        programs.write_secret(directory / "scrape.token", new_secret()),
        programs.write_secret(directory / "web.password", new_secret()),
    )


@contextmanager
def _until_stopped() -> Iterator[ExitStack]:
    """Sets up logging and signals, and yields a stack that is unwound on SIGINT, SIGTERM or an error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Each grant logs a line, so skip collecting what the format does not show (see Python's logging HOWTO).
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    log.setLevel(logging.INFO)
    prepare_process_limits()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            yield stack
    except (ChildFailed, StoreError, OSError) as error:
        raise click.ClickException(str(error)) from None


def _supervise(children: list[Child], certificate: Path | None) -> None:
    """Blocks until a child process fails, and warns once a day if the certificate expires soon."""
    validity, next_check = None, time.monotonic()
    if certificate:
        with suppress(OSError, ValueError):  # the server accepted it, so only the warning is lost
            validity = Validity.read(certificate)
    while True:
        if validity and time.monotonic() >= next_check:
            next_check += _CERTIFICATE_CHECK_SECONDS
            if warning := validity.warning():
                log.warning("%s. %s", warning, _HOW_TO_RENEW)
        time.sleep(0.5)
        for each in children:
            each.check()


def _wait_for_readings(service: Service, nodes: int, children: list[Child]) -> None:
    click.echo("\nWaiting for the first readings...")
    deadline = time.monotonic() + _FIRST_READING_TIMEOUT
    while time.monotonic() < deadline:
        if (
            sum(count for state, count in service.status.totals().nodes.items() if state > NodeState.STALE)
            >= nodes
        ):
            return
        for each in children:
            each.check()
        time.sleep(0.1)
    click.echo(f"Still waiting: {service.status.telemetry_problem() or 'see `promalloc nodes`'}")


def _print_first_steps(service: Service, url: str, needs_token: bool) -> None:
    """Prints what is ready, and a request that would be granted now."""
    totals = service.status.totals()
    fitting = (each for each in _REQUESTS_TO_TRY if isinstance(service.allocator.dry_run(each), Placement))
    body = json.dumps(AllocateBody.render(next(fitting, _REQUESTS_TO_TRY[-1])))
    ready, gpus = counted(totals.nodes[NodeState.READY], "node"), counted(sum(totals.gpus.values()), "GPU")
    click.echo(f"Ready: {ready}, {gpus}. Ctrl-C stops it. In another terminal, try:\n")
    token = ' -H "Authorization: Bearer $PROMALLOC_TOKEN"' if needs_token else ""
    click.echo(f"  curl -s {url}/allocate{token} -H 'Content-Type: application/json' -d '{body}'")
    click.echo(f"  {_own_command()} nodes{'' if url == DEFAULT_URL else f' --url {url}'}\n")
    click.echo(f"Or open the status page: {url}/\n")


def _own_command() -> str:
    """Returns the command that runs promalloc, with its full path if it is not on the PATH."""
    script = Path(sys.executable).with_name("promalloc")
    return "promalloc" if shutil.which("promalloc") else shlex.quote(str(script))


def _open_rules(path: Path | None) -> RulesFile:
    path = path or Path(str(files("promalloc_data") / "rules" / "default.yaml"))
    try:
        return RulesFile(path)
    except RulesError as error:
        raise click.ClickException(
            "\n".join(["the rules are not valid:", *problem_lines(path, error.problems)])
        ) from None


def _open_store(location: str) -> tuple[Store, str]:
    try:
        return Store(location), shown(location)
    except StoreError as error:
        raise click.ClickException(f"cannot use the lease database {shown(location)}: {error}") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        return server.listen(host, port)
    except (OSError, TypeError) as error:
        raise click.ClickException(
            f"cannot listen on {host}:{port}: {error}. Choose another address with --listen"
        ) from None


def _url(listener: socket.socket, tls: bool) -> str:
    return f"{'https' if tls else 'http'}://{local_address(*listener.getsockname()[:2])}"


def _private_state_directory() -> Path:
    make_private_folder(directory := state_directory())
    return directory


def state_directory() -> Path:
    """Returns where leases are kept by default. It does not depend on the working directory."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "promalloc"
