"""Reads a request's fields from a JSON or YAML file, and their defaults from the user's settings."""

from typing import Any, BinaryIO

import click
import yaml

from promalloc.cli.request.fields import ALIASES, FIELDS, FieldType, text_parser
from promalloc.cli.request.slurm import translate
from promalloc.client.errors import Json
from promalloc.client.settings import KEYS, reporting_problems, settings_path
from promalloc.model.units import quoted
from promalloc.rules.document import MAX_BYTES, compose
from promalloc.rules.reader import Reader, hint, is_blank

# `Client` takes these as its own arguments, so they would never reach the allocator to be refused.
_CLIENT_ARGUMENTS = {"stopped", "timeout", "progress", "renewed"}
_SETTABLE = [name for name, field in FIELDS.items() if field.help]


def read_request(file: BinaryIO) -> Json:
    """Reads a request file. Only its syntax is checked here, because the allocator validates the fields."""
    with reporting_problems(getattr(file, "name", "-")) as reader:
        request = read_fields(reader, "a request", compose(file.read(MAX_BYTES + 1), "gpus: 1"))
    if reserved := sorted(request.keys() & _CLIENT_ARGUMENTS):
        raise click.UsageError(f"{reserved[0]} is not a field of a request.")
    return request


def read_defaults(node: yaml.Node) -> Json:
    """Reads the request fields of the settings file."""
    with reporting_problems(settings_path()) as reader:
        for key, entry in reader.entries(node, "the settings").items():
            if key not in _SETTABLE and key.replace("-", "_") not in ALIASES:
                advice = hint(key, [*KEYS, *_SETTABLE])
                reader.report(entry.key, f"{quoted(key)} is neither a setting nor a request field: {advice}")
        return read_fields(reader, "the settings", node)


def read_fields(reader: Reader, what: str, node: yaml.Node) -> Json:
    """Reads a mapping of request fields, and translates those that are written in Slurm's way."""
    problems, entries = len(reader.problems), reader.entries(node, what).items()
    fields = {key: _read_field(reader, key, value) for key, (_, value) in entries if not is_blank(value)}
    if len(reader.problems) > problems:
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
        return [read_fields(reader, "a group", item) for item in reader.items(node, key)]
    if key == "groups":
        groups = reader.entries(node, key).items()
        return {name: read_fields(reader, "a group", group) for name, (_, group) in groups}
    field = FIELDS.get(key)
    is_object = field and (field.type is FieldType.OBJECT or field.may_be_object)
    if is_object and isinstance(node, yaml.MappingNode):
        return read_fields(reader, key, node)
    parse = text_parser(key)
    return _read_as_text(reader, key, node) if parse is str else reader.value(node, key, parse)


def _read_as_text(reader: Reader, key: str, node: yaml.Node) -> Any:
    """Reads every scalar as a string, so that a team called `no` or a user called `010` keeps its name."""
    if isinstance(node, yaml.MappingNode):
        entries = reader.entries(node, key).items()
        return {name: _read_as_text(reader, name, entry.value) for name, entry in entries}
    if isinstance(node, yaml.SequenceNode):
        return [_read_as_text(reader, key, item) for item in reader.items(node, key)]
    return reader.value(node, key, str)
