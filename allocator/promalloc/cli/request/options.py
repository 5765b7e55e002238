"""Declares a request's flags, and builds the request from them and from a JSON or YAML file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import click
import yaml

from promalloc.cli.option_types import CommandDecorator, with_options
from promalloc.cli.request import values
from promalloc.cli.request.fields import ALIASES, FIELDS, SLURM_ONLY, Alias, FieldType, RequestField, flag_for
from promalloc.cli.request.slurm import translate
from promalloc.cli.request.suggestion import SENT_REQUEST
from promalloc.client import Json
from promalloc.model.units import parse_duration
from promalloc.rules.document import MAX_BYTES, RulesError, compose
from promalloc.rules.reader import BOOLEAN, Reader, is_blank

# `Client` takes these as its own arguments, so they would never reach the allocator to be refused.
_CLIENT_ARGUMENTS = {"stopped", "timeout", "progress", "renewed"}
_TEXT_PARSERS: dict[FieldType, Callable[[str], Any]] = {
    FieldType.NUMBER: values.number,
    FieldType.INTEGER: values.number,  # the allocator says if it must be whole
    FieldType.GPUS: values.gpus,
    FieldType.BOOLEAN: BOOLEAN,
}


def request_body(file: BinaryIO | None, select: tuple[tuple[str, str], ...], **flags: Any) -> Json:
    """Returns the file's fields, overridden by the flags that were given."""
    flags["head"] = flags.pop("head_with") or flags["head"]
    labels = defaultdict(list)
    for key, value in select:
        labels[key].append(value)
    from_file = _read_request_file(file) if file else {}
    request = from_file | fields_from_flags({**flags, "select": labels}, from_file)
    click.get_current_context().meta[SENT_REQUEST] = request
    return request


def fields_from_flags(flags: Json, from_file: Json | None = None) -> Json:
    """Returns the API's fields for the flags that were given. They will override those in `from_file`."""
    given = {name: value for name, value in flags.items() if value not in (None, (), {})}
    try:
        return translate(given, flag_for, from_file)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _read_request_file(file: BinaryIO) -> Json:
    """Reads a request file. Only its syntax is checked here, because the allocator validates the fields."""
    reader = Reader()
    try:
        request = _read_fields(reader, "a request", compose(file.read(MAX_BYTES + 1), "gpus: 1"))
        if reader.problems:
            raise RulesError(reader.problems)
    except RulesError as error:
        lines = (f"{file.name}:{line}: {message}" for line, message in error.problems)
        raise click.ClickException("\n".join(lines)) from None
    if reserved := sorted(request.keys() & _CLIENT_ARGUMENTS):
        raise click.UsageError(f"{reserved[0]} is not a field of a request.")
    return request


def _read_fields(reader: Reader, what: str, node: yaml.Node) -> Json:
    entries = reader.entries(node, what).items()
    fields = {key: _read_field(reader, key, value) for key, (_, value) in entries if not is_blank(value)}
    if reader.problems:
        return fields
    for key in [key for key in fields if key.replace("-", "_") in ALIASES]:
        fields[key.replace("-", "_")] = fields.pop(key)
    try:
        return translate(fields, str)
    except ValueError as error:
        reader.report(node, str(error))
        return fields


def _read_field(reader: Reader, key: str, node: yaml.Node) -> Any:
    if key == "groups" and isinstance(node, yaml.SequenceNode):
        return [_read_fields(reader, "a group", item) for item in reader.items(node, key)]
    if key == "groups":
        groups = reader.entries(node, key).items()
        return {name: _read_fields(reader, "a group", group) for name, (_, group) in groups}
    field = FIELDS.get(key)
    is_object = field and (field.type is FieldType.OBJECT or field.may_be_object)
    if is_object and isinstance(node, yaml.MappingNode):
        return _read_fields(reader, key, node)
    parse = _text_parser(key)
    return _read_as_text(reader, key, node) if parse is str else reader.value(node, key, parse)


def _read_as_text(reader: Reader, key: str, node: yaml.Node) -> Any:
    """Reads every scalar as a string, so that a team called `no` or a user called `010` keeps its name."""
    if isinstance(node, yaml.MappingNode):
        entries = reader.entries(node, key).items()
        return {name: _read_as_text(reader, name, entry.value) for name, entry in entries}
    if isinstance(node, yaml.SequenceNode):
        return [_read_as_text(reader, key, item) for item in reader.items(node, key)]
    return reader.value(node, key, str)


def _text_parser(key: str) -> Callable[[str], Any]:
    return _TEXT_PARSERS.get(FIELDS[key].type, str) if key in FIELDS else str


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
            fields[key] = _text_parser(key)(value)
    return translate(fields, str)


_FLAG_PARSERS = _TEXT_PARSERS | {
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


request_options = with_options(
    *_options([field for field in FIELDS.values() if field.help]),
    *map(_alias_option, SLURM_ONLY),
)
adopt_options = with_options(*_options([field for field in FIELDS.values() if field.for_adopt]))
