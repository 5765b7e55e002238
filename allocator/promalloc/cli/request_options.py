"""The request's fields as flags, for every command that asks for a lease."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any, BinaryIO

import click

from promalloc.cli.request_file import number, parser_for, read_request
from promalloc.client import Json
from promalloc.core.units import parse_duration

Command = Callable[..., None]


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter("write KEY=VALUE, such as pool=training")
    return key.strip().casefold(), value


def _fields(text: str) -> Json:
    fields: Json = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        key = key.casefold().replace("-", "_")
        if not equals or key in fields:
            raise click.BadParameter("write each KEY=VALUE once, with commas between: cpus=8,memory=64GiB")
        fields[key] = parser_for(key)(value)
    return fields


def _switch(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(name, is_flag=True, default=None, help=meaning)


_JOB_OPTIONS = (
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
    click.option(
        "--total", type=_fields, metavar="FIELDS", help="On the fewest nodes, such as gpus=16,memory=1TiB."
    ),
    _switch("--uneven", "The total's GPUs need not be split evenly."),
    click.option(
        "--group",
        "groups",
        type=_fields,
        multiple=True,
        metavar="FIELDS",
        help="Like workers, such as name=train,workers=2,gpus=8; may be repeated.",
    ),
    _switch("--head", "A head of its own, with 1 core and 2GiB."),
    click.option("--head-with", type=_fields, metavar="FIELDS", help="A head such as cpus=4,own_node=true."),
    _switch("--colocate", "Workers may share a node."),
    _switch("--mix-models", "GPUs may be of several models."),
    click.option("--same", multiple=True, metavar="LABEL", help="All members share it; may be repeated."),
    click.option("--spread", metavar="LABEL", help="All workers differ in it."),
    click.option("--near", metavar="PLACE", help="LATITUDE,LONGITUDE or head."),
    click.option("--resident", metavar="MODEL", help="Prefer nodes that have it loaded."),
    click.option("--ports", type=int, metavar="N", help="Ports for each member."),
    click.option("--wait/--no-wait", default=None, help="Queue for it if it does not fit now."),
    click.option(
        "--wait-timeout", type=parse_duration, metavar="TIME", help="As --wait, but give up after this long."
    ),
)
_HOLDER_OPTIONS = (
    click.option("--job", metavar="NAME", help="A name to know the lease by."),
    click.option("--user", metavar="NAME", help="A token decides it instead. [default: your login name]"),
    click.option("--team", metavar="NAME", help="For rules and quotas. A token decides it instead."),
    click.option(
        "--priority", type=int, metavar="N", help="Higher goes first in the queue; rules may test it."
    ),
    click.option("--ttl", metavar="TIME", help="Time allowed between renewals. [default: 1h; for run, 2m]"),
    click.option("--max-runtime", metavar="TIME", help="Time after which it cannot be renewed."),
)


def request_options(command: Command) -> Command:
    return reduce(lambda inner, option: option(inner), reversed(_JOB_OPTIONS), holder_options(command))


def holder_options(command: Command) -> Command:
    return reduce(lambda inner, option: option(inner), reversed(_HOLDER_OPTIONS), command)


def request_body(file: BinaryIO | None, select: tuple[tuple[str, str], ...], **flags: Any) -> Json:
    """The file's fields, overridden by the flags that were given."""
    flags["head"] = flags.pop("head_with") or flags["head"]
    labels = defaultdict(list)
    for key, value in select:
        labels[key].append(value)
    given = {
        name: value for name, value in {**flags, "select": labels}.items() if value not in (None, (), {})
    }
    return (read_request(file) if file else {}) | given
