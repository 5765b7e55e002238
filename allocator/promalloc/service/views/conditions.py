"""Finds the nodes, GPUs and leases that need an operator's attention, for the metrics and /trouble.

A node or GPU has at most one problem at a time, and none while it is drained.
"""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from math import inf
from typing import NamedTuple

import numpy as np

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.measured import idle_seconds
from promalloc.cluster.usage.misuse import Intrusion, intrusions, overuse
from promalloc.model.hardware import NodeSpec
from promalloc.model.lease import Lease, gpu_share_of
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.snapshot import GpuSample
from promalloc.model.units import MILLI
from promalloc.service.ledger import Ledger
from promalloc.service.views.lease_conditions import LeaseCondition, lease_conditions

HOT_FROM = 80.0  # Celsius
LOST_FAULT = "lost"
_OFF_THE_BUS = frozenset({LOST_FAULT, "xid_79"})
_BLANK = GpuSample()
_SILENT = (NodeState.LOST, NodeState.DOWN, NodeState.STALE)


class GpuProblem(StrEnum):
    MISSING = "missing"
    FAULT = "fault"


class NodeCondition(NamedTuple):
    node: str
    problem: str  # a node state, `name_conflict`, `gpu_conflict` or `no_driver`


class GpuCondition(NamedTuple):
    node: str
    uuid: str
    number: int
    problem: GpuProblem
    reason: str = ""


class HotGpu(NamedTuple):
    node: str
    uuid: str
    number: int
    celsius: float


class NodeConditions:
    """Finds the nodes and GPUs that have a problem at one moment."""

    def __init__(self, cluster: ClusterState, now: float) -> None:
        self.cluster = cluster
        self.now = now
        self._states = cluster.states(now)
        self._gpu_states = cluster.gpu_state
        self.in_service = np.ones(len(cluster.table), dtype=np.bool_)
        self.in_service[list(cluster.drains)] = False
        self.reporting = self.in_service & (self._states > NodeState.STALE)
        self._watched_gpus = self.reporting[cluster.table.row_of_slot] & ~cluster.table.is_slice
        self._drained_gpus = frozenset(cluster.gpu_drains)

    def expected_nodes(self) -> int:
        return int(np.count_nonzero(self.in_service & (self._states != NodeState.PROVISIONING)))

    def nodes(self) -> list[NodeCondition]:
        specs, statuses, states = self.cluster.table.specs, self.cluster.statuses, self._states.tolist()
        return [
            NodeCondition(specs[row].name, problem)
            for row in np.flatnonzero(self.in_service).tolist()
            if (problem := _problem(states[row], statuses[row]))
        ]

    def gpus(self) -> list[GpuCondition]:
        table, found = self.cluster.table, []
        # A split GPU's state does not show its health.
        suspects = self._watched_gpus & np.isin(self._gpu_states, (GpuState.FAULTY, GpuState.SPLIT))
        for slot in np.flatnonzero(suspects).tolist():
            row, gpu = int(table.row_of_slot[slot]), table.gpus[slot]
            reading = self.cluster.reading(row, gpu.uuid)
            if reading.healthy is False and gpu.uuid not in self._drained_gpus:
                problem = GpuProblem.FAULT if _OFF_THE_BUS.isdisjoint(reading.faults) else GpuProblem.MISSING
                reason = ",".join(sorted(reading.faults))
                found.append(GpuCondition(table.specs[row].name, gpu.uuid, gpu.index, problem, reason))
        return found

    def hot_and_blank_gpus(self) -> tuple[list[HotGpu], list[GpuCondition]]:
        """Returns the hot GPUs, and those with no readings, which is how other exporters show a lost GPU."""
        table, hot, blank = self.cluster.table, [], []
        watched = (self._watched_gpus & (self._gpu_states != GpuState.FAULTY)).tolist()
        for row, (spec, status) in enumerate(zip(table.specs, self.cluster.statuses, strict=True)):
            readings = status.sample.gpus if status.sample else {}
            for slot, gpu in enumerate(spec.gpus, table.slots(row).start):
                reading = readings.get(gpu.uuid)
                if reading is None or not watched[slot] or gpu.uuid in self._drained_gpus:
                    continue
                if reading == _BLANK:
                    blank.append(GpuCondition(spec.name, gpu.uuid, gpu.index, GpuProblem.MISSING, "blank"))
                elif reading.temperature and reading.temperature >= HOT_FROM:
                    hot.append(HotGpu(spec.name, gpu.uuid, gpu.index, reading.temperature))
        return hot, blank


def count_silent(nodes: list[NodeCondition]) -> int:
    silent = set(map(str, _SILENT))
    return sum(node.problem in silent for node in nodes)


def _problem(state: int, status: NodeStatus) -> str | None:
    if state >= NodeState.DRAINING:
        return "no_driver" if status.sample and not status.sample.all_gpus_listed else None
    if status.disputed_gpus:
        return "gpu_conflict"
    if status.disputed_name:
        return "name_conflict"
    return str(NodeState(state))


class IdleLease(NamedTuple):
    lease: Lease
    seconds: float


