"""Reads version 1 of the rules file. `promalloc rules check` and the running allocator share this loader."""

import re
from collections.abc import Callable
from datetime import tzinfo
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any, TypeVar

import yaml

from promalloc.cluster.attributes import NODE_ATTRIBUTES, REQUEST_ATTRIBUTES, SIGNAL_PREFIX, FromNodeConfig
from promalloc.model.node import label_key
from promalloc.model.policy import (
    MAX_STALE_AFTER,
    NodeEntry,
    Policy,
    Rule,
    SignalQuery,
    Strategy,
    TelemetrySettings,
)
from promalloc.model.request import MAX_CPUS, MAX_GPUS, MAX_PRIORITY, Request
from promalloc.model.selectors import ValueKind
from promalloc.model.units import (
    parse_duration,
    parse_number,
    parse_size,
    quoted,
    to_gpu_thousandths,
    to_thousandths,
)
from promalloc.rules.conditions import Fields, read_conditions, read_preferences
from promalloc.rules.document import RulesError, compose
from promalloc.rules.promql import checked_query
from promalloc.rules.reader import BOOLEAN, Reader, Section, choice
from promalloc.rules.sharing import (
    parse_zone,
    read_hours,
    read_owner,
    read_queue,
    read_quotas,
    read_reservations,
)

