"""The operators' own PromQL, with each result given to a node or a GPU."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from math import isnan
from typing import NamedTuple

from promalloc.core.policy import SignalQuery
from promalloc.core.snapshot import Report, Signal
from promalloc.telemetry.assembler import host_of
from promalloc.telemetry.connection import Connection, Series, number
from promalloc.telemetry.source import Clock, TelemetryError

log = logging.getLogger(__name__)
TIMEOUT = 10.0
_OWNERS = {"uuid", "exported_node", "node", "instance"}


class _Result(NamedTuple):
    query: str
    series: list[Series] | None  # None if the query failed
    due_at: float


class Signals:
    def __init__(self, connection: Connection, clock: Clock) -> None:
        self.problems: dict[str, str] = {}
        self._connection = connection
        self._clock = clock
        self._results: dict[str, _Result] = {}

    def read(
        self, queries: Mapping[str, SignalQuery], reports: Sequence[Report], interval: float
    ) -> dict[str, Signal]:
        """A signal whose query fails is unknown: its `missing` value is for a query that worked."""
        for name in self._results.keys() - queries.keys():
            del self._results[name]
            self.problems.pop(name, None)
        signals, node_at = {}, _nodes_by_address(reports) if queries else {}
        for name, signal in queries.items():
            result = self._results.get(name)
            if result is None or result.query != signal.query or self._clock() >= result.due_at:
                result = self._results[name] = self._run(name, signal.query, interval)
            if result.series is not None:
                signals[name] = _assigned(result.series, node_at, signal.missing)
        return signals

    def _run(self, name: str, query: str, interval: float) -> _Result:
        started, series = self._clock(), None
        try:
            series = self._connection.query(query, timeout=TIMEOUT)
            if any(each.value is None or not _OWNERS & each.metric.keys() for each in series):
                series = None
                raise TelemetryError("it must give one value for each uuid, node or instance")
            self.problems.pop(name, None)
        except TelemetryError as error:
            if self.problems.get(name) != str(error):
                log.warning("Signal %s is unknown: %s", name, error)
            self.problems[name] = str(error)
        # A slow query is run less often, so that it cannot starve the readings.
        return _Result(query, series, started + max(interval, 5 * (self._clock() - started)))


def _nodes_by_address(reports: Sequence[Report]) -> dict[str, str]:
    """By target, and by host alone where that is unambiguous: another exporter has another port."""
    node_at = {report.spec.instance: report.spec.name for report in reports if report.sample}
    hosts = Counter(map(host_of, node_at))
    return {host_of(at): name for at, name in node_at.items() if hosts[host_of(at)] == 1} | node_at


def _assigned(series: list[Series], node_at: Mapping[str, str], default: float | None) -> Signal:
    per_gpu = any("uuid" in each.metric for each in series)
    values: dict[str, float] = {}
    for each in series:
        labels, instance = each.metric, each.metric.get("instance", "")
        node = node_at.get(instance) or labels.get("exported_node") or labels.get("node")
        owner = labels.get("uuid") if per_gpu else node or node_at.get(host_of(instance))
        if owner and each.value:
            # Replicas double every series; NaN stays NaN, which rules read as missing.
            value, other = number(each.value[1]), values.get(owner)
            values[owner] = value if other is None or isnan(other) else max(other, value)
    return Signal(values, per_gpu, default)
