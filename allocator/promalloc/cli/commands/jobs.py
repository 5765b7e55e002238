"""The commands that list, follow, cancel and retry submitted jobs, and those for the runner itself."""

import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click

from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.job_output import describe_end, show_job, show_jobs
from promalloc.cli.output import abbreviated, say
from promalloc.client.errors import Json, PromallocError
from promalloc.model.units import counted, parse_duration, quoted
from promalloc.runner.api import Jobs, parse_id
from promalloc.runner.remote import serve_calls

_TIMED_OUT = 124  # as the `timeout` program exits
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def _jobs() -> Iterator[Jobs]:
    with reporting_api_errors():
        yield Jobs()


@click.command()
@click.argument("job", required=False, metavar="[ID[.TASK]]")
@click.option("--all", "show_all", is_flag=True, help="Show every job or task, however many there are.")
@_json_option
def jobs(job: str | None, show_all: bool, as_json: bool) -> None:
    """List the jobs that you have submitted, or show one with its tasks."""
    with _jobs() as client:
        found = [client.get(job)] if job else client.list()
    if as_json:
        click.echo(json.dumps({"jobs": found}, indent=2))
    elif job:
        show_job(found[0], show_all)
    else:
        show_jobs(found, show_all)


@click.command()
@click.argument("job", metavar="ID[.TASK]")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until it has ended.")
def logs(job: str, follow: bool) -> None:
    """Print what a job or one of its tasks has printed."""
    with _jobs() as client:
        for piece in client.stream_log(job, follow):
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()


@click.command()
@click.argument("given", nargs=-1, required=True, metavar="ID[.TASK]...")
@click.option(
    "--timeout", type=parse_duration, metavar="TIME", help="Give up after this time, and exit with 124."
)
def wait(given: tuple[str, ...], timeout: float | None) -> None:
    """Wait until these jobs or tasks have ended. Exits with 0 only if every task succeeded."""
    started, failed = time.monotonic(), False
    with _jobs() as client:
        for each in given:
            client.get(each, with_tasks=False)  # a mistyped id must not show only hours later
        for each in given:
            is_task = parse_id(each)[1] is not None
            try:
                left = None if timeout is None else started + timeout - time.monotonic()
                job = client.wait(each, left, with_tasks=is_task)
            except TimeoutError as error:
                say(f"promalloc: {error}.", err=True)
                raise SystemExit(_TIMED_OUT) from None
            if (ended := job["task_list"][0] if is_task else job)["state"] != "succeeded":
                say(f"promalloc: {each} {describe_end(ended)}", "red", err=True)
                failed = True
    raise SystemExit(failed)


@click.command()
@click.argument("given", nargs=-1, metavar="[ID[.TASK]]...")
@click.option("--job", metavar="NAME", help="Cancel every unfinished job that has this name.")
def cancel(given: tuple[str, ...], job: str | None) -> None:
    """Cancel jobs or tasks. A running task gets SIGTERM, and SIGKILL after its --grace.

    In place of an id you can give the start of a job's name, if only one unfinished job starts that way.
    """
    if not (given or job):
        raise click.UsageError("Give one or more ids, or --job NAME.")
    with _jobs() as client:
        ids = [each if re.fullmatch(r"[0-9._]+", each) else _by_prefix(client, each) for each in given]
        ids += _by_name(client, job) if job else []
        for each in ids:
            client.get(each, with_tasks=False)  # so that a mistyped id cancels nothing
        for each in dict.fromkeys(ids):
            count = client.cancel(each)
            say(f"Cancelled {counted(count, 'task')} of {each}." if count else f"{each} has already ended.")


def _unfinished(client: Jobs) -> Sequence[Json]:
    return [each for each in client.list() if not each["ended_at"]]


def _by_name(client: Jobs, name: str) -> list[str]:
    if ids := [str(each["id"]) for each in _unfinished(client) if each["job"] == name]:
        return ids
    raise PromallocError(f"No unfinished job is named {quoted(name)}: see `promalloc jobs`.")


def _by_prefix(client: Jobs, prefix: str) -> str:
    ids = [
        str(each["id"]) for each in _unfinished(client) if prefix and (each["job"] or "").startswith(prefix)
    ]
    if len(ids) == 1:
        return ids[0]
    if ids:
        raise PromallocError(
            f"{quoted(prefix)} could mean the jobs {abbreviated(ids)}: give ids, or --job NAME."
        )
    raise PromallocError(
        f"No unfinished job's name starts with {quoted(prefix)}. To end a lease, use `release`."
    )


@click.command()
@click.argument("given", nargs=-1, required=True, metavar="ID[.TASK]...")
def retry(given: tuple[str, ...]) -> None:
    """Run the tasks that failed, were lost or were cancelled again. Their earlier logs are kept."""
    with _jobs() as client:
        for each in given:
            count = client.retry(each)
            say(
                f"Queued {counted(count, 'task')} of {each} again."
                if count
                else f"{each} has nothing to retry."
            )


@click.group()
def runner() -> None:
    """Look at, or stop, the background process that runs your submitted jobs."""


@runner.command()
@_json_option
def status(as_json: bool) -> None:
    """Say whether the runner is running. It starts when there is work, and exits when there is none."""
    with _jobs() as client:
        found = client.runner_status()
    if as_json:
        click.echo(json.dumps(found, indent=2))
        return
    if found["pid"]:
        say(f"The runner on {found['machine']} is running as process {found['pid']}.")
    else:
        why = "Its jobs wait for it: `promalloc jobs` starts it" if found["has_work"] else "It has no work"
        say(f"The runner on {found['machine']} is not running. {why}.")
    say(f"Its jobs, their logs and its own runner.log are in {found['folder']}.")


@runner.command()
def stop() -> None:
    """Stop the runner. Running tasks go on, and queued ones wait until a job command starts it again."""
    with _jobs() as client:
        pid = client.stop_runner()
    say(f"Stopped the runner, process {pid}." if pid else "The runner was not running.")


@runner.command(hidden=True)
def proxy() -> None:
    """Answer the job commands of another machine, whose runner_host is this one."""
    serve_calls()
