"""What every client command shares: --url, --json, and how a failure is shown."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple

import click

from promalloc.cli.lease_output import queue_lines, show_problem
from promalloc.cli.output import say
from promalloc.client import DEFAULT_URL, Client, Json, PromallocError, Refused
from promalloc.model.units import printable

url_option = click.option(
    "--url",
    metavar="URL",
    help=f"The allocator, or several with commas between. [default: $PROMALLOC_URL, or {DEFAULT_URL}]",
)


class CommandResult(NamedTuple):
    json: object
    show: Callable[[], None]
    failed: bool = False


def client_command(command: Callable[..., CommandResult]) -> Callable[..., None]:
    @url_option
    @click.option("--json", "as_json", is_flag=True, help="Print the API's JSON.")
    @wraps(command)
    def run(url: str | None, as_json: bool, **options: Any) -> None:
        try:
            result = command(Client(url), **options)
        except Refused as refusal:
            if as_json:
                click.echo(json.dumps(refusal.problem, indent=2))
            else:
                show_problem(refusal.problem, refusal.retry_after)
            raise SystemExit(1) from None
        except PromallocError as error:
            raise click.ClickException(printable(error)) from None
        if as_json:
            click.echo(json.dumps(result.json, indent=2))
        else:
            result.show()
        if result.failed:
            raise SystemExit(1)

    return run


_TERMINATING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def wait_arguments(request: Json, timeout: float | None) -> Iterator[dict[str, Any]]:
    """Yields the arguments for the client. A signal then unwinds it, so that it cancels the lease."""
    if timeout is not None:
        if click.get_current_context().params.get("wait") is False:
            raise click.UsageError("--no-wait and --wait-timeout contradict each other: keep one.")
        request = {**request, "wait": True}
    with ExitStack() as stack:
        for number in _TERMINATING_SIGNALS if request.get("wait") else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, _exit))
        yield {**request, "timeout": timeout, "progress": _QueueReporter()}


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


class _QueueReporter:
    def __init__(self) -> None:
        self._shown: object = None

    def __call__(self, lease: Json) -> None:
        queue = lease["queue"] or {}
        hold = queue.get("hold") or {}
        # Neither those who join behind nor the passing of time is news.
        status = queue.get("position"), queue.get("blocked_by"), hold.get("nodes"), hold.get("starts_by")
        if status != self._shown:
            self._shown = status
            say(" ".join([f"promalloc: waiting as {lease['lease']}.", *queue_lines(lease)]), err=True)
