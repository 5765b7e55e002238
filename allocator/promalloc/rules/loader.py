"""Declares version 1 of the rules file. The allocator, the checks and the schema all go by this."""

import re
from ipaddress import IPv4Network, IPv6Network, ip_network

import yaml
from msgspec.structs import replace
from tzlocal import get_localzone

from promalloc.model.hours import Hours, parse_span
from promalloc.model.node import label_key
from promalloc.model.policy import (
    MAX_STALE_AFTER,
    KeptGpus,
    NodeEntry,
    Owner,
    Policy,
    Rule,
    SignalQuery,
    Strategy,
    TelemetrySettings,
)
from promalloc.model.request import MAX_CPUS, MAX_GPUS, MAX_PRIORITY, Request
from promalloc.model.units import (
    parse_duration,
    parse_number,
    parse_size,
    quoted,
    to_gpu_thousandths,
    to_thousandths,
)
from promalloc.rules import sharing
from promalloc.rules.conditions import MATCH_TESTS, NODE_TESTS, PREFERENCES, REQUEST_TESTS, schemas_of_tests
from promalloc.rules.document import RulesError, compose
from promalloc.rules.promql import checked_query
from promalloc.rules.reader import Reader
from promalloc.rules.syntax import (
    BOOLEAN,
    Key,
    ListOf,
    MapOf,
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

_SOURCES = ("promalloc", "dcgm", "nvidia-smi")
_MATCHER = r"""\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`)\s*"""


def load_policy(content: bytes, reader: Reader | None = None) -> Policy:
    """Returns the policy in a file's content, or raises RulesError with every problem found.

    A `reader` that is given can afterwards tell the line of each part of the policy.
    """
    root, reader = compose(content, "version: 1"), reader or Reader()
    policy: Policy = _FILE.read(reader, root, "", reader.top_level)
    if reader.problems:
        raise RulesError(sorted(reader.problems))
    return policy


def rules_schema() -> Schema:
    """Returns the JSON Schema of the rules file, for editors."""
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "promalloc rules, version 1"}
    return heading | _FILE.schema() | {"definitions": schemas_of_tests()}


def _policy(file: Parsed) -> Policy:
    if "version" not in file.nodes:
        file.report("version is missing: add `version: 1`")
    sections = {name: value for name, value in file.values.items() if name not in ("version", "discovery")}
    return Policy(**sections, accepted_subnets=file.values.get("discovery", {}).get("accept", ()))


def _telemetry(item: Parsed) -> TelemetrySettings:
    return TelemetrySettings(**{name: value for name, value in item.values.items() if value != ()})


def _signal(item: Parsed) -> SignalQuery:
    name, query = quoted(item.key), None
    if "query" in item.nodes:
        query = item.reader.value(item.nodes["query"], f"the query of signal {name}", checked_query)
    else:
        item.report(f"signal {name} needs a query: write {{query: 'PROMQL'}}")
    return SignalQuery(query or "", item.values.get("missing"))


def _owner(item: Parsed) -> Owner | None:
    if not isinstance(item.node, yaml.MappingNode) or len(item.node.value) != 1:
        item.report("owner needs one team or one user: write {team: vision} or {user: ann}")
    return next((Owner(kind, name) for kind, name in item.values.items()), None)


def _reserve(item: Parsed) -> dict[str, object]:
    """Returns the fields of NodeEntry that `reserve` sets."""
    values = item.values
    if "for" in item.nodes and "gpus" not in item.nodes:
        item.report_missing("for says who may have the GPUs that are kept: add their number, as in gpus: 2")
    if "for" in item.nodes and not item.reader.entries(item.nodes["for"], "for"):
        item.report("for is empty: give it a test, such as {max_runtime: {max: 2h}}")
    kept = KeptGpus(values["gpus"], values.get("for")) if "gpus" in values else None
    return {"reserve_cpus": values.get("cpus"), "reserve_memory": values.get("memory"), "kept_gpus": kept}


def _node_entry(item: Parsed) -> NodeEntry:
    spans, reserve = item.values.pop("available", ()), item.values.pop("reserve", {})
    hours = Hours(spans, item.reader.top_level.get("timezone") or get_localzone()) if spans else None
    return NodeEntry(**item.values, **reserve, hours=hours)


def _defaults(item: Parsed) -> Request:
    if {"gpus", "vram"} <= item.nodes.keys():
        item.report("defaults has both gpus and vram: keep one")
    return Request(**{name: value for name, value in item.values.items() if value != ()})


def _with_unique_names(reader: Reader, rules: list[Rule]) -> list[Rule]:
    named: dict[str, Rule] = {}
    for position, rule in enumerate(rules, start=1):
        name, line = rule.name or f"rule-{position}", reader.line_of(rule)
        if name in named:
            reader.report_at(line, f"another rule is named {quoted(name)}: refusals need to tell them apart")
        named[name] = reader.located_at(replace(rule, name=name), line)
    return list(named.values())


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


def _kept_count(text: str) -> int:
    if not (count := _bounded(text, MAX_GPUS)).is_integer() or count < 0:
        raise ValueError("it must be a whole number of GPUs")
    return int(count)


