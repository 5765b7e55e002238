"""Runs every collector under one deadline and publishes whether each worked."""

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
from promalloc_exporter.background import Worker, describe, result_by
from promalloc_exporter.catalog import HELP
from promalloc_exporter.gpu.model import GpuUse

log = logging.getLogger(__name__)

MAX_BUDGET = 3.0

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Readings:
    """Built afresh for each scrape, so that nothing which has gone keeps its last value."""

    def __init__(self) -> None:
        self._series: dict[str, dict[tuple[tuple[str, str], ...], float]] = {}
        self.problems: list[str] = []
        """Why the readings are incomplete. Any entry fails the collector; its series are still served."""

    def add(self, name: str, value: float | None, /, **labels: str) -> None:
        """Records a reading. No metric can be negative, so such a value is dropped like an unknown one."""
        if value is not None and math.isfinite(value) and value >= 0:
            self._series.setdefault(name, {})[tuple(labels.items())] = value

    def merge(self, other: "Readings") -> None:
        for name, series in other._series.items():
            self._series.setdefault(name, {}).update(series)

    def collect(self) -> Iterator[Metric]:
        for name, help_text in HELP.items():
            if name in self._series:
                family = Metric(name, help_text, "gauge")
                for labels, value in self._series[name].items():
                    family.add_sample(name, {key: _encodable(text) for key, text in labels}, value)
                yield family

    def render(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)


@dataclass(frozen=True)
class Scrape:
    """What the collectors of one scrape share."""

    driver_deadline: float
    """Earlier than the scrape's own, which leaves time to report on the GPUs that did answer."""
    programs_deadline: float
    """Until when the gpu collector waits for the names of the programs on the GPUs."""
    handover_deadline: float
    """Until when the usage collector waits for `gpu_use`."""
    gpu_use: Future[GpuUse] = field(default_factory=Future)


class Collector(Protocol):
    name: str

    def collect(self, scrape: Scrape, readings: Readings) -> None: ...


class Scraper:
    def __init__(self, collectors: Sequence[Collector]) -> None:
        self._collectors = [(collector, Worker(collector.name)) for collector in collectors]
        self._lock = threading.Lock()
        self._problems: dict[str, str] = {}
        self._last_body = b""
        self._last_began = -math.inf

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_began

    def scrape(self, budget: float = MAX_BUDGET) -> bytes:
        """Returns readings that were all taken after this call began."""
        arrived = time.monotonic()
        with self._lock:
            # Callers that queued behind one reading share the next.
            if self._last_began <= arrived:
                began = time.monotonic()
                left = max(arrived + budget - began, budget / 3)
                self._last_body = self._read(began, left).render()
                self._last_began = began
            return self._last_body

    def _read(self, began: float, budget: float) -> Readings:
        scrape = Scrape(
            driver_deadline=began + 0.65 * budget,
            programs_deadline=began + 0.75 * budget,
            handover_deadline=began + 0.8 * budget,
        )
        jobs = [
            (collector.name, worker.start(partial(_collect, collector, scrape)))
            for collector, worker in self._collectors
        ]
        everything = Readings()
        for name, job in jobs:
            try:
                readings = result_by(job, began + budget)
                everything.merge(readings)
                problem = "; ".join(readings.problems)
            except Exception as error:
                problem = describe(error)
            everything.add(names.COLLECTOR_SUCCESS, not problem, collector=name)
            self._log_change(name, problem)
        return everything

    def _log_change(self, name: str, problem: str) -> None:
        if problem == self._problems.get(name, ""):
            return
        self._problems[name] = problem
        if problem:
            log.warning("the %s collector fails: %s", name, problem)
        else:
            log.info("the %s collector works again", name)


def _collect(collector: Collector, scrape: Scrape) -> Readings:
    readings = Readings()
    began = time.monotonic()
    collector.collect(scrape, readings)
    readings.add(names.COLLECTOR_DURATION, round(time.monotonic() - began, 6), collector=collector.name)
    return readings


def _encodable(text: str) -> str:
    # Names from the system may hold bytes that are not UTF-8; one must not spoil the whole scrape.
    return text.encode(errors="replace").decode()
