"""The `run` command, which gets a lease, runs a job on it, and releases it."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable
from math import ceil
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import urlsplit

import click

from promalloc.cli.client_command import reporting_api_errors, url_option, wait_arguments
from promalloc.cli.lease_output import usage_warnings
from promalloc.cli.output import abbreviated
from promalloc.cli.request.options import request_body, request_options
from promalloc.cli.run_lease import RunLease
from promalloc.client import Client, Json
from promalloc.launch.granted_lease import GrantedLease, LaunchError, parse_lease
from promalloc.launch.ray import SERVICE_PORT_COUNT
from promalloc.launch.run.link import RunSettings
from promalloc.launch.run.parts import LAUNCHERS, JobSpec, reserved_reason
from promalloc.launch.run.ssh import SshClient, is_this_machine
from promalloc.launch.run.streams import JobOutput
from promalloc.launch.run.supervisor import Supervisor
from promalloc.launch.run.wrapper import RunTimeouts
from promalloc.model.addresses import is_loopback
from promalloc.model.units import parse_duration, printable, quoted

_RELEASE_TIMEOUT = 15  # seconds, long enough for an allocator to restart
_MIN_LINK_TIMEOUT = 3


class _RunCommand(click.Command):
    """A command that splits its arguments at `--`, which click would drop, to tell FILE from COMMAND."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        command = args[split + 1 :]
        if not command and not set(args) & set(ctx.help_option_names) and not ctx.resilient_parsing:
            raise click.UsageError("Put the command after --, as in: run --gpus 1 -- python train.py", ctx)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def _parse_variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise click.BadParameter("write NAME or NAME=VALUE, with a name of letters, digits and _")
    return name, value if equals else None


def _parse_command(text: str) -> list[str]:
    if words := shlex.split(text):
        return words
    raise click.BadParameter("write a command, such as 'ssh -l alice'")


def _parse_seconds(text: str) -> int:
    return ceil(parse_duration(text))


def _parse_link_timeout(text: str) -> int:
    if (seconds := _parse_seconds(text)) < _MIN_LINK_TIMEOUT:
        raise click.BadParameter(f"must be at least {_MIN_LINK_TIMEOUT}s")
    return seconds


@click.command(cls=_RunCommand)
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@request_options
@click.option(
    "--launcher",
    type=click.Choice(list(LAUNCHERS)),
    help="How to start COMMAND. env runs it on each worker, also for torchrun. ray starts a Ray cluster and "
    "runs it once, as the driver. mpi runs it once per rank. [default: env]",
)
@click.option("--head-command", metavar="TEXT", help="With the env launcher: a shell command for the head.")
@click.option(
    "--env",
    type=_parse_variable,
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable in the job's environment, or copy it from yours. May be repeated.",
)
@click.option(
    "--ssh",
    type=_parse_command,
    default="ssh",
    envvar="PROMALLOC_SSH",
    metavar="COMMAND",
    help="The ssh command, with any options. [default: $PROMALLOC_SSH, or ssh]",
)
@click.option("--always-ssh", is_flag=True, help="Use ssh even for a worker on this machine.")
@click.option(
    "--grace",
    type=_parse_seconds,
    default="30s",
    metavar="TIME",
    help="Time for the job to exit before it is killed. After Ctrl-C there is no limit. [default: 30s]",
)
@click.option(
    "--link-timeout",
    type=_parse_link_timeout,
    default="60s",
    metavar="TIME",
    help="End the job if the connection to a node is silent for this long. [default: 60s]",
)
@url_option
def run(
    request: BinaryIO | None,
    command: list[str],
    launcher: str | None,
    head_command: str | None,
    env: tuple[tuple[str, str | None], ...],
    ssh: list[str],
    always_ssh: bool,
    grace: int,
    link_timeout: int,
    url: str | None,
    wait_timeout: float | None,
    **flags: Any,
) -> None:
    """Get a lease, run COMMAND on its workers, and release it. Exits with the job's status.

    FILE is a request in JSON or YAML. Flags override its fields.
    """
    job = JobSpec(command, head_command, _job_variables(env, launcher or "env"))
    body = _check_request(request_body(request, **flags), launcher, job)
    client, directory, output = Client(url), _working_directory(), JobOutput()
    with (
        reporting_api_errors(),
        _WarningPrinter(output) as warnings,
        wait_arguments(body, wait_timeout) as arguments,
        client.lease(renewed=warnings.show_new, **arguments) as held,
    ):
        try:
            lease = parse_lease(held.reply)
            _check_loopback(lease, client.urls[0])
            parts = LAUNCHERS[launcher or "env"](lease, job)
        except LaunchError as error:
            raise click.ClickException(printable(error)) from None
        _show_grant(lease, output)
        ssh_client, timeouts = SshClient(tuple(ssh), always_ssh), RunTimeouts(grace, link_timeout)
        settings = RunSettings(held.id, ssh_client, timeouts, directory, output, sys.stdin is not None)
        result = Supervisor(parts, settings, RunLease(client, held, output.say)).run()
        held.release(result.is_cleaned_up, retry_for=_RELEASE_TIMEOUT)
    raise SystemExit(result.status)


