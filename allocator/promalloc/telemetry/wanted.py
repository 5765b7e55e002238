"""The metrics to read, for the rules' `telemetry.sources`."""

from collections.abc import Sequence

from promalloc.telemetry.scrape import METRICS
from promalloc.telemetry.third_party import node_exporter
from promalloc.telemetry.third_party.halves import GPU_METRICS


def needs_node_exporter(sources: Sequence[str]) -> bool:
    return not GPU_METRICS.keys().isdisjoint(sources)


def whole_metrics(sources: Sequence[str]) -> frozenset[str]:
    """Those of which every series is needed."""
    by_source = {"promalloc": METRICS} | {
        source: metrics | node_exporter.METRICS for source, metrics in GPU_METRICS.items()
    }
    return frozenset(name for source in sources for name in by_source[source])


def all_metrics(sources: Sequence[str]) -> frozenset[str]:
    in_part = {node_exporter.CPU_SECONDS, *node_exporter.DISK_METRICS}
    return whole_metrics(sources).union(in_part if needs_node_exporter(sources) else ())