_TELEMETRY = Record(
    "telemetry",
    {
        "selector": Key(text(_matchers), "Label matchers for the Prometheus targets that are nodes"),
        "stale_after": Key(
            duration(_stale_after, or_word="auto"), "A node with an older reading gets no work"
        ),
        "steady_for": Key(duration(_at_most_an_hour), "How long a node gets no work after it was down"),
        "idle_below": Key(size(_positive_size), "A GPU with no process and less memory in use is unused"),
        "warm_up": Key(duration(), "How long a new job takes to show in the readings"),
        "probe": Key(choice({"auto": None, "enabled": True, "disabled": False}), "Check that nodes answer"),
        "sources": Key(OneOrMany(choice({name: name for name in _SOURCES})), "The kinds of exporter to read"),
        "helpers": Key(OneOrMany(text()), "With nvidia-smi: more programs that do not make a GPU busy"),
    },
    _telemetry,
)
_SIGNAL = Record(
    "signal KEY",
    {
        "query": Key(text(), "PromQL that gives one value for each node or GPU"),
        "missing": Key(number(), "The value for a node or GPU that the result leaves out"),
    },
    _signal,
    required=["query"],
)
_RESERVE = Record(
    "reserve",
    {
        "cpus": Key(number(_cpus), "Cores that are never granted"),
        "memory": Key(size(), "RAM that is never granted"),
        "gpus": Key(number(_kept_count), "How many GPUs are kept back on each node"),
        "for": Key(REQUEST_TESTS, "The tests that a request must pass to have those GPUs"),
    },
    _reserve,
)
_OWNER = Record("owner", {kind: Key(text(), f"The {kind}'s name") for kind in ("team", "user")}, _owner)
_HOURS = OneOrMany(text(parse_span), if_empty="available is empty: give the hours, or drain the node")
_NODE_ENTRY = Record(
    "a nodes entry",
    {
        "match": Key(MATCH_TESTS, "The nodes that this entry changes; all by default"),
        "labels": Key(MapOf(text()), "Labels to add"),
        "head_eligible": Key(BOOLEAN, "Whether the node may get a job's head"),
        "idle_below": Key(size(_positive_size), "Replaces telemetry.idle_below for these nodes"),
        "reserve": Key(_RESERVE, "What each of these nodes keeps back"),
        "owner": Key(_OWNER, "Others' jobs run here only if they are preemptible"),
        "available": Key(_HOURS, "The hours in which the node takes jobs, such as Mon-Fri 19:00-07:00"),
    },
    _node_entry,
)
_DEFAULTS = Record(
    "defaults",
    {
        "gpus": Key(number(_gpus), "GPUs for each worker"),
        "vram": Key(size(_positive_size), "GPU memory for each worker"),
        "cpus": Key(number(_cpus), "Cores for each worker"),
        "memory": Key(size(), "RAM for each worker"),
        "disk": Key(size(), "Free disk space on each worker's node"),
        "min_gpu_memory": Key(size(), "The least memory that each GPU must have"),
        "priority": Key(number(_priority), "The priority in the queue"),
        "ttl": Key(duration(_lease_time), "How long the lease lasts without a renewal"),
        "max_runtime": Key(duration(_lease_time), "The time limit"),
        "gpu_model": Key(OneOrMany(text()), "The GPU models that the job may get"),
    },
    _defaults,
)
_RULE = Record(
    "a rule",
    {
        "name": Key(text(_rule_name), "A unique name, which refusals show"),
        "when": Key(REQUEST_TESTS, "The requests that this rule applies to; all by default"),
        "require": Key(NODE_TESTS, "Tests that nodes and GPUs must pass"),
        "same": Key(OneOrMany(text(label_key)), "Labels whose values all members must share"),
        "prefer": Key(PREFERENCES, "How to rank the nodes and GPUs that pass"),
        "strategy": Key(choice({str(each): each for each in Strategy}), "How ties are broken"),
        "defaults": Key(_DEFAULTS, "Values for what the request leaves out"),
        "max_runtime": Key(duration(_lease_time), "A cap on the request's max_runtime"),
        "reclaim_idle": Key(duration(_idle_time), "End a lease that has used nothing for this long"),
        "reclaim_unused": Key(sharing.RECLAIM_UNUSED, "Warn, and then end a lease whose GPUs have no load"),
        "deny": Key(text(_denial), "Refuse the request with this message"),
        "preemptible": Key(BOOLEAN, "Make the job preemptible"),
        "max_priority": Key(number(_priority), "The highest priority with which the job passes other users'"),
    },
    lambda item: Rule(item.values.pop("name", ""), **item.values),
)
_DISCOVERY = Record("discovery", {"accept": Key(OneOrMany(text(_subnet)), "Subnets, such as 10.0.0.0/24")})
# `timezone` and `signals` come before the sections that depend on them.
_FILE = Record(
    "the file",
    {
        "version": Key(Scalar(_version, {"enum": [1, "1"]}), "The format's version"),
        "timezone": Key(text(sharing.parse_zone), "The zone of the nodes' hours, such as Europe/Berlin"),
        "telemetry": Key(_TELEMETRY, "Which exporters are read, and how their readings are judged"),
        "signals": Key(MapOf(_SIGNAL), "Your own PromQL queries, which rules test as signal.NAME"),
        "nodes": Key(ListOf(_NODE_ENTRY), "Labels, reserves, owners and hours for certain nodes"),
        "rules": Key(ListOf(_RULE, _with_unique_names), "What requests get, and where they may go"),
        "discovery": Key(_DISCOVERY, "Which new nodes are accepted automatically"),
        "queue": Key(sharing.QUEUE, "The queue's limits and times"),
        "quotas": Key(sharing.QUOTAS, "How much a user or team may hold and use"),
        "reservations": Key(sharing.RESERVATIONS, "How much users may book, and how far ahead"),
        "prices": Key(sharing.PRICES, "The price of a GPU-hour by model, in the site's own unit"),
        "waste": Key(sharing.WASTE, "What counts as a parked GPU, and when its holder is warned"),
        "retention": Key(sharing.RETENTION, "How long history is kept"),
    },
    _policy,
    required=["version"],
)
