"""The metrics that name nodes, GPUs, leases, users or teams. Each is capped, so a scrape stays small."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from promalloc.model.lease import Lease
from promalloc.model.units import MILLI
from promalloc.service.service import Service
from promalloc.service.state import State
from promalloc.service.views.conditions import Findings, NodeCondition, count_silent

PREFIX = "promalloc_allocator_"
MAX_SERIES = 500
_MAX_LABEL_LENGTH = 253


class _CappedMetric(NamedTuple):
    name: str
    help_text: str
    labels: Sequence[str]
    series: list[tuple[Sequence[str], float]]  # the most urgent first


def condition_metrics(service: Service) -> Iterator[Metric]:
    """Yields the metrics that alerts use. Each keeps its MAX_SERIES most urgent series."""
    found = service.conditions.find()
    yield GaugeMetricFamily(
        PREFIX + "expected_nodes", "Nodes that are known and not drained.", found.expected_nodes
    )
    yield GaugeMetricFamily(
        PREFIX + "silent_nodes", "Nodes that are lost, down or stale.", count_silent(found.nodes)
    )
    omitted = GaugeMetricFamily(PREFIX + "omitted_series", "Series left out by the cap.", labels=["metric"])
    for name, help_text, labels, series in _capped_metrics(service, found):
        family = GaugeMetricFamily(PREFIX + name, help_text, labels=labels)
        for texts, value in series[:MAX_SERIES]:
            family.add_metric([text[:_MAX_LABEL_LENGTH] for text in texts], value)
        omitted.add_metric([PREFIX + name], len(series[MAX_SERIES:]))
        yield family
    yield omitted


def _capped_metrics(service: Service, found: Findings) -> Iterator[_CappedMetric]:
    slow = found.slow
    yield _CappedMetric(
        "node_trouble",
        "A node that needs an operator.",
        ["node", "problem"],
        [(node, 1) for node in sorted(found.nodes, key=partial(_newest_failure_first, service))],
    )
    yield _CappedMetric(
        "gpu_trouble",
        "A GPU that needs an operator.",
        ["node", "uuid", "index", "problem", "reason"],
        [((gpu.node, gpu.uuid, str(gpu.number), gpu.problem, gpu.reason), 1) for gpu in found.gpus],
    )
    yield _CappedMetric(
        "lease_trouble",
        "A running lease that something has gone wrong with.",
        ["lease", "user", "problem", "node"],
        [((*_lease_and_user(lease), problem, node or ""), 1) for lease, problem, node in found.leases],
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
        [(_lease_and_user(each.lease), each.seconds) for each in slow.idle],
    )
    state, now = service.state, service.ledger.clock()
    yield _highest_first(
        "lease_overstay_seconds",
        "How long a preempted lease has stayed beyond its notice.",
        ["lease", "user"],
        [
            (_lease_and_user(each), now - each.gone_by)
            for each in state.allocations.noticed.values()
            if now > each.gone_by
        ],
    )
    yield _highest_first(
        "lease_overuse_ratio",
        "Measured use divided by the grant, where that is above 1.",
        ["lease", "user", "resource"],
        [((*_lease_and_user(each.lease), each.resource), each.ratio) for each in slow.overuse],
    )
    yield _highest_first(
        "gpu_intruder_processes",
        "Processes on a leased GPU that belong to another user or lease.",
        ["node", "uuid", "index", "lease", "user", "intruder", "intruder_lease"],
        [
            (
                (node, gpu.uuid, str(gpu.index), *_lease_and_user(holder), use.user, use.lease),
                use.processes,
            )
            for node, gpu, holder, use in slow.intrusions
        ],
    )
    waste = service.waste.current()
    yield _highest_first(
        "waste_seconds",
        "How long a case of waste has lasted.",
        ["kind", "lease", "user", "node"],
        _largest_of_each(
            ((each.kind, each.lease.id if each.lease else "", each.user, each.nodes[0]), now - each.since)
            for each in waste
        ),
    )
    lost: dict[Sequence[str], float] = defaultdict(float)
    for each in waste:
        lost[each.kind, each.user] += each.gpus
    yield _highest_first(
        "wasted_gpus", "GPUs that a user is wasting now.", ["kind", "user"], list(lost.items())
    )
    warned = ((lease, lease.warning) for lease in state.allocations.leases.values() if lease.live)
    yield _CappedMetric(
        "lease_reclaim_seconds",
        "Time until reclaim_unused takes back a lease whose holder it has warned.",
        ["lease", "user"],
        [
            (_lease_and_user(lease), max(0, each.reclaim_at - now))
            for lease, each in warned
            if each and not each.trial
        ],
    )
    yield _highest_first(
        "granted_gpus",
        "GPUs in a user's live leases.",
        ["user"],
        [((user,), gpus) for user, gpus in slow.gpus_by_user.items()],
    )
    yield from _sharing_metrics(state, now)


def _sharing_metrics(state: State, now: float) -> Iterator[_CappedMetric]:
    """Yields who waits for how much and how long, and what each team has and has had."""
    asked: dict[Sequence[str], float] = defaultdict(float)
    waited: dict[Sequence[str], float] = defaultdict(float)
    for lease in state.queue.leases.values():
        who = lease.request.user, lease.request.team or ""
        asked[who] += lease.request.job_gpus / MILLI
        waited[who] = max(waited[who], now - lease.granted_at)
    yield _highest_first(
        "queued_gpus", "GPUs that a user's waiting jobs ask for.", ["user", "team"], list(asked.items())
    )
    yield _highest_first(
        "user_wait_seconds", "Age of a user's oldest waiting job.", ["user", "team"], list(waited.items())
    )
    held = state.quota_usage.held_gpus()
    for name, help_text, amounts in (
        ("team_gpus", "GPUs in a team's live leases.", held),
        (
            "team_past_gpus",
            "A team's mean GPUs, by which the queue is ordered.",
            state.quota_usage.past_gpus(now),
        ),
    ):
        series = [
            ((team,), gpus / MILLI) for (kind, team), gpus in amounts.items() if kind == "team" and gpus > 0
        ]
        yield _highest_first(name, help_text, ["team"], list(series))


def _newest_failure_first(service: Service, condition: NodeCondition) -> tuple[bool, float]:
    """Sorts nodes so that those which failed long ago cannot crowd out a new failure."""
    return condition.problem not in ("down", "lost"), -(service.refresher.last_seen(condition.node) or 0)


def _highest_first(
    name: str, help_text: str, labels: Sequence[str], series: list[tuple[Sequence[str], float]]
) -> _CappedMetric:
    return _CappedMetric(name, help_text, labels, sorted(series, key=lambda each: -each[1]))


def _largest_of_each(series: Iterable[tuple[Sequence[str], float]]) -> list[tuple[Sequence[str], float]]:
    """Keeps one series for each set of labels, since Prometheus rejects a scrape that has two."""
    return list(dict(sorted(series, key=lambda each: each[1])).items())


def _lease_and_user(lease: Lease) -> tuple[str, str]:
    return lease.id, lease.request.user
