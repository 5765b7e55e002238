"""Describes the nodes, totals and health of the published state, for /nodes, /cluster and /metrics."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from promalloc.cluster.free import FreeNode
from promalloc.cluster.gpu_states import COUNTED_STATES, GpuState
from promalloc.cluster.state import Codes
from promalloc.cluster.usage.measured import Usage, activity, idle_time, usage
from promalloc.cluster.usage.running import is_attributed
from promalloc.model.booking import Maintenance, Reservation
from promalloc.model.lease import Lease, LeaseState
from promalloc.model.node import NodeConfig, NodeState
from promalloc.model.snapshot import NodeSample
from promalloc.rules.file import problem_lines
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.availability import shown_gpu_states
from promalloc.service.errors import no_such_node
from promalloc.service.ledger import Ledger
from promalloc.service.nodes.refresher import Refresher
from promalloc.service.state import State
from promalloc.service.views.conditions import Conditions, GpuCondition


class NodeView(NamedTuple):
    config: NodeConfig
    state: NodeState
    reason: str | None
    drained: bool
    sample: NodeSample | None  # None unless it is fresh
    free: FreeNode
    gpu_states: list[GpuState]
    withdrawn: bool
    gpu_drains: dict[str, str]
    maintenance: Sequence[Maintenance]
    reservations: Sequence[Reservation]
    missing_gpus: Sequence[GpuCondition]


class MeasuredLease(NamedTuple):
    """A lease's use as telemetry measures it."""

    attributed: bool = False
    usage: Usage = Usage(None, None, None, None)
    idle_for: float | None = None
    running_for: float = 0


class ClusterTotals(NamedTuple):
    nodes: dict[NodeState, int]
    gpus: dict[GpuState, int]
    leases: dict[LeaseState, int]
    queued: int
    cpus: int
    free_cpus: int
    memory: int
    free_memory: int
    telemetry_age: float | None


class Status:
    def __init__(
        self,
        ledger: Ledger,
        refresher: Refresher,
        conditions: Conditions,
        other_warnings: Callable[[], Iterable[str | None]],
    ) -> None:
        self._other_warnings = other_warnings
        self._ledger = ledger
        self._refresher = refresher
        self._conditions = conditions

    def node(self, name: str) -> NodeView:
        admission = self._ledger.admission(self._ledger.state)
        if (row := admission.cluster.table.row_of.get(name)) is None:
            raise no_such_node(name)
        return _node_views(admission, [row], self._conditions.vanished_gpus())[0]

    def nodes(
        self, states: Sequence[NodeState] | None, after: str, limit: int
    ) -> tuple[list[NodeView], str | None]:
        """Returns one page of nodes in order of name, and the `after` of the next page if there is one."""
        admission = self._ledger.admission(self._ledger.state)
        cluster, now = admission.cluster, admission.now
        first = bisect_right(cluster.table.specs, after, key=lambda spec: spec.name) if after else 0
        rows = np.flatnonzero(np.isin(cluster.states(now)[first:], states or list(NodeState))) + first
        page = _node_views(admission, rows[:limit].tolist(), self._conditions.vanished_gpus())
        return page, page[-1].config.spec.name if len(rows) > limit else None

    def totals(self) -> ClusterTotals:
        state = self._ledger.state
        admission = self._ledger.admission(state)
        states = state.cluster.states(admission.now)
        return cluster_totals(state, admission.now, states, shown_gpu_states(admission, states))

    def measured(self, lease: Lease) -> MeasuredLease:
        if not (lease.live and lease.members):
            return MeasuredLease()
        cluster, now = self._ledger.state.cluster, self._ledger.clock()
        idle_for, age = idle_time(lease, activity(lease, cluster, now)), max(0, now - lease.granted_at)
        return MeasuredLease(is_attributed(lease, cluster), usage(lease, cluster, now), idle_for, age)

    def telemetry_problem(self) -> str | None:
        """Says why nothing is known of any node, or returns None if something is."""
        cluster, now = self._ledger.state.cluster, self._ledger.clock()
        if now <= cluster.informed_until:
            return None
        if self._refresher.problem or not len(cluster.table):
            return self._refresher.problem or "no exporter has answered yet"
        state = NodeState(cluster.states(now)[0])
        example = f"{cluster.table.specs[0].name} is {state}: {cluster.reason(0, state, now)}"
        return example if len(cluster.table) == 1 else f"for example, {example}"

    def warnings(self) -> list[str]:
        """Returns the problems that do not stop grants yet."""
        rules, signals = self._refresher.rules, dict(self._refresher.source.signal_problems)
        return [
            *filter(None, [self._refresher.problem, *self._other_warnings()]),
            *(f"rules rejected: {line}" for line in problem_lines(rules.path, rules.problems)),
            *(f"signal {name}: {problem}" for name, problem in signals.items()),
        ]


def cluster_totals(published: State, now: float, states: Codes, gpu_states: Codes) -> ClusterTotals:
    """Adds up the nodes, GPUs and leases. `states` has each node's state, and `gpu_states` each GPU's."""
    cluster, leases = published.cluster, published.allocations.leases.values()
    ready = states == NodeState.READY
    gpus = np.bincount(gpu_states, minlength=len(GpuState)).tolist()
    free_cpus, free_memory = cluster.cpus[ready].tolist(), cluster.memory[ready].tolist()
    nodes = np.bincount(states, minlength=len(NodeState)).tolist()
    by_state = Counter(lease.state for lease in leases)
    newest = max((each.sample.taken_at for each in cluster.statuses if each.sample), default=None)
    return ClusterTotals(
        {state: nodes[state] for state in NodeState},
        {state: gpus[state] for state in COUNTED_STATES},
        {state: by_state[state] for state in (LeaseState.ACTIVE, LeaseState.ORPHANED)},
        len(published.queue),
        sum(cluster.table.cpus.tolist()),
        sum(free_cpus),
        sum(cluster.table.memory.tolist()),
        sum(free_memory),
        None if newest is None else max(0, now - newest),
    )


def _node_views(admission: Admission, rows: list[int], vanished: Sequence[GpuCondition]) -> list[NodeView]:
    cluster, now = admission.cluster, admission.now
    states, table = cluster.states(now), cluster.table
    gpu_states, views = shown_gpu_states(admission, states), []
    for row in rows:
        state, spec = NodeState(states[row]), table.specs[row]
        views.append(
            NodeView(
                table.configs[row],
                state,
                cluster.reason(row, state, now),
                row in cluster.drains,
                cluster.statuses[row].sample if state > NodeState.STALE else None,
                cluster.nodes[row],
                [GpuState(code) for code in gpu_states[table.slots(row)].tolist()],
                spec.withdrawn,
                {
                    gpu.uuid: cluster.gpu_drains[gpu.uuid]
                    for gpu in spec.gpus
                    if gpu.uuid in cluster.gpu_drains
                },
                cluster.timeline.maintenance.get(spec.name, ()),
                cluster.timeline.reservations.get(row, ()),
                [each for each in vanished if each.node == spec.name],
            )
        )
    return views
