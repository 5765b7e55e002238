"""The request's fields as flags, for every command that asks for a lease."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any, BinaryIO

import click
import yaml

from promalloc.cli.request import slurm as slurm_forms
from promalloc.cli.request.suggestion import SENT_REQUEST
from promalloc.client import Json
from promalloc.model.units import parse_duration
from promalloc.rules.document import MAX_BYTES, RulesError, compose
from promalloc.rules.reader import BOOLEAN, Reader, is_blank

Command = Callable[..., None]


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter("write KEY=VALUE, such as pool=training")
    return key.strip().casefold(), value


def _fields(text: str) -> Json:
    """Reads KEY=VALUE pairs with commas between. A comma in a value has a backslash before it."""
    fields: Json = {}
    for pair in filter(str.strip, re.split(r"(?<!\\),", text)):
        name, equals, value = (part.strip() for part in pair.replace("\\,", ",").partition("="))
        key = name.casefold().replace("-", "_")
        if equals and key.startswith("select."):
            fields.setdefault("select", {}).setdefault(name.partition(".")[2].casefold(), []).append(value)
        elif equals and key == "gpu_model":
            fields.setdefault(key, []).append(value)
        elif key == "select":
            raise click.BadParameter("write a label as select.KEY=VALUE, such as select.pool=training")
        elif not equals or key in fields:
            raise click.BadParameter("write each KEY=VALUE once, with commas between: cpus=8,memory=64GiB")
        else:
            fields[key] = parser_for(key)(value)
    return slurm_forms.translate(fields, str)


def _switch(name: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(name, is_flag=True, default=None, help=meaning)


def _slurm(*names: str, metavar: str | None = None, meaning: str = "") -> Callable[[Command], Command]:
    """Declares an option of Slurm's. Only the common ones have a `meaning`, and appear in the help."""
    return click.option(*names, metavar=metavar, hidden=not meaning, help=f"Slurm's name for {meaning}.")


