"""Reads typed values from YAML nodes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple, TypeVar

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
        self.top_level: dict[str, Any] = {}  # the values read so far, on which later ones may depend
        self._lines: dict[
            int, tuple[object, int]
        ] = {}  # each value is kept alive, so that its id stays its own

    def located(self, value: T, node: yaml.Node) -> T:
        """Remembers the line on which a value was written, and returns the value."""
        return self.located_at(value, node.start_mark.line + 1)

    def located_at(self, value: T, line: int) -> T:
        self._lines[id(value)] = value, line
        return value

    def line_of(self, value: object) -> int:
        return self._lines[id(value)][1]

    def report(self, node: yaml.Node, message: str) -> None:
        self.report_at(node.start_mark.line + 1, message)

    def report_at(self, line: int, message: str) -> None:
        problem = RulesProblem(line, printable(message))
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

    def section(self, node: yaml.Node | None, what: str, known: Collection[str]) -> dict[str, yaml.Node]:
        """Reads a mapping that may have only the `known` keys, and reports any other."""
        values = {}
        for key, entry in self.entries(node, what).items():
            if key in known:
                values[key] = entry.value
            else:
                self.report(entry.key, f"unknown key {quoted(key)} in {what}: {hint(key, known)}")
        return values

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
