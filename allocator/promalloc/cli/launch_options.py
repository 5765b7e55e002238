"""The options that say how to start a job, which `run`, `shell` and `submit` share."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any

import click

from promalloc.cli.option_types import with_options
from promalloc.launch.granted_lease import LaunchError
from promalloc.launch.run.spec import LAUNCHER_NAMES, JobSpec, job_spec
from promalloc.model.units import parse_duration, printable

_MIN_LINK_TIMEOUT = 3
_SPEC_OPTIONS = ("launcher", "head_command", "clean_env", "ssh", "always_ssh", "grace", "link_timeout")


class JobCommand(click.Command):
    """A command that splits its arguments at `--`, which click would drop, to tell FILE from COMMAND."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        command = args[split + 1 :]
        if not command and not set(args) & set(ctx.help_option_names) and not ctx.resilient_parsing:
            example = f"{self.name} --gpus 1 -- python train.py"
            raise click.UsageError(f"Put the command after --, as in: {example}", ctx)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def _parse_variable(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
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


launcher_options = with_options(
    click.option(
        "--launcher",
        type=click.Choice(LAUNCHER_NAMES),
        help="How to start COMMAND. env runs it on each worker, also for torchrun. ray starts a Ray cluster "
        "and runs it once, as the driver. mpi runs it once per rank. [default: env]",
    ),
    click.option(
        "--head-command", metavar="TEXT", help="With the env launcher: a shell command for the head."
    ),
)
launch_options = with_options(
    click.option(
        "--env",
        type=_parse_variable,
        multiple=True,
        metavar="NAME[=VALUE]",
        help="Set a variable in the job's environment, or copy it from yours. May be repeated.",
    ),
    click.option("--clean-env", is_flag=True, help="Give the job none of your variables but those of --env."),
    click.option(
        "--ssh",
        type=_parse_command,
        default="ssh",
        envvar="PROMALLOC_SSH",
        metavar="COMMAND",
        help="The ssh command, with any options. [default: $PROMALLOC_SSH, or ssh]",
    ),
    click.option("--always-ssh", is_flag=True, help="Use ssh even for a worker on this machine."),
    click.option(
        "--signal",
        metavar="NAME[@TIME]",
        help="Send the job this signal some time before its max_runtime ends, such as USR1@10m, and in place "
        "of SIGTERM if it is preempted. [default TIME: 1m]",
    ),
    click.option(
        "--grace",
        type=_parse_seconds,
        default="30s",
        metavar="TIME",
        help="Time for the job to exit after SIGTERM or a preemption, before it is killed. [default: 30s]",
    ),
    click.option(
        "--link-timeout",
        type=_parse_link_timeout,
        default="60s",
        metavar="TIME",
        help="Take the connection to a node as broken once it is silent for this long. [default: 60s]",
    ),
)


def take_job_spec(command: Sequence[str], flags: dict[str, Any]) -> JobSpec:
    """Removes the launch options from `flags`, and returns the job that they describe."""
    options = {name: flags.pop(name, None) for name in _SPEC_OPTIONS}
    with as_usage_errors():
        return job_spec(command, dict(flags.pop("env")), warning=flags.pop("signal"), **options)


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except LaunchError as error:
        raise click.UsageError(printable(error)) from None
