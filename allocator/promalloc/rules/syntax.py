"""The building blocks from which a YAML file's syntax is declared.

Each block both reads its part of a file and describes that part as JSON Schema. So the loader and the schema
for editors come from one declaration, and cannot disagree.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import yaml

from promalloc.model.units import parse_duration, parse_number, parse_size, quoted
from promalloc.rules import reader as reading
from promalloc.rules.reader import Reader

Schema = dict[str, Any]


class Syntax(Protocol):
    def read(self, reader: Reader, node: yaml.Node, key: str) -> Any:
        """Parses `node`, the YAML value of `key`. If it is bad, reports why and may return None."""

    def schema(self) -> Schema:
        """Returns the JSON Schema of what `read` accepts."""


class Scalar(NamedTuple):
    """One value. `parse` raises ValueError with advice."""

    parse: Callable[[str], Any]
    description: Schema

    def read(self, reader: Reader, node: yaml.Node, key: str) -> Any:
        return reader.value(node, key, self.parse)

    def schema(self) -> Schema:
        return self.description


# An editor reads `8` as a number and `no` as a boolean, where the loader reads both as text.
def text(parse: Callable[[str], Any] = str) -> Scalar:
    return Scalar(parse, {"type": ["string", "number", "boolean"]})


def number(parse: Callable[[str], Any] = parse_number) -> Scalar:
    return Scalar(parse, {"type": ["number", "string"], "pattern": r"^\s*[-+]?[0-9.][-+0-9.eE]*\s*%?\s*$"})


def size(parse: Callable[[str], Any] = parse_size) -> Scalar:
    pattern = r"^\s*[0-9.]+\s*([bB]|[kKmMgGtTpP][iI]?[bB]?)\s*$"
    return Scalar(parse, {"type": "string", "pattern": pattern, "examples": ["8GiB"]})


def duration(parse: Callable[[str], Any] = parse_duration, or_word: str = "0") -> Scalar:
    """Returns the syntax of a duration, or of the one word that may stand in its place."""
    pattern = rf"^\s*({or_word}|([0-9.]+\s*(ms|min|[smhdwSMHDW])\s*)+|[0-9]+[-:][0-9:]+)\s*$"
    return Scalar(parse, {"type": ["string", "integer"], "pattern": pattern, "examples": ["1h30m"]})


def choice(options: Mapping[str, Any]) -> Scalar:
    return Scalar(reading.choice(options), {"enum": list(options)})


BOOLEAN = Scalar(reading.BOOLEAN, {"enum": [True, False, "yes", "no"]})


class OneOrMany(NamedTuple):
    """One value or a list of values, read as a tuple with no repeats."""

    item: Scalar
    if_empty: str | None = None  # the problem with an empty list, if it is one

    def read(self, reader: Reader, node: yaml.Node, key: str) -> tuple[Any, ...]:
        if not (items := list(reader.one_or_many(node))) and self.if_empty:
            reader.report(node, self.if_empty)
        values = (self.item.read(reader, item, key) for item in items)
        return tuple(dict.fromkeys(value for value in values if value is not None))

    def schema(self) -> Schema:
        return {"anyOf": [self.item.schema(), {"type": "array", "items": self.item.schema()}]}


class ListOf(NamedTuple):
    """A list, read as a tuple. `finish` checks or completes the items together."""

    item: Syntax
    finish: Callable[[Reader, list[Any]], list[Any]] = lambda _, items: items

    def read(self, reader: Reader, node: yaml.Node, key: str) -> tuple[Any, ...]:
        values = (self.item.read(reader, item, key) for item in reader.items(node, key))
        return tuple(self.finish(reader, [value for value in values if value is not None]))

    def schema(self) -> Schema:
        return {"type": ["array", "null"], "items": self.item.schema()}


class MapOf(NamedTuple):
    """A mapping whose keys the user chooses. They are read in lower case."""

    value: Syntax

    def read(self, reader: Reader, node: yaml.Node, key: str) -> dict[str, Any]:
        entries = reader.entries(node, key).items()
        return reader.located(
            {name: self.value.read(reader, entry.value, name) for name, entry in entries}, node
        )

    def schema(self) -> Schema:
        return {"type": ["object", "null"], "additionalProperties": self.value.schema()}


class Key(NamedTuple):
    syntax: Syntax
    help: str


class Parsed(NamedTuple):
    """A mapping that has been read, as a `Record` gives it to its `build` function."""

    reader: Reader
    node: yaml.Node
    key: str  # under which it stands
    nodes: Mapping[str, yaml.Node]  # of every known key that it has
    values: dict[str, Any]  # of those whose value is valid
    has_only_known_keys: bool

    def report(self, message: str) -> None:
        self.reader.report(self.node, message)

    def report_missing(self, message: str) -> None:
        """Reports that a key is missing, unless it may be a misspelt one that has been reported already."""
        if self.has_only_known_keys:
            self.report(message)


class Record(NamedTuple):
    """A mapping with fixed keys, which are read in the order of `keys`. `what` names it in messages.

    In `what`, the word KEY stands for the key that the mapping is under.
    """

    what: str
    keys: Mapping[str, Key]
    build: Callable[[Parsed], Any] = lambda parsed: parsed.values
    required: Sequence[str] = ()  # for the schema only, since `build` can give better advice

    def read(self, reader: Reader, node: yaml.Node, key: str, values: dict[str, Any] | None = None) -> Any:
        """Reads the mapping. Each value is put in `values` as soon as it has been read."""
        problems, values = len(reader.problems), {} if values is None else values
        nodes = reader.section(node, self.what.replace("KEY", quoted(key)), self.keys)
        has_only_known_keys = len(reader.problems) == problems
        for name, each in self.keys.items():
            if name in nodes and (value := each.syntax.read(reader, nodes[name], name)) is not None:
                values[name] = value
        return reader.located(self.build(Parsed(reader, node, key, nodes, values, has_only_known_keys)), node)

    def schema(self) -> Schema:
        properties = {
            name: {"description": key.help, **key.syntax.schema()} for name, key in self.keys.items()
        }
        kinds = (
            {"type": "object", "required": list(self.required)}
            if self.required
            else {"type": ["object", "null"]}
        )
        return kinds | {"properties": properties, "additionalProperties": False}