def _job_variables(given: Iterable[tuple[str, str | None]], launcher: str) -> dict[str, str]:
    """Returns the variables that --env adds to the job, and refuses those that promalloc sets itself."""
    variables = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1")}
    for name, value in given:
        if reason := reserved_reason(name, launcher):
            raise click.UsageError(f"--env cannot set {name}: {reason}.")
        if value is None and name not in os.environ:
            raise click.UsageError(f"--env: {name} is not set here. Export it, or write {name}=VALUE.")
        variables[name] = os.environ[name] if value is None else value
    return variables


class _WarningPrinter(logging.Handler):
    """Prints the client's log messages beside the job's output, inside a `with` block."""

    def __init__(self, output: JobOutput) -> None:
        super().__init__()
        self._output = output
        self._shown: set[object] = set()

    def __enter__(self) -> Self:
        logging.getLogger("promalloc.client").addHandler(self)
        return self

    def __exit__(self, *exception: object) -> None:
        logging.getLogger("promalloc.client").removeHandler(self)
        self._output.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._output.say(record.getMessage())

    def show_new(self, lease: Json) -> None:
        """Prints the warnings about a renewed lease that have not been printed yet."""
        for key, warning in usage_warnings(lease).items():
            if key not in self._shown:
                self._shown.add(key)
                self._output.say(warning)


def _check_request(body: Json, launcher: str | None, job: JobSpec) -> Json:
    """Refuses options that conflict, and returns the request with the launcher's defaults added."""
    if launcher != "env" and Path(job.command[0]).name in ("mpirun", "mpiexec"):
        raise click.UsageError("run starts mpirun itself: write --launcher mpi -- PROGRAM")
    if body.pop("dry_run", False):
        raise click.UsageError("A dry run starts nothing: use allocate --dry-run.")
    plain_with_head = launcher in (None, "env") and body.get("head")
    if job.head_command and not plain_with_head:
        raise click.UsageError("--head-command needs a head in the request, and the env launcher.")
    return {"ports": SERVICE_PORT_COUNT, **body} if launcher == "ray" else body


def _working_directory() -> str:
    """Returns the working directory with symlinks unresolved, since they may differ on other nodes."""
    try:
        named = Path(os.environ.get("PWD", ""))
        return str(named if named.is_absolute() and named.exists() and named.samefile(".") else Path.cwd())
    except OSError as error:
        raise click.ClickException(f"The working directory cannot be used: {error.strerror}") from None


def _check_loopback(lease: GrantedLease, url: str) -> None:
    """Refuses a node whose loopback address means the allocator's machine, unless that is this one."""
    host = urlsplit(url).hostname or ""
    if is_loopback(lease.leader.address) and not is_this_machine(host):
        raise LaunchError(
            f"Node {quoted(lease.leader.node)} has the address {lease.leader.address}, but the allocator "
            "is on another machine: run this there, or give the node's exporter --address."
        )


def _show_grant(lease: GrantedLease, output: JobOutput) -> None:
    nodes = list(dict.fromkeys(member.node for member in lease.members))
    output.say(f"lease {lease.id} on {abbreviated(nodes)}")
    output.flush()
