"""The `run` and `shell` commands, which get a lease, run a job on it in the foreground, and release it."""

import logging
import re
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, BinaryIO, Self

import click

from promalloc.cli.client_command import url_option, wait_arguments
from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.launch_options import (
    JobCommand,
    as_usage_errors,
    launch_options,
    launcher_options,
    take_job_spec,
)
from promalloc.cli.lease_ids import full_lease_id
from promalloc.cli.lease_output import describe_preemption
from promalloc.cli.option_types import with_options
from promalloc.cli.output import abbreviated
from promalloc.cli.request.options import fields_from_flags, request_body, run_request_options
from promalloc.cli.run_lease import RunLease
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.client.held_lease import HeldLease
from promalloc.launch.granted_lease import GrantedLease, LaunchError, parse_lease
from promalloc.launch.lease_warnings import usage_warnings
from promalloc.launch.run.link import RunSettings
from promalloc.launch.run.parts import JobPart, job_parts, new_secret
from promalloc.launch.run.spec import JobSpec, request_for
from promalloc.launch.run.ssh import check_loopback, is_this_machine
from promalloc.launch.run.streams import JobOutput
from promalloc.launch.run.supervisor import ABORTED, JobResult, Supervisor
from promalloc.launch.run.terminal import Terminal
from promalloc.model.units import printable

Forward = tuple[int, int]  # a port here, and the node's port that it leads to

_RELEASE_TIMEOUT = 15  # seconds, long enough for an allocator to restart
_USERS_SHELL = ("/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}" -i')


def _parse_forward(text: str) -> Forward:
    match = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text.strip())
    if not match or not all(0 < int(port) < 65536 for port in match.groups("1")):
        raise click.BadParameter("write PORT, such as 8888, or LOCAL_PORT:PORT, such as 9000:8888")
    return int(match[1] or match[2]), int(match[2])


_foreground_options = with_options(
    click.option(
        "--forward",
        type=_parse_forward,
        multiple=True,
        metavar="[LOCAL_PORT:]PORT",
        help="Make this port of the job's node reachable on localhost, as for Jupyter. May be repeated.",
    ),
    click.option("--lease", metavar="LEASE", help="Use a lease that you hold, and keep it afterwards."),
    url_option,
)


@click.command(cls=JobCommand)
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@run_request_options
@launcher_options
@launch_options
@click.option("--pty", is_flag=True, help="Give the job a terminal, as a debugger or an editor needs.")
@_foreground_options
def run(command: list[str], **flags: Any) -> None:
    """Get a lease, run COMMAND on its workers, and release it. Exits with the job's status.

    FILE is a request in JSON or YAML. Flags override its fields.
    """
    job = take_job_spec(command, flags)
    if flags["pty"] and job.launcher == "mpi":
        raise click.UsageError("mpirun gives its ranks no terminal: leave out --pty.")
    _run(job, **flags)


@click.command()
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@run_request_options
@launch_options
@_foreground_options
def shell(**flags: Any) -> None:
    """Get a lease, and open your shell on its first worker. Leaving the shell releases the lease.

    FILE is a request in JSON or YAML. Flags override its fields.
    """
    _run(take_job_spec(_USERS_SHELL, flags), pty=True, first_worker_only=True, **flags)


def _run(
    job: JobSpec,
    /,
    pty: bool,
    forward: tuple[Forward, ...],
    url: str | None,
    first_worker_only: bool = False,
    **flags: Any,
) -> None:
    output = JobOutput()
    with reporting_api_errors(), _WarningPrinter(output) as warnings:
        client = Client(url)
        with _holding(client, job, warnings, **flags) as first:
            held, restarts = first, 0
            while True:
                with held:
                    result = _run_once(client, held, job, output, restarts, pty, forward, first_worker_only)
                # An interactive session cannot be resumed without its user.
                if not result.should_resume or pty or held.keep:
                    break
                output.say("The job has stopped, and goes back in the queue.")
                output.flush()
                held, restarts = held.requeue(), restarts + 1
    raise SystemExit(result.status)


def _run_once(
    client: Client,
    held: HeldLease,
    job: JobSpec,
    output: JobOutput,
    restarts: int,
    pty: bool,
    forward: tuple[Forward, ...],
    first_worker_only: bool,
) -> JobResult:
    """Runs the job on this lease, and releases that."""
    job = job._replace(env={**job.env, "PROMALLOC_RESTARTS": str(restarts)})
    try:
        lease = parse_lease(held.reply)
        check_loopback(lease, client.urls[0])
        parts = job_parts(lease, job, new_secret())[: 1 if first_worker_only else None]
        _show_grant(lease, job, held, output)
        forwards = _usable_forwards(forward, parts[0], job, output)
    except LaunchError as error:
        held.release(stopped=True, cause="launch_failed")
        raise click.ClickException(printable(error)) from None
    output.flush()
    has_input = sys.stdin is not None and not restarts  # the first run has read some of it
    with Terminal(output) if pty else nullcontext() as terminal:
        parts[0] = replace(parts[0], has_terminal=pty)
        settings = RunSettings(held.id, job, output, has_input, terminal, forwards)
        result = Supervisor(parts, settings, RunLease(client, held, output.say)).run()
    exit_code = None if held.preempted.is_set() and result.status == ABORTED else _exit_code(result)
    held.release(result.is_cleaned_up, _RELEASE_TIMEOUT, exit_code, result.cause)
    return result


def _exit_code(result: JobResult) -> int | None:
    """Returns the job's own exit code, or None if promalloc ended the job and has only a cause."""
    return None if result.status == ABORTED and result.cause else result.status


@contextmanager
def _holding(
    client: Client,
    job: JobSpec,
    warnings: "_WarningPrinter",
    /,
    lease: str | None,
    request: BinaryIO | None,
    wait_timeout: float | None,
    **flags: Any,
) -> Iterator[HeldLease]:
    """Yields the lease that --lease names, or else a new one for the request."""
    if lease is not None:
        if request or wait_timeout or fields_from_flags(flags):
            raise click.UsageError("--lease uses what that lease holds: leave out the request.")
        with client.use_lease(full_lease_id(client, lease), warnings.show_new) as held:
            yield held
        return
    with as_usage_errors():
        body = request_for(job, request_body(request, **flags))
    with (
        wait_arguments(body, wait_timeout) as arguments,
        client.lease(renewed=warnings.show_new, **arguments) as held,
    ):
        yield held


def _usable_forwards(
    forwards: Sequence[Forward], part: JobPart, job: JobSpec, output: JobOutput
) -> tuple[Forward, ...]:
    """Says where each port can be reached, and returns those that ssh has to forward."""
    if not job.always_ssh and is_this_machine(part.member.address):
        for _, port in forwards:
            output.say(f"The job runs on this machine, so its port {port} is at localhost:{port}.")
        return ()
    for here, there in forwards:
        try:
            socket.create_server(("127.0.0.1", here)).close()
        except OSError:
            raise LaunchError(
                f"Port {here} of this machine is taken or not allowed: write --forward OTHER_PORT:{there}."
            ) from None
        output.say(f"localhost:{here} leads to port {there} of {part.member.node}.")
    return tuple(forwards)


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


def _show_grant(lease: GrantedLease, job: JobSpec, held: HeldLease, output: JobOutput) -> None:
    nodes = list(dict.fromkeys(member.node for member in lease.members))
    output.say(f"lease {lease.id} on {abbreviated(nodes)}")
    if preemption := describe_preemption(held.reply):
        output.say(preemption)
    elif job.signal and not held.reply["max_runtime_seconds"]:
        output.say("The lease has no max_runtime, so --signal will send nothing.")
