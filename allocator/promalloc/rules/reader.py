"""Reads typed values from YAML nodes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import NamedTuple, TypeVar

import yaml

from promalloc.model.units import printable, quoted
from promalloc.rules.document import RulesError, RulesProblem

T = TypeVar("T")
MAX_PROBLEMS = 100


class Entry(NamedTuple):
    key: yaml.Node
    value: yaml.Node


class Reader:
    """Records each problem and carries on, so that one check reports them all."""

    def __init__(self) -> None:
        self.problems: list[RulesProblem] = []

    def report(self, node: yaml.Node, message: str) -> None:
        problem = RulesProblem(node.start_mark.line + 1, printable(message))
        if problem not in self.problems:
            self.problems.append(problem)
        if len(self.problems) >= MAX_PROBLEMS:
            raise RulesError(sorted(self.problems))

    def entries(self, node: yaml.Node | None, what: str) -> dict[str, Entry]:
        """Reads a mapping whose keys the operator chooses. Keys are trimmed and lower-cased."""
        if node is None or is_blank(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            self.report(node, f"{what} must be a mapping, written as `key: value`")
            return {}
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key_node, value in node.value:
            key = self.value(key_node, f"a key of {what}", str.casefold)
            if key == "<<":
                for source in self.one_or_many(value):
                    merged = self.entries(source, what) | merged
            elif key in own:
                first = own[key].key.start_mark.line + 1
                self.report(key_node, f"{quoted(key)} is already set on line {first}: keep one")
            elif key is not None:
                own[key] = Entry(key_node, value)
        return merged | own

    def section(self, node: yaml.Node | None, what: str, known: Collection[str]) -> "Section":
        """Reads a mapping that may have only the `known` keys, and reports any other."""
        values = {}
        for key, entry in self.entries(node, what).items():
            if key in known:
                values[key] = entry.value
            else:
                self.report(entry.key, f"unknown key {quoted(key)} in {what}: {hint(key, known)}")
        return Section(self, values)

    def items(self, node: yaml.Node | None, what: str) -> list[yaml.Node]:
        """Reads a list, and leaves out its blank items."""
        if isinstance(node, yaml.SequenceNode):
            return [item for item in node.value if not is_blank(item)]
        if node is not None and not is_blank(node):
            self.report(node, f"{what} must be a list: start each item with `- `")
        return []

    def one_or_many(self, node: yaml.Node) -> Iterator[yaml.Node]:
        yield from node.value if isinstance(node, yaml.SequenceNode) else [node]

    def value(self, node: yaml.Node, what: str, parse: Callable[[str], T]) -> T | None:
        """Parses one scalar, or reports the problem and returns None."""
        if not isinstance(node, yaml.ScalarNode):
            self.report(node, f"{what} must be one value, not a list or mapping; if it is text, quote it")
        elif is_blank(node) or not node.value.strip():
            self.report(node, f"{what} has no value: give one or remove it")
        else:
            try:
                # JSON escapes a character above U+FFFF as two halves, which YAML does not join.
                return parse(node.value.encode("utf-16", "surrogatepass").decode("utf-16").strip())
            except UnicodeError:
                self.report(node, f"{what}: a backslash escape is half a character: type the character")
            except ValueError as error:
                self.report(node, f"{what}: {error}")
        return None


class Section(NamedTuple):
    """A mapping whose keys have been checked."""

    reader: Reader
    nodes: Mapping[str, yaml.Node]

    def get(self, key: str, parse: Callable[[str], T]) -> T | None:
        return self.reader.value(self.nodes[key], key, parse) if key in self.nodes else None

    def values(self, parsers: Mapping[str, Callable[[str], T]]) -> dict[str, T]:
        """Parses each key with its parser, and returns those that are present and valid."""
        return {key: value for key, parse in parsers.items() if (value := self.get(key, parse)) is not None}


def hint(word: str, known: Collection[str]) -> str:
    """Suggests the known word that is closest to a misspelled one, or lists them all."""
    close = get_close_matches(word[:100], known, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(list(known)[:30])}"


def choice(options: Mapping[str, T]) -> Callable[[str], T]:
    """Returns a parser that accepts only the keys of `options`."""

    def parse(text: str) -> T:
        word = text.casefold()
        if word not in options:
            raise ValueError(f"{quoted(text)} is not known: {hint(word, options)}")
        return options[word]

    return parse


BOOLEAN = choice({"true": True, "false": False, "yes": True, "no": False})


def is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in ("", "~", "null")
