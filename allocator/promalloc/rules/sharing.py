"""Reads `queue` and `quotas`, which say how a full fleet is shared."""

from collections.abc import Callable
from typing import Any, Literal

import yaml

from promalloc.model.policy import QueueSettings, Quota
from promalloc.model.units import parse_duration, parse_number, parse_size, quoted, to_thousandths
from promalloc.rules.reader import Reader

MAX_QUEUE_LENGTH = 1_000_000
MAX_QUOTA = 1_000_000_000
_KINDS: tuple[Literal["team", "user"], ...] = ("team", "user")


def read_queue(reader: Reader, node: yaml.Node | None) -> QueueSettings:
    parsers: dict[str, Callable[[str], Any]] = {
        "hold_for": parse_duration,
        "max_length": _length,
        "max_per_user": _length,
    }
    return QueueSettings(**reader.section(node, "queue", parsers).values(parsers))


def read_quotas(reader: Reader, node: yaml.Node | None) -> tuple[Quota, ...]:
    parsers: dict[str, Callable[[str], int]] = {"gpus": _amount, "cpus": _amount, "memory": parse_size}
    quotas = []
    first_lines: dict[tuple[str, str, str], int] = {}
    for item in reader.items(node, "quotas"):
        known_problems = len(reader.problems)
        section = reader.section(item, "a quota", (*_KINDS, *parsers))
        kinds = [kind for kind in _KINDS if kind in section.nodes]
        if len(reader.problems) == known_problems:  # else a misspelt key would be reported twice
            if len(kinds) != 1:
                reader.report(
                    item, 'a quota needs exactly one of team and user: for each user, write user: "*"'
                )
            if not section.nodes.keys() & parsers.keys():
                reader.report(item, "a quota needs a limit: give gpus, cpus or memory")
        limits = section.values(parsers)
        if len(kinds) != 1 or not (pattern := section.get(kinds[0], str)):
            continue
        for resource in limits:
            key, limit = (kinds[0], pattern.casefold(), resource), section.nodes[resource]
            if key in first_lines:
                twice = f"{kinds[0]} {quoted(pattern)} already has a quota of {resource}"
                reader.report(limit, f"{twice} on line {first_lines[key]}: keep one")
            first_lines.setdefault(key, limit.start_mark.line + 1)
        quotas.append(Quota(kinds[0], pattern, **limits))
    return tuple(quotas)


def _length(text: str) -> int:
    number = parse_number(text)
    if not number.is_integer() or not 0 <= number <= MAX_QUEUE_LENGTH:
        raise ValueError(f"it must be a whole number from 0 to {MAX_QUEUE_LENGTH}")
    return int(number)


def _amount(text: str) -> int:
    if parse_number(text) > MAX_QUOTA:
        raise ValueError(f"it must be at most {MAX_QUOTA}: for no limit, leave it out")
    return to_thousandths(parse_number(text))
