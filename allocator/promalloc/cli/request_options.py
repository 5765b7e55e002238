"""The request's fields as flags, for every command that asks for a lease."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, BinaryIO

import click

from promalloc.cli.request_file import number, read_request
from promalloc.client import Json


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter("write KEY=VALUE, such as pool=training")
    return key.strip().casefold(), value


_OPTIONS = (
    click.option("--gpus", type=number, metavar="N", help="Whole cards, or a share of one below 1."),
    click.option("--vram", metavar="SIZE", help="Memory to reserve on a shared card, such as 20GiB."),
    click.option("--cpus", type=number, metavar="N", help="Cores."),
    click.option("--memory", metavar="SIZE", help="RAM, such as 64GiB."),
    click.option("--disk", metavar="SIZE", help="Free disk needed; it is not reserved."),
    click.option("--gpu-model", multiple=True, metavar="MODEL", help="An allowed model; may be repeated."),
    click.option("--min-gpu-memory", metavar="SIZE", help="Least card size."),
    click.option("--workers", type=int, metavar="N", help="How many, each on its own node. [default: 1]"),
    click.option(
        "--select", type=_label, multiple=True, metavar="KEY=VALUE", help="A label needed; may be repeated."
    ),
    click.option("--job", metavar="NAME", help="A name to know the lease by."),
    click.option("--user", metavar="NAME", help="[default: your login name]"),
    click.option("--team", metavar="NAME", help="For rules to test."),
    click.option("--priority", type=int, metavar="N", help="For rules to test."),
    click.option("--ttl", metavar="TIME", help="Time allowed between renewals. [default: 1h; for run, 2m]"),
    click.option("--max-runtime", metavar="TIME", help="Time after which it cannot be renewed."),
)


def request_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def request_body(file: BinaryIO | None, select: tuple[tuple[str, str], ...], **flags: Any) -> Json:
    """The file's fields, overridden by the flags that were given."""
    labels = defaultdict(list)
    for key, value in select:
        labels[key].append(value)
    given = {
        name: value for name, value in {**flags, "select": labels}.items() if value not in (None, (), {})
    }
    return (read_request(file) if file else {}) | given
