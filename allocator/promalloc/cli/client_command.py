"""Shared parts of the commands that call the API: --url, --json and waiting in the queue."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import click

from promalloc.cli.errors import reporting_api_errors
from promalloc.cli.output import say
from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.client.transport import DEFAULT_URL

_TERMINATING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

url_option = click.option(
    "--url",
    metavar="URL",
    help=f"The allocator's URL, or a comma-separated list. [default: $PROMALLOC_URL, or {DEFAULT_URL}]",
)


class CommandResult(NamedTuple):
    """A command's output as JSON, and the function that prints that JSON for people."""

    json: Json
    show: Callable[[Json], None]
    failed: bool = False


def client_command(command: Callable[..., CommandResult]) -> Callable[..., None]:
    """Adds --url and --json to a command, passes it a `Client`, and prints its result or error."""

    @url_option
    @click.option("--json", "as_json", is_flag=True, help="Print the API's reply as JSON.")
    @wraps(command)
    def run(url: str | None, as_json: bool, **options: Any) -> None:
        with reporting_api_errors(as_json):
            result = command(Client(url), **options)
        if as_json:
            click.echo(json.dumps(result.json, indent=2))
        else:
            result.show(result.json)
        if result.failed:
            raise SystemExit(1)

    return run


@contextmanager
def wait_arguments(request: Json, timeout: float | None) -> Iterator[dict[str, Any]]:
    """Yields the keyword arguments for `Client.allocate` or `Client.lease`.

    If the request waits in the queue, SIGINT, SIGTERM and SIGHUP raise SystemExit inside the block, so that
    the client cancels the queued lease.
    """
    if timeout is not None:
        if click.get_current_context().params.get("wait") is False:
            raise click.UsageError("--no-wait and --wait-timeout contradict each other: keep one.")
        request = {**request, "wait": True}
    with ExitStack() as stack:
        for number in _TERMINATING_SIGNALS if request.get("wait") else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                stack.callback(signal.signal, number, signal.signal(number, _exit))
        yield {**request, "timeout": timeout, "progress": _QueueReporter()}


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


class _QueueReporter:
    """Prints one short line about a queued lease, whenever its place or its reason changes."""

    def __init__(self) -> None:
        self._shown = ""

    def __call__(self, lease: Json) -> None:
        queue = lease["queue"] or {}
        why = f" ({queue['blocked_by']['code']})" if queue.get("blocked_by") else ""
        line = f"promalloc: waiting as {lease['lease']}, place {queue.get('position', 1)} in the queue{why}"
        if line != self._shown:
            self._shown = line
            say(line, err=True)
