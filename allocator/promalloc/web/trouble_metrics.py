"""The series that name a node, GPU, lease or user. Each metric keeps only its most pressing ones."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from promalloc.model.lease import Lease
from promalloc.service.service import Service
from promalloc.service.views.conditions import Conditions, Findings, NodeCondition, count_silent

MAX_SERIES = 500
_MAX_LABEL = 253


class _Family(NamedTuple):
    name: str
    meaning: str
    labels: Sequence[str]
    series: list[tuple[Sequence[str], float]]  # the most pressing first


class TroubleMetrics(Collector):
    def __init__(self, service: Service, prefix: str) -> None:
        self._trouble = Conditions(service.ledger)
        self._last_seen = service.refresher.last_seen
        self._prefix = prefix

    def collect(self) -> Iterator[Metric]:
        found, prefix = self._trouble.find(), self._prefix
        yield GaugeMetricFamily(prefix + "expected_nodes", "Known and not drained.", found.expected_nodes)
        yield GaugeMetricFamily(prefix + "silent_nodes", "Lost, down or stale.", count_silent(found.nodes))
        omitted = GaugeMetricFamily(prefix + "omitted_series", "Series over the cap.", labels=["metric"])
        for name, meaning, labels, series in self._families(found):
            family = GaugeMetricFamily(prefix + name, meaning, labels=labels)
            for texts, value in series[:MAX_SERIES]:
                family.add_metric([text[:_MAX_LABEL] for text in texts], value)
            omitted.add_metric([prefix + name], len(series[MAX_SERIES:]))
            yield family
        yield omitted

    def _families(self, found: Findings) -> Iterator[_Family]:
        slow = found.slow
        yield _Family(
            "node_trouble",
            "A node that needs an operator.",
            ["node", "problem"],
            [(node, 1) for node in sorted(found.nodes, key=self._newest_death_first)],
        )
        yield _Family(
            "gpu_trouble",
            "A GPU that needs an operator.",
            ["node", "uuid", "index", "problem", "reason"],
            [((gpu.node, gpu.uuid, str(gpu.number), gpu.problem, gpu.reason), 1) for gpu in found.gpus],
        )
        yield _highest_first(
            "hot_gpu_celsius",
            "The temperature of a hot GPU.",
            ["node", "uuid", "index"],
            [((gpu.node, gpu.uuid, str(gpu.number)), gpu.celsius) for gpu in slow.hot_gpus],
        )
        yield _highest_first(
            "lease_idle_seconds",
            "How long a lease has been idle.",
            ["lease", "user"],
            [(_owned(each.lease), each.seconds) for each in slow.idle],
        )
        yield _highest_first(
            "lease_overuse_ratio",
            "Use over grant, where that is above 1.",
            ["lease", "user", "resource"],
            [((*_owned(each.lease), each.resource), each.ratio) for each in slow.overuse],
        )
        yield _highest_first(
            "gpu_intruder_processes",
            "Processes on a leased GPU that belong to another user or lease.",
            ["node", "uuid", "index", "lease", "user", "intruder", "intruder_lease"],
            [
                ((node, gpu.uuid, str(gpu.index), *_owned(holder), use.user, use.lease), use.processes)
                for node, gpu, holder, use in slow.intrusions
            ],
        )
        yield _highest_first(
            "granted_gpus",
            "GPUs in a user's live leases.",
            ["user"],
            [((user,), cards) for user, cards in slow.gpus_by_user.items()],
        )

    def _newest_death_first(self, trouble: NodeCondition) -> tuple[bool, float]:
        """So that nodes which have long been dead cannot crowd out the next one."""
        return trouble.problem not in ("down", "lost"), -(self._last_seen(trouble.node) or 0)


def _highest_first(
    name: str, meaning: str, labels: Sequence[str], series: list[tuple[Sequence[str], float]]
) -> _Family:
    return _Family(name, meaning, labels, sorted(series, key=lambda each: -each[1]))


def _owned(lease: Lease) -> tuple[str, str]:
    return lease.id, lease.request.user
