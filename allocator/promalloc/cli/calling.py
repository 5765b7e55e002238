"""What every client command shares: --url, --json, and how a failure is shown."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import click

from promalloc.cli.lease_tables import show_problem
from promalloc.client import DEFAULT_URL, Client, PromallocError, Refused
from promalloc.model.units import printable

url_option = click.option(
    "--url",
    metavar="URL",
    help=f"The allocator, or several with commas between. [default: $PROMALLOC_URL, or {DEFAULT_URL}]",
)


class Answer(NamedTuple):
    json: object
    show: Callable[[], None]
    failed: bool = False


def client_command(command: Callable[..., Answer]) -> Callable[..., None]:
    @url_option
    @click.option("--json", "as_json", is_flag=True, help="Print the API's JSON.")
    @wraps(command)
    def run(url: str | None, as_json: bool, **options: Any) -> None:
        try:
            answer = command(Client(url), **options)
        except Refused as refusal:
            if as_json:
                click.echo(json.dumps(refusal.problem, indent=2))
            else:
                show_problem(refusal.problem, refusal.retry_after)
            raise SystemExit(1) from None
        except PromallocError as error:
            raise click.ClickException(printable(error)) from None
        if as_json:
            click.echo(json.dumps(answer.json, indent=2))
        else:
            answer.show()
        if answer.failed:
            raise SystemExit(1)

    return run
