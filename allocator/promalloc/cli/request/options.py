"""Declares a request's flags, and builds the request from them, a file and the user's settings."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import click

from promalloc.cli.option_types import CommandDecorator, with_options
from promalloc.cli.request.fields import (
    FIELDS,
    SLURM_ONLY,
    TEXT_PARSERS,
    Alias,
    FieldType,
    RequestField,
    flag_for,
    text_parser,
)
from promalloc.cli.request.slurm import translate
from promalloc.cli.request.suggestion import SENT_REQUEST
from promalloc.client.errors import Json
from promalloc.client.settings import read_settings
from promalloc.model.units import parse_duration

# A default from the settings is dropped if the request has one of the fields that it would contradict.
_WHOLE_JOB = ("total", "groups")
_CONTRADICTED_BY = {
    **dict.fromkeys(("gpus", "vram"), ("gpus", "vram", *_WHOLE_JOB)),
    **dict.fromkeys(("cpus", "memory", "workers"), _WHOLE_JOB),
    **dict.fromkeys(_WHOLE_JOB, ("gpus", "vram", "cpus", "memory", "workers", *_WHOLE_JOB)),
}


def request_body(file: BinaryIO | None, **flags: Any) -> Json:
    """Returns the fields that the flags give, then those of the file, then those of the user's settings."""
    from_file, defaults = {}, {}
    if (in_settings := read_settings().request_fields) or file:
        from promalloc.cli.request import files  # it loads YAML, which most calls can do without

        from_file = files.read_request(file) if file else {}
        defaults = files.read_defaults(in_settings) if in_settings else {}
    request = _with_defaults(from_file | fields_from_flags(flags, defaults | from_file), defaults)
    click.get_current_context().meta[SENT_REQUEST] = request
    return request


def _with_defaults(request: Json, defaults: Json) -> Json:
    kept = {
        name: value for name, value in defaults.items() if not request.keys() & _CONTRADICTED_BY.get(name, ())
    }
    if not any((kept | request).get(name) for name in ("gpus", "vram", *_WHOLE_JOB)):
        kept = {name: value for name, value in kept.items() if name not in ("gpu_model", "min_gpu_memory")}
    return kept | request


def fields_from_flags(flags: Json, from_file: Json | None = None) -> Json:
    """Returns the API's fields for the flags that were given. They will override those in `from_file`."""
    flags, labels = dict(flags), defaultdict(list)
    flags["head"] = flags.pop("head_with", None) or flags.get("head")
    for key, value in flags.pop("select", ()):
        labels[key].append(value)
    given = {
        name: value for name, value in (flags | {"select": labels}).items() if value not in (None, (), {})
    }
    try:
        return translate(given, flag_for, from_file)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter("write KEY=VALUE, such as pool=training")
    return key.strip().casefold(), value


def _parse_object(text: str) -> Json:
    """Parses comma-separated KEY=VALUE pairs. A backslash escapes a comma inside a value."""
    fields: Json = {}
    for pair in filter(str.strip, re.split(r"(?<!\\),", text)):
        name, equals, value = (part.strip() for part in pair.replace("\\,", ",").partition("="))
        key = name.casefold().replace("-", "_")
        if equals and key.startswith("select."):
            fields.setdefault("select", {}).setdefault(name.partition(".")[2].casefold(), []).append(value)
        elif key == "select":
            raise click.BadParameter("write a label as select.KEY=VALUE, such as select.pool=training")
        elif equals and key in FIELDS and FIELDS[key].repeatable:
            fields.setdefault(key, []).append(value)
        elif not equals or key in fields:
            raise click.BadParameter("write each KEY=VALUE once, with commas between: cpus=8,memory=64GiB")
        else:
            fields[key] = text_parser(key)(value)
    return translate(fields, str)


_FLAG_PARSERS = TEXT_PARSERS | {
    FieldType.INTEGER: int,
    FieldType.LABELS: _parse_label,
    FieldType.OBJECT: _parse_object,
}
# These flags are not fields themselves. --help lists each after the field that it refines.
_COMPANION_FLAGS = {
    "head": click.option(
        "--head-with",
        type=_parse_object,
        metavar="FIELDS",
        help="Add a head with these resources, such as cpus=4,own_node=true.",
    ),
    "wait": click.option(
        "--wait-timeout", type=parse_duration, metavar="TIME", help="Like --wait, but with a time limit."
    ),
}


def _field_option(field: RequestField) -> CommandDecorator:
    names = (*(field.flags or [flag_for(field.name)]), field.name)
    if field.type is FieldType.BOOLEAN:
        return click.option(*names, is_flag=True, default=None, help=field.help)
    return click.option(
        *names,
        type=_FLAG_PARSERS.get(field.type, str),
        multiple=field.repeatable,
        metavar=field.metavar,
        help=field.help + (" May be repeated." if field.repeatable else ""),
    )


def _alias_option(alias: Alias, field: str = "") -> CommandDecorator:
    return click.option(
        *filter(None, (flag_for(alias.name), alias.short_flag)),
        multiple=alias.repeatable,
        metavar=alias.metavar or None,
        hidden=not alias.metavar,
        help=alias.help or f"Slurm's name for {flag_for(field)}.",
    )


def _options(fields: Sequence[RequestField]) -> Iterator[CommandDecorator]:
    for field in fields:
        yield _field_option(field)
        if field.name in _COMPANION_FLAGS:
            yield _COMPANION_FLAGS[field.name]
    yield from (_alias_option(alias, field.name) for field in fields for alias in field.aliases)


_FLAGGED = [field for field in FIELDS.values() if field.help]
# These say how a lease waits and lasts, so a reservation has none of them.
LEASE_TERMS = ("priority", "ttl", "max_runtime", "wait", "preemptible", "grace", "reservation", "resumes")


def _all_but(*names: str) -> CommandDecorator:
    fields = [field for field in _FLAGGED if field.name not in names]
    return with_options(
        *_options(fields), *(_alias_option(each) for each in SLURM_ONLY if each.name not in names)
    )


request_options = _all_but()
run_request_options = _all_but("grace", "resumes")  # a job's --grace is one of its launch options
# A submitted job always waits, and has an --array of its own.
submit_request_options = _all_but("grace", "resumes", "wait", "array")
reserve_options = _all_but(*LEASE_TERMS)
adopt_options = with_options(*_options([field for field in FIELDS.values() if field.for_adopt]))