_JOB_OPTIONS = (
    click.option(
        "--gpus",
        "-G",
        type=slurm_forms.gpus,
        metavar="[MODEL:]N",
        help="Whole GPUs for each worker, or a share of one below 1.",
    ),
    click.option("--vram", metavar="SIZE", help="Memory to reserve on a shared GPU, such as 20GiB."),
    click.option("--cpus", type=slurm_forms.number, metavar="N", help="Cores."),
    click.option("--memory", metavar="SIZE", help="RAM, such as 64GiB."),
    click.option("--disk", metavar="SIZE", help="Free disk needed; it is not reserved."),
    click.option("--gpu-model", multiple=True, metavar="MODEL", help="An allowed model; may be repeated."),
    click.option("--min-gpu-memory", metavar="SIZE", help="The least memory that each GPU must have."),
    click.option("--workers", type=int, metavar="N", help="How many, each on its own node. [default: 1]"),
    click.option(
        "--select", type=_label, multiple=True, metavar="KEY=VALUE", help="A label needed; may be repeated."
    ),
    click.option(
        "--node", multiple=True, metavar="NAMES", help="Run on these nodes, such as gpu-1 or gpu-[1-4]."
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
        help="A group of identical workers, such as name=train,workers=2,gpus=8; may be repeated.",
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
    _slurm("--nodes", "-N", metavar="N", meaning="--workers"),
    _slurm("--nodelist", "-w", metavar="NAMES", meaning="--node"),
    _slurm("--gres", metavar="gpu[:MODEL]:N", meaning="--gpus"),
    _slurm("--gpus-per-node", metavar="[MODEL:]N", meaning="--gpus"),
    _slurm("--cpus-per-task", "-c", metavar="N", meaning="--cpus"),
    _slurm("--mem", metavar="SIZE", meaning="--memory"),
    *map(
        _slurm,
        ("--gpus-per-task", "--cpus-per-gpu", "--mem-per-cpu", "--mem-per-gpu", "--tmp", "--ntasks-per-node"),
    ),
    _slurm("--ntasks", "-n"),
    _slurm("--partition", "-p"),
    _slurm("--constraint", "-C"),
    _slurm("--account", "-A"),
    *map(_slurm, ("--exclude", "--qos", "--array", "--output", "--error")),
)
_HOLDER_OPTIONS = (
    click.option("--job", metavar="NAME", help="A name to know the lease by."),
    click.option("--user", metavar="NAME", help="A token decides it instead. [default: your login name]"),
    click.option(
        "--team",
        metavar="NAME",
        help="For rules and quotas. A user's token decides it, and any other team is then refused.",
    ),
    click.option(
        "--priority", type=int, metavar="N", help="Higher goes first in the queue; rules may test it."
    ),
    click.option("--ttl", metavar="TIME", help="Time allowed between renewals. [default: 1h; for run, 2m]"),
    click.option(
        "--max-runtime", metavar="TIME", help="Time after which it cannot be renewed, and run ends the job."
    ),
    _slurm("--time", "-t", metavar="TIME", meaning="--max-runtime, such as 2:00:00 or 1-12:00:00"),
    _slurm("--job-name", "-J", metavar="NAME", meaning="--job"),
)


def request_options(command: Command) -> Command:
    return reduce(lambda inner, option: option(inner), reversed(_JOB_OPTIONS), holder_options(command))


def holder_options(command: Command) -> Command:
    return reduce(lambda inner, option: option(inner), reversed(_HOLDER_OPTIONS), command)


def request_body(file: BinaryIO | None, select: tuple[tuple[str, str], ...], **flags: Any) -> Json:
    """Returns the file's fields, overridden by the flags that were given."""
    flags["head"] = flags.pop("head_with") or flags["head"]
    labels = defaultdict(list)
    for key, value in select:
        labels[key].append(value)
    from_file = read_request(file) if file else {}
    request = from_file | given_fields({**flags, "select": labels}, from_file)
    click.get_current_context().meta[SENT_REQUEST] = request
    return request


def given_fields(flags: Json, earlier: Json | None = None) -> Json:
    """Returns the API's fields for the flags that were given. They will override those in `earlier`."""
    given = {name: value for name, value in flags.items() if value not in (None, (), {})}
    try:
        return slurm_forms.translate(given, lambda name: f"--{name.replace('_', '-')}", earlier)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


_NUMBERS = ("cpus", "workers", "priority", "ports", "latitude", "longitude")
_BOOLEANS = ("dry_run", "wait", "uneven", "colocate", "mix_models", "own_node", "head")
_CLIENT_ARGUMENTS = {"stopped", "timeout", "progress", "renewed"}  # Client would take these for its own


def read_request(file: BinaryIO) -> Json:
    """Only the layout is judged here. The allocator judges the fields, so the two cannot disagree."""
    reader = Reader()
    try:
        request = _file_fields(reader, "a request", compose(file.read(MAX_BYTES + 1), "gpus: 1"))
        if reader.problems:
            raise RulesError(reader.problems)
    except RulesError as error:
        lines = (f"{file.name}:{line}: {message}" for line, message in error.problems)
        raise click.ClickException("\n".join(lines)) from None
    if stray := sorted(request.keys() & _CLIENT_ARGUMENTS):
        raise click.UsageError(f"{stray[0]} is not a field of a request.")
    return request


def parser_for(key: str) -> Callable[[str], Any]:
    if key == "gpus":
        return slurm_forms.gpus
    return slurm_forms.number if key in _NUMBERS else BOOLEAN if key in _BOOLEANS else str


def _file_fields(reader: Reader, what: str, node: yaml.Node) -> Json:
    entries = reader.entries(node, what).items()
    fields = {key: _field(reader, key, value) for key, (_, value) in entries if not is_blank(value)}
    if reader.problems:
        return fields
    for key in [key for key in fields if key.replace("-", "_") in slurm_forms.NAMES]:
        fields[key.replace("-", "_")] = fields.pop(key)
    try:
        return slurm_forms.translate(fields, str)
    except ValueError as error:
        reader.report(node, str(error))
        return fields


def _field(reader: Reader, key: str, node: yaml.Node) -> Any:
    if key == "groups" and isinstance(node, yaml.SequenceNode):
        return [_file_fields(reader, "a group", item) for item in reader.items(node, key)]
    if key == "groups":
        return {
            name: _file_fields(reader, "a group", group)
            for name, (_, group) in reader.entries(node, key).items()
        }
    if key in ("total", "head", "near") and isinstance(node, yaml.MappingNode):
        return _file_fields(reader, key, node)
    return _plain(reader, key, node) if parser_for(key) is str else reader.value(node, key, parser_for(key))


def _plain(reader: Reader, key: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {name: _plain(reader, name, entry.value) for name, entry in reader.entries(node, key).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(reader, key, item) for item in reader.items(node, key)]
    return reader.value(node, key, str)
