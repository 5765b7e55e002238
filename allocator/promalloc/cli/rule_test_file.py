"""Reads the file of cases for `promalloc rules test`."""

from collections import Counter
from datetime import datetime
from fnmatch import fnmatchcase
from math import inf
from typing import NamedTuple

import click
import yaml
from msgspec.structs import replace
from tzlocal import get_localzone

from promalloc.cli.request.files import read_fields
from promalloc.cli.times import parse_time
from promalloc.model.booking import Maintenance
from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.policy import Policy
from promalloc.model.request import MAX_CPUS, Request
from promalloc.model.units import GIB, MILLI, parse_duration, parse_number, quoted, to_thousandths
from promalloc.rules.document import RulesError, RulesProblem, compose
from promalloc.rules.reader import Reader, hint
from promalloc.rules.syntax import (
    BOOLEAN,
    Key,
    ListOf,
    MapOf,
    OneOrMany,
    Parsed,
    Record,
    Schema,
    choice,
    duration,
    number,
    size,
    text,
)
from promalloc.simulation.rule_tests import RESULTS, Case, PastHours, StatedNode
from promalloc.web.errors import HttpProblem
from promalloc.web.schemas.lease_request import AllocateBody
from promalloc.web.schemas.parsing import validated

MAX_NODES, MAX_GPUS_PER_NODE = 1000, 64
_MONDAY = datetime(2024, 1, 1)  # a fixed week, so that a test gives the same result on every day
_OF_A_GRANT = {"nodes", "gpu_model", "max_runtime", "preemptible", "priority", "cpus", "memory"}


def read_rule_tests(content: bytes, policy: Policy) -> tuple[list[StatedNode], list[Case]]:
    """Returns the file's nodes and cases, or raises RulesError with every problem found."""
    root, reader = compose(content, "nodes: [{name: a, gpus: 8}]"), Reader()
    reader.top_level["policy"] = policy
    _FILE.read(reader, root, "", reader.top_level)
    for key in () if reader.problems else ("nodes", "tests"):
        if not reader.top_level.get(key):
            reader.report(root, f"the file has no {key}: it needs a list of nodes and a list of tests")
    if reader.problems:
        raise RulesError(sorted(reader.problems))
    return list(reader.top_level["nodes"]), list(reader.top_level["tests"])


class _RequestSyntax(NamedTuple):
    """A request, written as in a request file. It counts as coming with a `user` token."""

    def read(self, reader: Reader, node: yaml.Node, key: str) -> Request | None:
        problems, fields = len(reader.problems), read_fields(reader, "a request", node)
        try:
            request = (
                None if len(reader.problems) > problems else validated(AllocateBody, fields).to_request()
            )
        except HttpProblem as problem:
            reader.report(node, str(problem))
            return None
        return replace(request, max_priority=0) if request and (request.priority or 0) > 0 else request

    def schema(self) -> Schema:
        return {"type": "object"}


def _count(least: int, most: int) -> Key:
    def parse(text: str) -> int:
        if not ((count := parse_number(text)).is_integer() and least <= count <= most):
            raise ValueError(f"it must be a whole number from {least} to {most}")
        return int(count)

    return Key(number(parse), "How many")


def _cores(text: str) -> int:
    return to_thousandths(min(parse_number(text), MAX_CPUS))


def _nodes(item: Parsed) -> list[StatedNode]:
    values, known = item.values, item.reader.top_level["policy"].signals
    if "name" not in item.nodes:
        item.report_missing("a node needs a name")
    for signal in values.get("signals", {}).keys() - known.keys():
        item.report(f"the rules have no signal {quoted(signal)}{f': {hint(signal, known)}' if known else ''}")
    name, memory, nodes = values.get("name", ""), values.get("gpu_memory", 80 * GIB), []
    for each in [f"{name}-{at + 1}" for at in range(values["count"])] if "count" in values else [name]:
        gpus = (
            GpuSpec(
                f"{each}/{at}",
                at,
                values.get("gpu_model", "GPU"),
                memory,
                memory,
                values.get("compute_capability"),
            )
            for at in range(values.get("gpus", 0))
        )
        spec = NodeSpec(
            each,
            arch=values.get("arch", "x86_64"),
            labels=values.get("labels", {}),
            cpus=values.get("cpus", 64 * MILLI),
            cpu_model=values.get("cpu_model"),
            memory=values.get("memory", 512 * GIB),
            disk=values.get("disk", 1024 * GIB),
            gpus=tuple(gpus),
        )
        nodes.append(
            item.reader.located(
                StatedNode(spec, values.get("temperature", 35), values.get("signals", {})), item.node
            )
        )
    item.reader.top_level["node count"] = count = item.reader.top_level.get("node count", 0) + len(nodes)
    if count > MAX_NODES:
        raise RulesError(
            [RulesProblem(item.node.start_mark.line + 1, f"a test may have {MAX_NODES} nodes: use fewer")]
        )
    return nodes


def _with_unique_names(reader: Reader, groups: list[list[StatedNode]]) -> list[StatedNode]:
    nodes, seen = [node for group in groups for node in group], Counter[str]()
    for node in nodes:
        seen[node.spec.name] += 1
        if node.spec.name and seen[node.spec.name] > 1:
            reader.report_at(reader.line_of(node), f"another node is named {quoted(node.spec.name)}")
    return nodes


def _time(item: Parsed, key: str, after: datetime) -> datetime:
    """Parses the time under `key`. "fri 20:00" means the first one after `after`, in its time zone."""
    try:
        moment = parse_time(item.values[key], after) if key in item.values else after
        if not 1970 < moment.year < 9000:
            raise click.BadParameter(
                f"the year {moment.year} cannot be meant: write a time such as fri 20:00"
            )
        return moment
    except click.BadParameter as error:
        item.reader.report(item.nodes[key], f"{key}: {error.message}")
        return after


