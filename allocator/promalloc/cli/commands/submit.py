"""The `submit` command, which hands a job or a sweep to the user's runner."""

import re
from typing import Any, BinaryIO

import click

from promalloc.cli.client_command import url_option
from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.launch_options import (
    JobCommand,
    as_usage_errors,
    launch_options,
    launcher_options,
    take_job_spec,
)
from promalloc.cli.output import say
from promalloc.cli.request.options import request_body, submit_request_options
from promalloc.client.errors import PromallocError
from promalloc.launch.run.spec import request_for
from promalloc.model.units import MIB, printable
from promalloc.runner.api import MAX_RETRIES, Jobs
from promalloc.runner.sweep import Sweep, checked_sweep, nonblank_lines, parse_array, parse_param

_MAX_LINES_SIZE = 64 * MIB


def _parse_job(text: str) -> int:
    if not re.fullmatch("[0-9]{1,15}", text.strip()):
        raise click.BadParameter("write one job's id, and repeat --after for each further job")
    return int(text)


@click.command(cls=JobCommand)
@click.argument("request", type=click.File("rb"), required=False, metavar="[FILE]")
@click.option(
    "--array", metavar="RANGES", help="Run a task for each number, such as 1-40. {task} stands for it."
)
@click.option(
    "--param",
    multiple=True,
    metavar="NAME=VALUES",
    help="Run a task for each value, such as lr=0.1,0.01. {NAME} stands for it. Several make a grid.",
)
@click.option("--each-line", metavar="FILE", help="Run a task for each line of FILE. {line} stands for it.")
@click.option(
    "--max-running", type=click.IntRange(1, 10**9), metavar="N", help="Run at most N tasks at once."
)
@click.option(
    "--after",
    type=_parse_job,
    multiple=True,
    metavar="ID",
    help="Start only once this job has succeeded. May be repeated.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, MAX_RETRIES),
    default=0,
    metavar="N",
    help="Run a task up to N more times if it fails or is lost.",
)
@click.option(
    "--notify",
    multiple=True,
    metavar="URL",
    help="An Apprise URL to tell when the job starts, fails, nears its time limit and ends.",
)
@submit_request_options
@launcher_options
@launch_options
@url_option
def submit(
    request: BinaryIO | None,
    command: list[str],
    array: str | None,
    param: tuple[str, ...],
    each_line: str | None,
    max_running: int | None,
    after: tuple[int, ...],
    retries: int,
    notify: tuple[str, ...],
    url: str | None,
    **flags: Any,
) -> None:
    """Queue COMMAND, and print the job's id. It goes on if you close the terminal or the laptop.

    Each task gets a lease of its own. FILE is a request in JSON or YAML, and flags override its fields.
    """
    spec = take_job_spec(command, flags)
    if "" in (array, each_line):
        raise click.UsageError(
            "--array and --each-line cannot be empty: check the shell variable that gave it."
        )
    array, _, limit = (array or "").partition("%")  # Slurm's way to write --max-running
    if limit and (max_running or not re.fullmatch("[0-9]{1,9}", limit)):
        raise click.UsageError(
            "Give the number of tasks at once either as --array 1-40%4 or as --max-running 4."
        )
    with reporting_api_errors():
        with as_usage_errors():
            body = request_for(spec, request_body(request, **flags))
        sweep = _sweep(array, param, each_line, spec.launcher)
        max_running = int(limit) if limit else max_running
        submitted = Jobs(url).submit_spec(spec, body, sweep, max_running, after, retries, notify)
    click.echo(submitted["id"])
    for warning in submitted["warnings"]:
        say(f"promalloc: {warning}", "yellow", err=True)


def _sweep(array: str, params: tuple[str, ...], each_line: str | None, launcher: str) -> Sweep:
    flag = "--array"
    try:
        numbers = parse_array(array) if array else []
        flag = "--param"
        axes = [*map(parse_param, params), *([("line", _lines(each_line))] if each_line else [])]
        if len(dict(axes)) < len(axes):
            raise ValueError("give each parameter once, with all its values")
        return checked_sweep(numbers, dict(axes), launcher)
    except ValueError as error:
        raise click.BadParameter(printable(error), param_hint=flag) from None
    except PromallocError as error:
        raise click.UsageError(printable(error)) from None


def _lines(path: str) -> list[str]:
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_LINES_SIZE + 1)
    except OSError as error:
        raise PromallocError(f"--each-line: {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise PromallocError(f"--each-line: save {path} as plain UTF-8 text.") from None
    if len(text) > _MAX_LINES_SIZE:
        raise PromallocError(f"--each-line: {path} is larger than 64MiB: split it up.")
    if not (lines := nonblank_lines(text.split("\n"))):
        raise PromallocError(f"--each-line: {path} has no lines, so there is nothing to run.")
    return lines
