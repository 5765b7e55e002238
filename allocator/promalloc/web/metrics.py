"""The allocator's own Prometheus metrics. Those of single nodes and users are in capped_metrics.py."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from promalloc.model.booking import reservations_in
from promalloc.model.lease import Lease
from promalloc.model.units import MILLI
from promalloc.scheduler.quota.costs import reserved_gpu_time
from promalloc.service.service import Service
from promalloc.web.capped_metrics import PREFIX, condition_metrics

_OUTCOMES = (
    *("granted", "dry_run", "repeated", "busy", "never_fits", "denied", "invalid_request", "too_large"),
    *("queued", "over_quota", "queue_full", "rate_limited"),
    *("json_required", "idempotency_mismatch", "telemetry_stale", "store_unavailable", "internal_error"),
)
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_WAIT_BUCKETS = (10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400)


class Metrics(Collector):
    """Counts requests, waits and preemptions, and reads all other metrics from the service at each scrape."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.registry = CollectorRegistry()
        self._requests = Counter(
            PREFIX + "requests", "Calls of POST /allocate, by outcome.", ["code"], registry=self.registry
        )
        self._duration = Histogram(
            PREFIX + "request_duration_seconds",
            "Time to answer POST /allocate.",
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self._waits = Histogram(
            PREFIX + "wait_seconds",
            "Time that a job spent in the queue before it started.",
            buckets=_WAIT_BUCKETS,
            registry=self.registry,
        )
        self._preemptions = Counter(
            PREFIX + "preemptions", "Leases that were told to leave.", registry=self.registry
        )
        service.ledger.on_lease_change.append(self._count_change)
        self._by_outcome = {outcome: self._requests.labels(outcome) for outcome in _OUTCOMES}
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_request(self, outcome: str, seconds: float) -> None:
        (self._by_outcome.get(outcome) or self._requests.labels(outcome)).inc()
        self._duration.observe(seconds)

    def _count_change(self, old: Lease, new: Lease) -> None:
        if old.queued and new.members:
            self._waits.observe(max(0, new.granted_at - new.asked_at))
        if new.notice and not old.notice:
            self._preemptions.inc()

    def collect(self) -> Iterator[Metric]:
        status, refresher = self._service.status, self._service.refresher
        totals = status.totals()
        yield _by_state("nodes", "Nodes, by state.", totals.nodes)
        yield _by_state("gpus", "GPUs and MIG slices, by state.", totals.gpus)
        yield _by_state("leases", "Live leases, by state.", {"queued": totals.queued, **totals.leases})
        for name, help_text, value in (
            ("rules_valid", "0 while the rules file on disk is rejected.", not refresher.rules.problems),
            (
                "store_up",
                "0 while the lease database cannot be written.",
                not self._service.ledger.store_problem,
            ),
            ("telemetry_up", "0 if the last read of telemetry failed.", not refresher.problem),
            ("telemetry_age_seconds", "Age of the newest complete scrape.", totals.telemetry_age),
            ("failing_signals", "Signals that cannot be queried.", len(refresher.source.signal_problems)),
            ("clock_steady", "0 while there is a warning about the clock.", not self._service.clock_warning),
            (
                "unknown_leases",
                "Leases of running jobs that the database lacks.",
                self._service.unknown_leases.count,
            ),
        ):
            if value is not None:
                yield GaugeMetricFamily(PREFIX + name, help_text, value)
        yield CounterMetricFamily(
            PREFIX + "rules_reload_failures",
            "Edits of the rules that were rejected.",
            refresher.rules.failures,
        )
        yield from condition_metrics(self._service)
        yield from _queue_metrics(self._service)


def _queue_metrics(service: Service) -> Iterator[Metric]:
    state, now = service.state, service.ledger.clock()
    reservations = reservations_in(state.bookings)
    counts = {"confirmed": 0, "active": 0, "at_risk": 0}
    for each in reservations:
        counts["at_risk" if each.problem else each.state] += 1
    yield _by_state("reservations", "Reservations that have not ended, by state.", counts)
    yield GaugeMetricFamily(
        PREFIX + "reserved_gpu_seconds",
        "GPU time that reservations still have ahead of them.",
        reserved_gpu_time(reservations, now, inf) / MILLI,
    )
    oldest = min((lease.granted_at for lease in state.queue.leases.values()), default=now)
    yield GaugeMetricFamily(
        PREFIX + "longest_wait_seconds", "Age of the oldest waiting lease.", max(0, now - oldest)
    )
    yield GaugeMetricFamily(
        PREFIX + "preempting_leases",
        "Live leases that have been told to leave.",
        len(state.allocations.noticed),
    )


def _by_state(name: str, help_text: str, counts: Mapping[Any, int]) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, help_text, labels=["state"])
    for state, count in counts.items():
        family.add_metric([str(state)], count)
    return family
