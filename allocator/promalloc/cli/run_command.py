import os
import re
import shlex
import time
from math import ceil
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import click

from promalloc.cli.calling import url_option
from promalloc.cli.lease_tables import show_problem
from promalloc.cli.output import say, some_of
from promalloc.cli.request_options import request_body, request_options
from promalloc.cli.waiting import waiting
from promalloc.client import Client, HeldLease, Json, PromallocError, Refused
from promalloc.core.addresses import is_loopback
from promalloc.core.units import parse_duration, printable, quoted
from promalloc.launch.ray import SERVICE_PORT_COUNT
from promalloc.launch.roster import CannotLaunch, Roster, read_roster
from promalloc.launch.run.link import Setup
from promalloc.launch.run.output import Stream
from promalloc.launch.run.route import Route, is_this_machine
from promalloc.launch.run.supervisor import Supervisor
from promalloc.launch.run.tasks import LAUNCHERS, Job
from promalloc.launch.run.wrapper import Timing

_RELEASE_PATIENCE = 15  # enough for an allocator to restart
_LEAST_LINK_TIMEOUT = 3


class _WithCommand(click.Command):
    """Splits at `--` itself: click drops it, and could not then tell FILE from COMMAND."""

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


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise click.BadParameter("write NAME or NAME=VALUE, with a name of letters, digits and _")
    if not equals and name not in os.environ:
        raise click.BadParameter(f"{name} is not set here: write {name}=VALUE")
    return name, value if equals else os.environ[name]


def _words(text: str) -> list[str]:
    if words := shlex.split(text):
        return words
    raise click.BadParameter("write a command, such as 'ssh -l alice'")


def _seconds(text: str) -> int:
    return ceil(parse_duration(text))


def _link_timeout(text: str) -> int:
    if (seconds := _seconds(text)) < _LEAST_LINK_TIMEOUT:
        raise click.BadParameter(f"must be at least {_LEAST_LINK_TIMEOUT}s")
    return seconds


@click.command(cls=_WithCommand)
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@request_options
@click.option(
    "--launcher",
    type=click.Choice(list(LAUNCHERS)),
    help="env runs COMMAND on each worker, and serves torchrun; ray runs it once, as a cluster's driver; "
    "mpi runs it as each rank. [default: env]",
)
@click.option("--head-command", metavar="TEXT", help="A shell command for the head, with the env launcher.")
@click.option(
    "--env", type=_variable, multiple=True, metavar="NAME[=VALUE]", help="For the job; may be repeated."
)
@click.option(
    "--ssh",
    type=_words,
    default="ssh",
    envvar="PROMALLOC_SSH",
    metavar="COMMAND",
    help="ssh, with your options. [default: $PROMALLOC_SSH, or ssh]",
)
@click.option("--always-ssh", is_flag=True, help="Use ssh for this machine too.")
@click.option(
    "--grace", type=_seconds, default="10s", metavar="TIME", help="Time to end before SIGKILL. [default: 10s]"
)
@click.option(
    "--link-timeout",
    type=_link_timeout,
    default="60s",
    metavar="TIME",
    help="Silence between here and a node that ends the job. [default: 60s]",
)
@url_option
def run(
    request: BinaryIO | None,
    command: list[str],
    launcher: str | None,
    head_command: str | None,
    env: tuple[tuple[str, str], ...],
    ssh: list[str],
    always_ssh: bool,
    grace: int,
    link_timeout: int,
    url: str | None,
    wait_timeout: float | None,
    **flags: Any,
) -> None:
    """Allocate, run COMMAND on the workers, and release. Exits with the job's code.

    FILE is a request in JSON or YAML. Flags override its fields.
    """
    job = Job(
        command, head_command, {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1")} | dict(env)
    )
    body = _request(request_body(request, **flags), launcher, job)
    client, directory = Client(url), _directory()
    try:
        with waiting(body, wait_timeout) as arguments, client.lease(**arguments) as held:
            roster = read_roster({"lease": held.id, "members": held.members})
            _check_loopback(roster, client.urls[0])
            tasks = LAUNCHERS[launcher or "env"](roster, job)
            _announce(roster)
            route, timing = Route(ssh, always_ssh), Timing(grace, link_timeout)
            setup = Setup(held.id, route, timing, directory, Stream(1), Stream(2))
            outcome = Supervisor(tasks, setup, held.lost).run()
            _release(client, held, outcome.all_gone)
    except Refused as refusal:
        show_problem(refusal.problem, refusal.retry_after)
        raise SystemExit(1) from None
    except (PromallocError, CannotLaunch) as error:
        raise click.ClickException(printable(error)) from None
    raise SystemExit(outcome.status)


def _request(body: Json, launcher: str | None, job: Job) -> Json:
    if launcher != "env" and Path(job.command[0]).name in ("mpirun", "mpiexec"):
        raise click.UsageError("run starts mpirun itself: write --launcher mpi -- PROGRAM")
    if body.pop("dry_run", False):
        raise click.UsageError("A dry run starts nothing: use allocate --dry-run.")
    plain_with_head = launcher in (None, "env") and body.get("head")
    if job.head_command and not plain_with_head:
        raise click.UsageError("--head-command needs a head in the request, and the env launcher.")
    return {"ports": SERVICE_PORT_COUNT, **body} if launcher == "ray" else body


def _directory() -> str:
    """As the shell names it, since a link may lead elsewhere on other nodes."""
    try:
        named = Path(os.environ.get("PWD", ""))
        return str(named if named.is_absolute() and named.exists() and named.samefile(".") else Path.cwd())
    except OSError as error:
        raise click.ClickException(f"The working directory cannot be used: {error.strerror}") from None


def _check_loopback(roster: Roster, url: str) -> None:
    host = urlsplit(url).hostname or ""
    if is_loopback(roster.leader.address) and not is_this_machine(host):
        raise CannotLaunch(
            f"Node {quoted(roster.leader.node)} has the address {roster.leader.address}, but the allocator "
            "is on another machine: run this there, or give the node's exporter --address."
        )


def _announce(roster: Roster) -> None:
    nodes = list(dict.fromkeys(member.node for member in roster.members))
    say(f"promalloc: lease {roster.lease} on {some_of(nodes)}", err=True)


def _release(client: Client, held: HeldLease, stopped: bool) -> None:
    """Before Client.lease does, which cannot know whether the processes have gone."""
    deadline = time.monotonic() + _RELEASE_PATIENCE
    while time.monotonic() < deadline:
        try:
            client.release(held.id, stopped)
        except PromallocError as error:
            if isinstance(error, Refused) and error.code not in ("store_unavailable", "rate_limited"):
                return
            time.sleep(0.5)
        else:
            return