class Overuse(NamedTuple):
    lease: Lease
    resource: str
    ratio: float  # of use to grant, where it is highest


def idle_leases(leases: Sequence[Lease], cluster: ClusterState, now: float) -> list[IdleLease]:
    return [IdleLease(lease, seconds) for lease in leases if (seconds := idle_seconds(lease, cluster, now))]


def overuses(leases: Sequence[Lease], cluster: ClusterState, now: float) -> list[Overuse]:
    return [Overuse(lease, *each) for lease in leases for each in overuse(lease, cluster, now).items()]


def gpus_by_user(leases: Sequence[Lease]) -> dict[str, float]:
    shares = Counter[str]()
    for lease in leases:
        shares[lease.request.user] += gpu_share_of(lease.members)
    return {user: share / MILLI for user, share in shares.items() if share}


REMEMBERED_FOR = 86_400.0


class VanishedGpus:
    """Remembers the GPUs that their nodes have stopped listing."""

    def __init__(self) -> None:
        self._before: ClusterState | None = None
        self._gone: dict[str, tuple[GpuCondition, float]] = {}  # by UUID, with the time it went

    def follow(self, view: NodeConditions) -> list[GpuCondition]:
        """Returns the missing GPUs. One is dropped when it reappears, or its node is drained or forgotten."""
        before, table = self._before, view.cluster.table
        self._before = view.cluster
        if before and before.table is not table:
            for row, old in enumerate(before.table.specs):
                if (now_at := table.row_of.get(old.name)) is not None:
                    gone = _gone_from(before, row, table.specs[now_at])
                    self._gone.update((gpu.uuid, (gpu, view.now)) for gpu in gone)
            for back in table.gpus if self._gone else ():
                self._gone.pop(back.uuid, None)
        missing = []
        for gpu, since in list(self._gone.values()):
            at = table.row_of.get(gpu.node)
            if at is None or not view.in_service[at] or view.now > since + REMEMBERED_FOR:
                del self._gone[gpu.uuid]
            elif view.reporting[at]:
                missing.append(gpu)
        return missing


def _gone_from(before: ClusterState, row: int, new: NodeSpec) -> list[GpuCondition]:
    old = before.table.specs[row]
    if old.gpus == new.gpus:
        return []
    whole_gpus, kept = (
        [gpu for gpu in old.gpus if not gpu.parent],
        {gpu.uuid for gpu in new.gpus if not gpu.parent},
    )
    if len(kept) >= len(whole_gpus):
        return []  # swapped, not lost
    return [
        GpuCondition(old.name, gpu.uuid, gpu.index, GpuProblem.MISSING, "unlisted")
        for gpu in whole_gpus
        if gpu.uuid not in kept
        and gpu.uuid not in before.gpu_drains
        # Our exporter lists a lost GPU until an operator clears it.
        and LOST_FAULT not in before.reading(row, gpu.uuid).faults
    ]


_PAUSE_PER_WORK = 100
_MAX_PAUSE = 60.0


class SlowFindings(NamedTuple):
    """The findings that need a look at every GPU or lease. They are cached, as no alert is urgent."""

    hot_gpus: list[HotGpu]
    blank_gpus: list[GpuCondition]
    idle: list[IdleLease]
    overuse: list[Overuse]
    intrusions: list[Intrusion]
    gpus_by_user: dict[str, float]


class Findings(NamedTuple):
    cluster: ClusterState
    now: float
    expected_nodes: int
    nodes: list[NodeCondition]
    gpus: list[GpuCondition]
    leases: list[LeaseCondition]
    slow: SlowFindings


class Conditions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._vanished, self._following = VanishedGpus(), threading.Lock()
        self._slow = SlowFindings([], [], [], [], [], {})
        self._slow_due = -inf

    def vanished_gpus(self) -> list[GpuCondition]:
        """Returns the GPUs that their nodes no longer list. It sees only what changes between two calls."""
        with self._following:
            return self._vanished.follow(NodeConditions(self._ledger.state.cluster, self._ledger.clock()))

    def find(self) -> Findings:
        with self._lock:
            state = self._ledger.state
            view, leases = (
                NodeConditions(state.cluster, self._ledger.clock()),
                state.allocations.leases.values(),
            )
            if view.now >= self._slow_due:
                started, live = time.thread_time(), [lease for lease in leases if lease.live]
                self._slow = SlowFindings(
                    *view.hot_and_blank_gpus(),
                    idle_leases(live, view.cluster, view.now),
                    overuses(live, view.cluster, view.now),
                    intrusions(view.cluster, view.now),
                    gpus_by_user(live),
                )
                self._slow_due = view.now + min((time.thread_time() - started) * _PAUSE_PER_WORK, _MAX_PAUSE)
            gpus = view.gpus() + self.vanished_gpus() + self._slow.blank_gpus
            of_leases = list(lease_conditions(leases, view.cluster, view.now, {each.uuid for each in gpus}))
            return Findings(
                view.cluster, view.now, view.expected_nodes(), view.nodes(), gpus, of_leases, self._slow
            )
