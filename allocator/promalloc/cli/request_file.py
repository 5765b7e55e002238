"""A request from a JSON or YAML file, as people really save them."""

from typing import Any, BinaryIO

import click
import yaml

from promalloc.client import Json
from promalloc.core.units import parse_number
from promalloc.rules.document import MAX_BYTES, RulesError, compose
from promalloc.rules.reader import BOOLEAN, Reader, is_blank

_NUMBERS = ("gpus", "cpus", "workers", "priority")


def read_request(file: BinaryIO) -> Json:
    """Only the layout is judged here. The allocator judges the fields, so the two cannot disagree."""
    reader = Reader()
    try:
        entries = reader.entries(compose(file.read(MAX_BYTES + 1), "gpus: 1"), "a request")
        request = {key: _field(reader, key, node) for key, (_, node) in entries.items() if not is_blank(node)}
        if reader.problems:
            raise RulesError(reader.problems)
    except RulesError as error:
        lines = (f"{file.name}:{line}: {message}" for line, message in error.problems)
        raise click.ClickException("\n".join(lines)) from None
    return request


def number(text: str) -> float:
    value = parse_number(text)
    return int(value) if value.is_integer() else value


def _field(reader: Reader, key: str, node: yaml.Node) -> Any:
    if key in _NUMBERS:
        return reader.value(node, key, number)
    return reader.value(node, key, BOOLEAN) if key == "dry_run" else _plain(reader, key, node)


def _plain(reader: Reader, key: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {name: _plain(reader, name, entry.value) for name, entry in reader.entries(node, key).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(reader, key, item) for item in reader.items(node, key)]
    return reader.value(node, key, str)
