"""Reads the tests in `match`, `when`, `require` and `prefer`."""

from collections.abc import Callable, Mapping
from math import inf

import yaml

from promalloc.model.policy import Condition, Preference
from promalloc.model.selectors import Selector, ValueKind
from promalloc.model.units import parse_duration, parse_number, parse_size, quoted
from promalloc.rules.reader import Reader, choice, hint

# Field names and their kinds. A name that ends in ".KEY" stands for any key after the dot.
Fields = Mapping[str, ValueKind]


def read_conditions(
    reader: Reader, node: yaml.Node | None, what: str, fields: Fields
) -> tuple[Condition, ...]:
    """Reads a mapping of attribute names to tests. `fields` has the names that are allowed."""
    return tuple(
        Condition(field, _read_selector(reader, entry.value, field, kind))
        for field, entry in reader.entries(node, what).items()
        if (kind := _kind_of(reader, entry.key, field, fields))
    )


def read_preferences(reader: Reader, node: yaml.Node | None, fields: Fields) -> tuple[Preference, ...]:
    """Reads the list under `prefer`."""
    preferences = []
    for item in reader.items(node, "prefer"):
        known_problems = len(reader.problems)
        section = reader.section(item, "a preference", ("low", "high", "match", "weight"))
        weight = section.get("weight", _weight) or 1.0
        if len(section.nodes.keys() - {"weight"}) != 1 and len(reader.problems) == known_problems:
            reader.report(item, "a preference needs exactly one of low, high and match")
        conditions = read_conditions(reader, section.nodes.get("match"), "match", fields)
        if "match" in section.nodes and not conditions and len(reader.problems) == known_problems:
            reader.report(item, "match is empty: give it a test, such as {label.pool: servers}")
        preferences += [Preference(each.field, weight, selector=each.selector) for each in conditions]
        for direction in ("low", "high"):
            if field := section.get(direction, str.casefold):
                kind = _kind_of(reader, section.nodes[direction], field, fields)
                if kind and kind.textual and not field.startswith("label."):
                    reader.report(item, f"{field} is text, which has no order: use match: {{{field}: ...}}")
                preferences.append(Preference(field, weight, low=direction == "low"))
    return tuple(preferences)


def _kind_of(reader: Reader, node: yaml.Node, field: str, fields: Fields) -> ValueKind | None:
    """Returns an attribute's kind, or reports its name as unknown and returns None."""
    prefix, _, key = field.partition(".")
    kind = fields.get(field) or (fields.get(f"{prefix}.KEY") if key else None)
    if kind is None and prefix == "signal" and "cpu.free" in fields:
        signals = [name for name in fields if name.startswith("signal.")]
        remedy = hint(field, signals) if signals else "define it under signals"
        reader.report(node, f"unknown signal {quoted(key)}: {remedy}")
    elif kind is None:
        known = [name.replace(".KEY", f".{key or 'KEY'}") for name in fields]
        reader.report(node, f"unknown field {quoted(field)}: {hint(field, known)}")
    return kind


def _read_selector(reader: Reader, node: yaml.Node, field: str, kind: ValueKind) -> Selector:
    """Reads one test: a value, a list of values, or a mapping of min, max, not and missing."""
    number = _number_parser(kind)

    def values(node: yaml.Node) -> tuple[str | float, ...]:
        items = list(reader.one_or_many(node))
        if not items:
            reader.report(node, f"{field} has an empty list: give at least one value")
        parsed = (reader.value(item, field, str if kind.textual else number) for item in items)
        return tuple(value for value in parsed if isinstance(value, str | int | float))

    if not isinstance(node, yaml.MappingNode):
        return Selector(kind, any_of=values(node))
    section = reader.section(node, f"the test of {field}", ("min", "max", "not", "missing"))
    if not node.value:
        reader.report(node, f"{field} has an empty test: give min, max, not or missing")
    least, most = section.get("min", number), section.get("max", number)
    if least is not None and most is not None and least > most:
        reader.report(node, f"{field}: min is above max, so nothing can pass: swap them")
    return Selector(
        kind,
        none_of=values(section.nodes["not"]) if "not" in section.nodes else (),
        least=-inf if least is None else least,
        most=inf if most is None else most,
        allow_missing=section.get("missing", choice({"allow": True, "deny": False})),
    )


def _number_parser(kind: ValueKind) -> Callable[[str], float]:
    if kind is ValueKind.SIZE:
        return parse_size
    return {ValueKind.DURATION: parse_duration, ValueKind.RATIO: _ratio}.get(kind, parse_number)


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
