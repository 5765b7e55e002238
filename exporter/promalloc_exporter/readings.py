"""The series of one scrape, and their text form."""

import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest

from promalloc_exporter.catalog import HELP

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


def _encodable(text: str) -> str:
    # Names from the system may hold bytes that are not UTF-8; one must not spoil the whole scrape.
    return text.encode(errors="replace").decode()