T = TypeVar("T")
_SOURCES = ("promalloc", "dcgm", "nvidia-smi")
_MATCH_FIELDS = {
    name: attribute.kind
    for name, attribute in NODE_ATTRIBUTES.items()
    if isinstance(attribute, FromNodeConfig) and attribute.kind.textual
} | {"label.KEY": ValueKind.TEXT}
_TOP_KEYS = (
    *("version", "timezone", "telemetry", "signals", "nodes", "rules"),
    *("discovery", "queue", "quotas", "reservations"),
)
_NODE_KEYS = ("match", "labels", "head_eligible", "idle_below", "reserve", "owner", "available")
_RULE_KEYS = (
    *("name", "when", "require", "same", "prefer", "strategy"),
    *("defaults", "max_runtime", "reclaim_idle", "deny", "preemptible", "max_priority"),
)
_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`)\s*"""


def load_policy(content: bytes) -> Policy:
    """Returns the policy in a file's content, or raises RulesError with every problem found."""
    root, reader = compose(content, "version: 1"), Reader()
    top = reader.section(root, "the file", _TOP_KEYS)
    if top.get("version", _version) is None and "version" not in top.nodes:
        reader.report(root, "version is missing: add `version: 1`")
    signals = _read_signals(reader, top.nodes.get("signals"))
    fields = {name: each.kind for name, each in NODE_ATTRIBUTES.items()} | {"label.KEY": ValueKind.TEXT}
    fields |= {SIGNAL_PREFIX + name: ValueKind.NUMBER for name in signals}
    zone = top.get("timezone", parse_zone)
    policy = Policy(
        _read_telemetry(reader, top.nodes.get("telemetry")),
        signals,
        tuple(_read_node_entry(reader, item, zone) for item in reader.items(top.nodes.get("nodes"), "nodes")),
        _read_rules(reader, top.nodes.get("rules"), fields),
        _each(
            reader, reader.section(top.nodes.get("discovery"), "discovery", ("accept",)), "accept", _subnet
        ),
        read_queue(reader, top.nodes.get("queue")),
        read_quotas(reader, top.nodes.get("quotas")),
        read_reservations(reader, top.nodes.get("reservations")),
    )
    if reader.problems:
        raise RulesError(sorted(reader.problems))
    return policy


def _read_telemetry(reader: Reader, node: yaml.Node | None) -> TelemetrySettings:
    parsers: dict[str, Callable[[str], Any]] = {
        "selector": _matchers,
        "stale_after": _stale_after,
        "steady_for": _at_most_an_hour,
        "idle_below": _positive_size,
        "warm_up": parse_duration,
        "probe": choice({"auto": None, "enabled": True, "disabled": False}),
    }
    section = reader.section(node, "telemetry", (*parsers, "sources", "helpers"))
    values = section.values(parsers)
    if sources := _each(reader, section, "sources", choice({name: name for name in _SOURCES})):
        values["sources"] = sources
    return TelemetrySettings(**values, helpers=_each(reader, section, "helpers", str))


def _read_signals(reader: Reader, node: yaml.Node | None) -> dict[str, SignalQuery]:
    signals = {}
    for name, entry in reader.entries(node, "signals").items():
        section = reader.section(entry.value, f"signal {quoted(name)}", ("query", "missing"))
        query = None
        if "query" in section.nodes:
            query = reader.value(section.nodes["query"], f"the query of signal {quoted(name)}", checked_query)
        else:
            reader.report(entry.key, f"signal {quoted(name)} needs a query: write {{query: 'PROMQL'}}")
        signals[name] = SignalQuery(query or "", section.get("missing", parse_number))
    return signals


def _read_node_entry(reader: Reader, node: yaml.Node, zone: tzinfo | None) -> NodeEntry:
    section = reader.section(node, "a nodes entry", _NODE_KEYS)
    reserve = reader.section(section.nodes.get("reserve"), "reserve", ("cpus", "memory"))
    labels = reader.entries(section.nodes.get("labels"), "labels")
    return NodeEntry(
        match=read_conditions(reader, section.nodes.get("match"), "match", _MATCH_FIELDS),
        labels={key: reader.value(entry.value, quoted(key), str) or "" for key, entry in labels.items()},
        head_eligible=section.get("head_eligible", BOOLEAN),
        idle_below=section.get("idle_below", _positive_size),
        reserve_cpus=reserve.get("cpus", _cpus),
        reserve_memory=reserve.get("memory", parse_size),
        owner=read_owner(reader, section.nodes.get("owner")),
        hours=read_hours(reader, section.nodes.get("available"), zone),
    )


def _read_rules(reader: Reader, node: yaml.Node | None, fields: Fields) -> tuple[Rule, ...]:
    rules: dict[str, Rule] = {}
    when = {name: each.kind for name, each in REQUEST_ATTRIBUTES.items()} | {"select.KEY": ValueKind.TEXT}
    for position, item in enumerate(reader.items(node, "rules"), start=1):
        section = reader.section(item, "a rule", _RULE_KEYS)
        name = section.get("name", _rule_name) or f"rule-{position}"
        if name in rules:
            reader.report(item, f"another rule is named {quoted(name)}: refusals need to tell them apart")
        strategies = {str(strategy): strategy for strategy in Strategy}
        rules[name] = Rule(
            name,
            when=read_conditions(reader, section.nodes.get("when"), "when", when),
            require=read_conditions(reader, section.nodes.get("require"), "require", fields),
            prefer=read_preferences(reader, section.nodes.get("prefer"), fields),
            strategy=section.get("strategy", choice(strategies)),
            defaults=_read_defaults(reader, section.nodes.get("defaults")),
            max_runtime=section.get("max_runtime", _lease_time),
            deny=section.get("deny", _denial),
            same=_each(reader, section, "same", label_key),
            reclaim_idle=section.get("reclaim_idle", _idle_time),
            preemptible=section.get("preemptible", BOOLEAN),
            max_priority=section.get("max_priority", _priority),
        )
    return tuple(rules.values())


def _each(reader: Reader, section: Section, key: str, parse: Callable[[str], T]) -> tuple[T, ...]:
    """Reads one value or a list of values, and drops repeats."""
    items = reader.one_or_many(section.nodes[key]) if key in section.nodes else ()
    return tuple(dict.fromkeys(value for item in items if (value := reader.value(item, key, parse))))


def _read_defaults(reader: Reader, node: yaml.Node | None) -> Request:
    parsers: dict[str, Callable[[str], Any]] = {
        "gpus": _gpus,
        "vram": _positive_size,
        "cpus": _cpus,
        **dict.fromkeys(("memory", "disk", "min_gpu_memory"), parse_size),
        "priority": _priority,
        **dict.fromkeys(("ttl", "max_runtime"), _lease_time),
    }
    section = reader.section(node, "defaults", (*parsers, "gpu_model"))
    if node and {"gpus", "vram"} <= section.nodes.keys():
        reader.report(node, "defaults has both gpus and vram: keep one")
    return Request(**section.values(parsers), gpu_model=_each(reader, section, "gpu_model", str) or None)


def _version(text: str) -> int:
    if text != "1":
        raise ValueError(f"this promalloc reads version 1, not {quoted(text)}: write 1, or upgrade promalloc")
    return 1


def _matchers(text: str) -> str:
    matchers = text.removeprefix("{").removesuffix("}").strip().removesuffix(",")
    if not re.fullmatch(rf"{_MATCHER}(?:,{_MATCHER})*", matchers):
        raise ValueError(f'{quoted(text)} is not a list of label matchers: write one such as job="promalloc"')
    checked_query(f"up{{{matchers}}}")
    return matchers


def _subnet(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text)
    except ValueError:
        raise ValueError(
            f"{quoted(text)} is not a subnet: write its first address, as in 10.0.0.0/24"
        ) from None


def _stale_after(text: str) -> float | None:
    if text.casefold() == "auto":
        return None
    if not 1 <= parse_duration(text) <= MAX_STALE_AFTER:
        raise ValueError("it must be auto, or from 1s to 1h")
    return parse_duration(text)


def _at_most_an_hour(text: str) -> float:
    if parse_duration(text) > 3600:
        raise ValueError("it must be at most 1h: for a longer history, use a signal")
    return parse_duration(text)


def _lease_time(text: str) -> float:
    if parse_duration(text) < 1:
        raise ValueError("it must be at least 1s")
    return parse_duration(text)


def _idle_time(text: str) -> float:
    if parse_duration(text) < 60:
        raise ValueError("it must be at least 1m, since a job is idle while it starts")
    return parse_duration(text)


def _positive_size(text: str) -> int:
    if not parse_size(text):
        raise ValueError("it must be above 0")
    return parse_size(text)


def _cpus(text: str) -> int:
    return to_thousandths(_bounded(text, MAX_CPUS))


def _gpus(text: str) -> int:
    return to_gpu_thousandths(_bounded(text, MAX_GPUS))


def _priority(text: str) -> int:
    if not _bounded(text, MAX_PRIORITY).is_integer():
        raise ValueError("it must be a whole number")
    return int(parse_number(text))


def _bounded(text: str, limit: int) -> float:
    if abs(parse_number(text)) > limit:
        raise ValueError(f"it must be at most {limit}")
    return parse_number(text)


def _rule_name(text: str) -> str:
    if len(text) > 100 or not text.isprintable():
        raise ValueError("it must be one line of at most 100 characters, none of them invisible")
    return text


def _denial(text: str) -> str:
    if text.casefold() in ("true", "false", "yes", "no", "on", "off") or len(text) > 1000:
        raise ValueError("it must be the message that the user will see, of at most 1000 characters")
    return text
