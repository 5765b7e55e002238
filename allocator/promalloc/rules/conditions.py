"""Defines the syntax of a rules file's conditions: its `match`, `when`, `require` and `prefer` blocks."""

import re
from collections.abc import Mapping
from math import inf
from typing import NamedTuple

import yaml

from promalloc.cluster.attributes import (
    NODE_ATTRIBUTES,
    REQUEST_ATTRIBUTES,
    SIGNAL_PREFIX,
    FromNodeConfig,
    FromRequest,
    NodeAttribute,
)
from promalloc.model.policy import Condition, Preference
from promalloc.model.selectors import Selector, ValueKind
from promalloc.model.units import parse_number, quoted
from promalloc.rules.reader import Reader, hint
from promalloc.rules.syntax import (
    Key,
    ListOf,
    OneOrMany,
    Parsed,
    Record,
    Scalar,
    Schema,
    choice,
    duration,
    number,
    size,
    text,
)

_ANY_SIGNAL = f"{SIGNAL_PREFIX}KEY"


class Tests(NamedTuple):
    """A mapping of attribute names to tests. A name that ends in ".KEY" stands for any key after the dot."""

    attributes: Mapping[str, FromRequest | NodeAttribute]
    open_ended: Mapping[str, ValueKind]

    @property
    def fields(self) -> dict[str, ValueKind]:
        return {name: each.kind for name, each in self.attributes.items()} | dict(self.open_ended)

    def read(self, reader: Reader, node: yaml.Node, key: str) -> tuple[Condition, ...]:
        return tuple(
            reader.located(Condition(field, _read_test(reader, entry.value, field, kind)), entry.key)
            for field, entry in reader.entries(node, key).items()
            if (kind := self.kind_of(reader, entry.key, field))
        )

    def schema(self) -> Schema:
        tests = {name: {"$ref": f"#/definitions/{kind}-test"} for name, kind in self.fields.items()}
        open_ended = {name for name in tests if name.endswith(".KEY")}
        return {
            "type": ["object", "null"],
            "properties": {name: test for name, test in tests.items() if name not in open_ended},
            "patternProperties": {f"^{re.escape(name[:-3])}.": tests[name] for name in sorted(open_ended)},
            "additionalProperties": False,
        }

    def kind_of(self, reader: Reader, node: yaml.Node, field: str) -> ValueKind | None:
        """Returns an attribute's kind, or reports its name as unknown and returns None."""
        fields, (prefix, _, key) = self.fields, field.partition(".")
        signals = [SIGNAL_PREFIX + name for name in reader.top_level.get("signals", ())]
        if has_signals := fields.pop(_ANY_SIGNAL, None):
            fields |= dict.fromkeys(signals, has_signals)
        kind = fields.get(field) or (fields.get(f"{prefix}.KEY") if key else None)
        if kind is None and prefix == "signal" and has_signals:
            remedy = hint(field, signals) if signals else "define it under signals"
            reader.report(node, f"unknown signal {quoted(key)}: {remedy}")
        elif kind is None:
            known = [name.replace(".KEY", f".{key or 'KEY'}") for name in fields]
            reader.report(node, f"unknown field {quoted(field)}: {hint(field, known)}")
        return kind


_LABELS = {"label.KEY": ValueKind.TEXT}
REQUEST_TESTS = Tests(REQUEST_ATTRIBUTES, {"select.KEY": ValueKind.TEXT})
NODE_TESTS = Tests(NODE_ATTRIBUTES, _LABELS | {_ANY_SIGNAL: ValueKind.NUMBER})
MATCH_TESTS = Tests(
    {
        name: each
        for name, each in NODE_ATTRIBUTES.items()
        if isinstance(each, FromNodeConfig) and each.kind.textual
    },
    _LABELS,
)


def schemas_of_tests() -> Schema:
    """Returns the schema of a test of each kind of value, under the name by which `Tests` refers to it."""
    return {
        f"{kind}-test": {"anyOf": [_values("", kind).schema(), _long_test("", kind).schema()]}
        for kind in ValueKind
    }


def _read_test(reader: Reader, node: yaml.Node, field: str, kind: ValueKind) -> Selector:
    """Reads one test: a value, a list of values, or a mapping of min, max, not and missing."""
    if isinstance(node, yaml.MappingNode):
        selector: Selector = _long_test(field, kind).read(reader, node, field)
        return selector
    return Selector(kind, any_of=_values(field, kind).read(reader, node, field))


def _values(field: str, kind: ValueKind) -> OneOrMany:
    item = text() if kind.textual else _amount(kind)
    return OneOrMany(item, if_empty=f"{field} has an empty list: give at least one value")


def _long_test(field: str, kind: ValueKind) -> Record:
    def build(test: Parsed) -> Selector:
        least, most = test.values.get("min", -inf), test.values.get("max", inf)
        if not test.node.value:
            test.report(f"{field} has an empty test: give min, max, not or missing")
        if least > most:
            test.report(f"{field}: min is above max, so nothing can pass: swap them")
        return Selector(kind, (), test.values.get("not", ()), least, most, test.values.get("missing"))

    keys = {
        "min": Key(_amount(kind), "The lowest value that passes"),
        "max": Key(_amount(kind), "The highest value that passes"),
        "not": Key(_values(field, kind), "Values that do not pass"),
        "missing": Key(choice({"allow": True, "deny": False}), "Whether an unknown value passes"),
    }
    return Record(f"the test of {field}", keys, build)


def _amount(kind: ValueKind) -> Scalar:
    special = {ValueKind.SIZE: size(), ValueKind.DURATION: duration(), ValueKind.RATIO: number(_ratio)}
    return special.get(kind, number())


def _ratio(text: str) -> float:
    ratio = parse_number(text)
    if not 0 <= ratio <= 1:
        raise ValueError(f"it goes from 0 to 1: write {ratio / 100:g} for {text}%")
    return ratio


def _weight(text: str) -> float:
    weight = parse_number(text)
    if not 0 < weight <= 1e6:
        raise ValueError("it must be above 0 and at most 1000000; to reverse a preference, swap low and high")
    return weight


def _preferences(item: Parsed) -> list[Preference]:
    reader, weight, conditions = item.reader, item.values.get("weight", 1.0), item.values.get("match", ())
    if len(item.nodes.keys() - {"weight"}) != 1:
        item.report_missing("a preference needs exactly one of low, high and match")
    elif "match" in item.nodes and not reader.entries(item.nodes["match"], "match"):
        item.report("match is empty: give it a test, such as {label.pool: servers}")
    found = [Preference(each.field, weight, selector=each.selector) for each in conditions]
    for direction in ("low", "high"):
        if field := item.values.get(direction):
            kind = NODE_TESTS.kind_of(reader, item.nodes[direction], field)
            if kind and kind.textual and not field.startswith("label."):
                item.report(f"{field} is text, which has no order: use match: {{{field}: ...}}")
            found.append(Preference(field, weight, low=direction == "low"))
    return [reader.located(each, item.node) for each in found]


PREFERENCES = ListOf(
    Record(
        "a preference",
        {
            "low": Key(text(str.casefold), "Prefer low values of this attribute"),
            "high": Key(text(str.casefold), "Prefer high values of this attribute"),
            "match": Key(NODE_TESTS, "Prefer the nodes and GPUs that pass these tests"),
            "weight": Key(number(_weight), "How much this counts beside other preferences; 1 by default"),
        },
        _preferences,
    ),
    finish=lambda _, lists: [each for some in lists for each in some],
)
