"""Runs all collectors in parallel under one deadline, and renders their metrics as Prometheus text."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from prometheus_client import CollectorRegistry, Metric, generate_latest

from promalloc_exporter import names
from promalloc_exporter.background import TaskRunner, wait_for_result
from promalloc_exporter.gpu.model import GpuActivity
from promalloc_exporter.help_texts import HELP
from promalloc_exporter.text import describe_error

log = logging.getLogger(__name__)

MAX_BUDGET = 3.0  # the longest that a scrape waits for its collectors, in seconds

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class MetricSet:
    """The series that one scrape has collected.

    Each scrape starts with an empty set, so a GPU that has vanished does not keep its last values.
    """

    def __init__(self) -> None:
        self._series: dict[str, dict[tuple[tuple[str, str], ...], float]] = {}
        self.problems: list[str] = []
        """Why the metrics are incomplete. Any entry marks the collector as failed, but keeps its series."""

    def add(self, name: str, value: float | None, /, **labels: str) -> None:
        """Adds a series, unless its value is unknown (None) or impossible (negative or not finite)."""
        if value is not None and math.isfinite(value) and value >= 0:
            self._series.setdefault(name, {})[tuple(labels.items())] = value

    def merge(self, other: "MetricSet") -> None:
        for name, series in other._series.items():
            self._series.setdefault(name, {}).update(series)

    def collect(self) -> Iterator[Metric]:
        """Yields the metric families, as prometheus_client expects of a collector."""
        for name, help_text in HELP.items():
            if name in self._series:
                family = Metric(name, help_text, "gauge")
                for labels, value in self._series[name].items():
                    family.add_sample(name, {key: _valid_utf8(text) for key, text in labels}, value)
                yield family

    def render(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)


@dataclass(frozen=True)
class ScrapeContext:
    """The deadlines and data that the collectors of one scrape share.

    The deadlines are `time.monotonic` values. All are earlier than the scrape's own, which leaves time to
    report whatever did answer.
    """

    driver_deadline: float
    """When the gpu collector stops waiting for the driver."""
    programs_deadline: float
    """When the gpu collector stops waiting for the names of the programs on the GPUs."""
    wait_deadline: float
    """When the other collectors stop waiting, for `gpu_activity` or for the withdrawal marker."""
    gpu_activity: Future[GpuActivity] = field(default_factory=Future)
    """Set by the gpu collector for the usage collector."""


class Collector(Protocol):
    """Reads one source into metrics. If `collect` raises or is late, only its own series are missing."""

    name: str

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None: ...


class Scraper:
    """Runs the collectors for each scrape, and reports in a metric and in the log whether each one worked."""

    def __init__(self, collectors: Sequence[Collector]) -> None:
        self._collectors = [(collector, TaskRunner(collector.name)) for collector in collectors]
        self._lock = threading.Lock()
        self._problems: dict[str, str] = {}
        self._last_body = b""
        self._last_started = -math.inf

    @property
    def idle_seconds(self) -> float:
        """Returns the time since the last scrape started."""
        return time.monotonic() - self._last_started

    def scrape(self, budget: float = MAX_BUDGET) -> bytes:
        """Returns the body of /metrics, from readings that were all taken after this call began.

        `budget` is the time limit in seconds. A caller that had to wait for another scrape still gets at
        least a third of it.
        """
        arrived = time.monotonic()
        with self._lock:
            # Callers that waited for the same scrape to finish share the next one.
            if self._last_started <= arrived:
                started = time.monotonic()
                remaining = max(arrived + budget - started, budget / 3)
                self._last_body = self._run_collectors(started, remaining).render()
                self._last_started = started
            return self._last_body

    def _run_collectors(self, started: float, budget: float) -> MetricSet:
        context = ScrapeContext(
            driver_deadline=started + 0.65 * budget,
            programs_deadline=started + 0.75 * budget,
            wait_deadline=started + 0.8 * budget,
        )
        futures = [
            (collector.name, runner.start(partial(_collect, collector, context)))
            for collector, runner in self._collectors
        ]
        merged = MetricSet()
        for name, future in futures:
            try:
                metrics = wait_for_result(future, started + budget)
                merged.merge(metrics)
                problem = "; ".join(metrics.problems)
            except Exception as error:
                problem = describe_error(error)
            merged.add(names.COLLECTOR_SUCCESS, not problem, collector=name)
            self._log_change(name, problem)
        return merged

    def _log_change(self, name: str, problem: str) -> None:
        if problem == self._problems.get(name, ""):
            return
        self._problems[name] = problem
        if problem:
            log.warning("the %s collector is failing: %s", name, problem)
        else:
            log.info("the %s collector works again", name)


def _collect(collector: Collector, context: ScrapeContext) -> MetricSet:
    metrics = MetricSet()
    started = time.monotonic()
    collector.collect(context, metrics)
    metrics.add(names.COLLECTOR_DURATION, round(time.monotonic() - started, 6), collector=collector.name)
    return metrics


def _valid_utf8(text: str) -> str:
    # Names from the system may hold bytes that are not UTF-8; one must not spoil the whole scrape.
    return text.encode(errors="replace").decode()
