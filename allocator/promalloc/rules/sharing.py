"""Reads the parts of the rules file that say how the cluster is shared out, between people and over time."""

from collections.abc import Callable
from datetime import tzinfo
from typing import Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import yaml
from tzlocal import get_localzone

from promalloc.model.hours import Hours, parse_span
from promalloc.model.policy import Owner, QueueSettings, Quota, ReservationSettings
from promalloc.model.units import parse_duration, parse_number, parse_size, quoted, to_thousandths
from promalloc.rules.reader import BOOLEAN, Reader

MAX_QUEUE_LENGTH = 1_000_000
MAX_QUOTA = 1_000_000_000
_KINDS: tuple[Literal["team", "user"], ...] = ("team", "user")


def parse_zone(text: str) -> tzinfo:
    for name in available_timezones():
        if name.casefold() == text.casefold().replace(" ", "_"):
            return ZoneInfo(name)
    raise ValueError(f"{quoted(text)} is not a time zone: write one such as Europe/Berlin or UTC")


def read_hours(reader: Reader, node: yaml.Node | None, zone: tzinfo | None) -> Hours | None:
    """Reads `available`. With no `zone`, the hours are those of this machine's clock."""
    if node is None:
        return None
    if not (items := list(reader.one_or_many(node))):
        reader.report(node, "available is empty: give the hours, or drain the node")
    spans = tuple(filter(None, (reader.value(item, "available", parse_span) for item in items)))
    return Hours(spans, zone or get_localzone()) if spans else None


def read_owner(reader: Reader, node: yaml.Node | None) -> Owner | None:
    if node is None:
        return None
    if not isinstance(node, yaml.MappingNode) or len(node.value) != 1:
        reader.report(node, "owner needs one team or one user: write {team: vision} or {user: ann}")
        return None
    names = reader.section(node, "owner", _KINDS).values(dict.fromkeys(_KINDS, str))
    return next((Owner(kind, name) for kind, name in names.items()), None)


def read_reservations(reader: Reader, node: yaml.Node | None) -> ReservationSettings:
    parsers = {"max_share": _share, "max_ahead": parse_duration}
    return ReservationSettings(**reader.section(node, "reservations", parsers).values(parsers))


def read_queue(reader: Reader, node: yaml.Node | None) -> QueueSettings:
    parsers: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(("hold_for", "half_life", "min_runtime"), parse_duration),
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
        section = reader.section(item, "a quota", (*_KINDS, *parsers, "borrow"))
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
        quotas.append(Quota(kinds[0], pattern, limits, bool(section.get("borrow", BOOLEAN))))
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


def _share(text: str) -> float:
    share = parse_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 1:
        raise ValueError("it must be from 0% to 100%, such as 25%")
    return share
