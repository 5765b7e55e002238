"""Runs the PromQL queries under `signals` in the rules, and matches the results to nodes or GPUs."""

import logging
import re
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import inf, isnan
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.hardware import NodeSpec
from promalloc.model.policy import SignalQuery
from promalloc.model.snapshot import Report, Signal
from promalloc.telemetry.prometheus_api import PrometheusClient, TimeSeries
from promalloc.telemetry.scrape import host_of, number
from promalloc.telemetry.source import Clock, SignalTrial, TelemetryError

log = logging.getLogger(__name__)
TIMEOUT = 10.0
_MAX_SECONDS_PER_READ = 2.0  # no query starts after this, so that slow signals cannot delay node readings
_OWNER_LABELS = {"exported_uuid", "uuid", "UUID", "exported_node", "node", "instance"}
_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # as nvidia_gpu_exporter writes it


class _SignalResult(NamedTuple):
    query: str
    series: list[TimeSeries] | None  # None if the query failed
    started: float
    took: float

    def due_at(self, interval: float) -> float:
        """Returns when to run the query again. A slow query runs less often."""
        return self.started + max(interval, 5 * self.took)


class Signals:
    """Caches each signal's last result, and runs its query again when it is due."""

    def __init__(self, client: PrometheusClient, clock: Clock) -> None:
        self.problems: dict[str, str] = {}
        self._client = client
        self._clock = clock
        self._results: dict[str, _SignalResult] = {}
        self._assigned: dict[str, Signal] = {}  # kept until the result or the targets change
        self._targets: list[tuple[NodeSpec, bool]] = []

    def read(
        self, queries: Mapping[str, SignalQuery], reports: Sequence[Report], interval: float
    ) -> dict[str, Signal]:
        """Returns the signals by name. One whose query failed is left out, and gets no `missing` value."""
        for name, result in list(self._results.items()):
            if name not in queries or queries[name].query != result.query:
                del self._results[name]
                self._assigned.pop(name, None)
                self.problems.pop(name, None)
        if not queries:
            return {}
        self._run_due(queries, interval)
        targets = [(report.spec, report.sample is not None) for report in reports]
        if targets != self._targets:
            self._targets, self._assigned = targets, {}
        if unassigned := [name for name in self._results if name not in self._assigned]:
            node_at = _nodes_by_address(reports)
            target_uuids = {report.spec.labels.get("uuid") for report in reports}
            for name in unassigned:
                self._assigned[name] = _to_signal(self._results[name].series or [], node_at, target_uuids)
        return {
            name: replace(self._assigned[name], default=queries[name].missing)
            for name, result in self._results.items()
            if result.series is not None
        }

    def _run_due(self, queries: Mapping[str, SignalQuery], interval: float) -> None:
        started = self._clock()
        due_at = dict.fromkeys(queries, -inf) | {
            name: each.due_at(interval) for name, each in self._results.items()
        }
        for name in sorted(queries, key=due_at.__getitem__):
            if due_at[name] > started or self._clock() - started > _MAX_SECONDS_PER_READ:
                break
            self._results[name] = self._run(name, queries[name].query)
            self._assigned.pop(name, None)

    def _run(self, name: str, query: str) -> _SignalResult:
        started, series = self._clock(), None
        try:
            series = _query(self._client, query)
            self.problems.pop(name, None)
        except TelemetryError as error:
            if self.problems.get(name) != str(error):
                log.warning("Signal %s is unknown: %s", name, error)
            self.problems[name] = str(error)
        return _SignalResult(query, series, started, self._clock() - started)


def try_signals(
    client: PrometheusClient, queries: Mapping[str, SignalQuery], reports: Sequence[Report]
) -> SignalTrial:
    signals, problems, give_up_at = {}, {}, time.monotonic() + 2 * TIMEOUT
    node_at, target_uuids = _nodes_by_address(reports), {report.spec.labels.get("uuid") for report in reports}
    for name, signal in queries.items():
        try:
            if time.monotonic() > give_up_at:
                raise TelemetryError("it was not run, as the queries before it were too slow")
            found = _to_signal(_query(client, signal.query), node_at, target_uuids)
            signals[name] = replace(found, default=signal.missing)
        except TelemetryError as error:
            problems[name] = str(error)
    return SignalTrial(signals, problems)


def _query(client: PrometheusClient, query: str) -> list[TimeSeries]:
    series = list(client.query(query, timeout=TIMEOUT))
    if any(each.value is None or not _OWNER_LABELS & each.metric.keys() for each in series):
        raise TelemetryError("it must give one value for each uuid, node or instance")
    return series


def _nodes_by_address(reports: Sequence[Report]) -> dict[str, str]:
    """Maps each instance to its node's name, and also each host that has only one node.

    The host alone matches the series of other exporters on that machine, which have other ports.
    """
    node_at = {report.spec.instance: report.spec.name for report in reports if report.sample}
    hosts = Counter(map(host_of, node_at))
    return {host_of(at): name for at, name in node_at.items() if hosts[host_of(at)] == 1} | node_at


def _to_signal(
    series: list[TimeSeries], node_at: Mapping[str, str], target_uuids: Collection[str | None]
) -> Signal:
    """Returns a query's values by node name or by GPU UUID.

    `target_uuids` are the values of any target label called `uuid`, which must not be mistaken for GPUs.
    """
    uuids = [
        next(filter(None, map(each.metric.get, ("UUID", "exported_uuid", "uuid"))), "") for each in series
    ]
    per_gpu = any(uuid and uuid not in target_uuids for uuid in uuids)
    values: dict[str, float] = {}
    for each, uuid in zip(series, uuids, strict=True):
        labels, instance = each.metric, each.metric.get("instance", "")
        node = node_at.get(instance) or labels.get("exported_node") or labels.get("node")
        gpu = f"GPU-{uuid}" if _BARE_UUID.fullmatch(uuid) else uuid
        owner = gpu if per_gpu else node or node_at.get(host_of(instance))
        if owner and each.value:
            # Of duplicate series from replicas, the largest value wins. Rules treat NaN as missing.
            value, other = number(each.value[1]), values.get(owner)
            values[owner] = value if other is None or isnan(other) else max(other, value)
    return Signal(values, per_gpu)