def _maintenance(item: Parsed, now: datetime) -> list[Maintenance]:
    names = [each.spec.name for each in item.reader.top_level.get("nodes", ())]
    patterns = item.values.get("nodes", ("*",))
    for pattern in (
        each for each in patterns if names and not any(fnmatchcase(name, each) for name in names)
    ):
        item.report(f"no node is called {quoted(pattern)}: {hint(pattern, names)}")
    start, length = _time(item, "at", now).timestamp(), item.values.get("for")
    return [
        Maintenance(
            id=f"{name} {start}", start=start, duration=length, has_begun=start <= now.timestamp(), node=name
        )
        for name in names
        if any(fnmatchcase(name, each) for each in patterns) and now.timestamp() < start + (length or inf)
    ]


def _past_hours(item: Parsed) -> PastHours:
    if "gpu_hours" not in item.nodes:
        item.report_missing("an entry of used needs gpu_hours")
    holder = Request(**{name: item.values[name] for name in ("user", "team") if name in item.values})
    return PastHours(holder, item.values.get("gpu_model", ""), item.values.get("gpu_hours", 0))


def _expected(item: Parsed) -> dict[str, object]:
    is_grant = item.values.get("result", "granted") == "granted"
    if not item.nodes:
        item.report_missing("expect is empty: give at least a result, such as {result: granted}")
    for key in sorted(item.nodes.keys() & ({"message"} if is_grant else _OF_A_GRANT)):
        item.report(f"{key} is only for a {'refusal: add its result' if is_grant else 'grant'}")
    return item.values


def _case(item: Parsed) -> Case | None:
    values, line = item.values, item.node.start_mark.line + 1
    for key in sorted({"request", "expect"} - item.nodes.keys()):
        item.report_missing(f"a test needs {key}")
    monday = _MONDAY.replace(tzinfo=item.reader.top_level["policy"].timezone or get_localzone())
    now = _time(item, "at", monday) if "at" in values else monday.replace(hour=12)
    maintenance = [each for entry in values.get("maintenance", ()) for each in _maintenance(entry, now)]
    if not values.keys() >= {"request", "expect"}:
        return None
    name, earlier = (
        values.get("name", f"the test on line {line}"),
        (values.get("running", ()), values.get("used", ())),
    )
    return Case(name, line, now.timestamp(), values["request"], values["expect"], *earlier, maintenance)


_NAMES = OneOrMany(text(), if_empty="the list is empty: give at least one name")
_NODE = Record(
    "a node",
    {
        "name": Key(text(), "Its name"),
        "count": _count(1, MAX_NODES),
        "gpus": _count(0, MAX_GPUS_PER_NODE),
        "gpu_model": Key(text(), "The model of its GPUs"),
        "gpu_memory": Key(size(), "The memory of each GPU"),
        "compute_capability": Key(number(), "That of its GPUs"),
        "temperature": Key(number(), "That of its GPUs"),
        "cpus": Key(number(_cores), "Its cores"),
        "cpu_model": Key(text(), "Its processor"),
        "arch": Key(text(), "Its architecture"),
        "memory": Key(size(), "Its RAM"),
        "disk": Key(size(), "Its free disk space"),
        "labels": Key(MapOf(text()), "The labels that its exporter gives"),
        "signals": Key(MapOf(number()), "The values of the rules' signals"),
    },
    _nodes,
)
_USED = Record(
    "an entry of used",
    {
        **{name: Key(text(), "Who used them, or which model") for name in ("user", "team", "gpu_model")},
        "gpu_hours": Key(number(), "The GPU-hours"),
    },
    _past_hours,
)
_MAINTENANCE = Record(
    "an entry of maintenance",
    {
        "nodes": Key(_NAMES, "Names or globs; all nodes by default"),
        "at": Key(text(), "When it begins"),
        "for": Key(duration(), "How long it lasts"),
    },
    lambda item: item,  # it is finished once the test's own time is known
)
_EXPECT = Record(
    "expect",
    {
        "result": Key(choice({name: name for name in RESULTS}), "granted by default"),
        "rule": Key(_NAMES, "Rules that apply to the grant, or that cause the refusal"),
        "message": Key(text(), "Words in the refusal"),
        "nodes": Key(_NAMES, "Names or globs, one of which each member's node must match"),
        "gpu_model": Key(_NAMES, "Models, one of which each GPU must be"),
        "max_runtime": Key(
            duration(lambda text: inf if text.casefold() == "none" else parse_duration(text)), "Or none"
        ),
        "preemptible": Key(BOOLEAN, "Whether the lease is"),
        "priority": Key(number(), "The priority against other users"),
        "cpus": Key(number(_cores), "The cores of each worker"),
        "memory": Key(size(), "The RAM of each worker"),
    },
    _expected,
)
_TEST = Record(
    "a test",
    {
        "name": Key(text(), "What it shows"),
        "at": Key(text(), "When the request is made; Monday at noon by default"),
        "running": Key(ListOf(_RequestSyntax()), "Requests that are granted first"),
        "used": Key(ListOf(_USED), "GPU-hours that were granted earlier in the period"),
        "maintenance": Key(ListOf(_MAINTENANCE), "Planned drains"),
        "request": Key(_RequestSyntax(), "The request to decide"),
        "expect": Key(_EXPECT, "What it must get"),
    },
    _case,
)
_FILE = Record(
    "the file",
    {"nodes": Key(ListOf(_NODE, _with_unique_names), "The fleet"), "tests": Key(ListOf(_TEST), "The cases")},
)
