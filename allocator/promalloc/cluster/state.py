"""Holds what is free across the cluster as arrays, so that a decision needs no Python loop over nodes."""

from collections.abc import Iterable, Mapping
from copy import copy
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.attributes import (
    NODE_ATTRIBUTES,
    SIGNAL_PREFIX,
    FromAccounting,
    FromGpuSample,
    FromNodeSample,
    is_fixed,
    node_attribute,
)
from promalloc.cluster.columns import Column, NumberColumn, column_of
from promalloc.cluster.free import NOTHING_FREE, FreeNode, free
from promalloc.cluster.gpu_states import FreeGpu, GpuState
from promalloc.cluster.memo import memoized
from promalloc.cluster.node_table import Counts, NodeTable
from promalloc.cluster.timeline import Bookings, Timeline
from promalloc.model.lease import Lease
from promalloc.model.node import Drains, DrainTarget, NodeState, NodeStatus
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, ValueKind
from promalloc.model.snapshot import GpuSample, Signal
from promalloc.model.units import GIB, format_duration
from promalloc_exporter.names import JOB_PORTS

Codes = NDArray[np.int8]

# Packing counts free cores and RAM in these steps, so that small changes in use leave its costs as they are.
CPU_STEP = 100
MEMORY_STEP = GIB
_FREEING_WINDOW = 128  # GPUs
USUAL_INTERVAL = 15.0  # seconds between scrapes
_HANDOVER_MARGIN = 3.0
MAX_PORTS_PER_USER = len(JOB_PORTS) // 2  # on one node
_PORTS_FOR_ANYONE = 16  # a user may hold this many on a node, however few that leaves
_MAX_COLUMNS_KEPT = 256
_NO_READING = GpuSample()
_MUTABLE_FIELDS = (
    *("nodes", "drains", "gpu_drains", "_states", "_is_ready", "cpus", "memory", "ports", "free_gpus"),
    *("fingerprints", "gpu_state", "is_free", "share", "vram", "unleased", "in_foreign_use", "exclusive"),
    *("cpus_in_reservations", "memory_in_reservations", "is_kept"),
)


class Allowance(NamedTuple):
    """How many GPUs of some models one quota lets a job have, in thousandths."""

    gpu_model: str
    at_most: float  # if nothing else counted against the quota
    left: float


class _Readings:
    """The columns that come from telemetry alone. All copies of a state share them until the next refresh."""

    def __init__(self, table: NodeTable, statuses: list[NodeStatus], signals: Mapping[str, Signal]) -> None:
        self._table, self._signals = table, signals
        self._samples = [status.sample for status in statuses]

    @memoized(_MAX_COLUMNS_KEPT)
    def column(self, name: str) -> Column:
        if name.startswith(SIGNAL_PREFIX):
            return self._signal(self._signals.get(name.removeprefix(SIGNAL_PREFIX), Signal({})))
        attribute = node_attribute(name)
        if isinstance(attribute, FromNodeSample):
            values = (attribute.read(sample) if sample else None for sample in self._samples)
            return column_of(attribute.kind, values, per_gpu=False)
        assert isinstance(attribute, FromGpuSample)
        readings = []
        for spec, sample in zip(self._table.specs, self._samples, strict=True):
            of_node = sample.gpus if sample else {}
            readings += [of_node.get(gpu.uuid, _NO_READING) for gpu in spec.gpus]
        return column_of(attribute.kind, map(attribute.read, readings), per_gpu=True)

    def _signal(self, signal: Signal) -> Column:
        table, values, default = self._table, signal.values, signal.default
        if signal.per_gpu:
            found = [values.get(gpu.uuid, values.get(gpu.parent or "", default)) for gpu in table.gpus]
        else:
            found = [values.get(spec.name, default) for spec in table.specs]
        return column_of(ValueKind.NUMBER, found, signal.per_gpu)


class ClusterState:
    """What is free on every node and GPU, by the rows and slots of a NodeTable.

    Only `update` and `follow` change it, so call them on a copy while other threads read the original.
    """

    def __init__(
        self,
        table: NodeTable,
        statuses: list[NodeStatus],
        signals: Mapping[str, Signal],
        allocations: AllocationIndex,
        drains: Drains,
    ) -> None:
        self.table = table
        self.timeline = Timeline(table)
        self.allowances: tuple[Allowance, ...] = ()  # set in a view for one job
        self._set_telemetry(statuses, signals)
        rows, slots = len(table), len(table.gpus)
        self.nodes = [NOTHING_FREE] * rows
        self.drains: dict[int, str] = {}  # the reason, by row, for nodes that are drained or withdrawn
        self.gpu_drains: dict[str, str] = {}  # reasons by UUID
        self._states = np.zeros(rows, dtype=np.int8)
        self._is_ready = np.zeros(rows, dtype=np.bool_)
        self.cpus = np.zeros(rows, dtype=np.int64)
        self.memory = np.zeros(rows, dtype=np.int64)
        self.cpus_in_reservations = np.zeros(rows, dtype=np.int64)
        self.memory_in_reservations = np.zeros(rows, dtype=np.int64)
        self.ports = np.zeros(rows, dtype=np.int64)
        self.free_gpus = np.zeros(rows, dtype=np.int64)
        self.gpu_state = np.zeros(slots, dtype=np.int8)
        self.is_free = np.zeros(slots, dtype=np.bool_)  # can be granted whole
        self.share = np.zeros(slots, dtype=np.int16)
        self.vram = np.zeros(slots, dtype=np.int64)
        self.unleased = np.zeros(slots, dtype=np.int16)
        self.in_foreign_use = np.zeros(slots, dtype=np.bool_)
        self.exclusive = np.zeros(slots, dtype=np.bool_)
        self.is_kept = np.zeros(slots, dtype=np.bool_)  # for the jobs that its node's `reserve` names
        self.fingerprints = np.zeros(rows, dtype=np.int64)  # hashes of all that packing costs depend on
        self._overridden: frozenset[int] = frozenset()  # the rows that `with_free` replaced
        self.freeing = 0.0  # among the latest GPUs to be taken or freed, the fraction that were freed
        self._count(range(rows), allocations, drains, same_statuses=False)
        self.freeing = 0.0  # the first count frees nothing

    def copy(self) -> "ClusterState":
        """Returns an independent state. The table and the samples never change, so they are shared."""
        other = copy(self)
        for name in _MUTABLE_FIELDS:
            setattr(other, name, getattr(self, name).copy())
        return other

    def follow(
        self,
        statuses: list[NodeStatus],
        signals: Mapping[str, Signal],
        allocations: AllocationIndex,
        drains: Drains,
    ) -> None:
        """Takes in new telemetry, and works out again only the nodes whose status changed."""
        changed = [row for row, before in enumerate(self.statuses) if statuses[row] != before]
        self._set_telemetry(statuses, signals)
        self._count(changed, allocations, drains, same_statuses=False)

    def rows_of(self, lease: Lease) -> set[int]:
        """Returns the rows on which a lease has, or had, a member."""
        return {row for member in lease.members_ever for row in self.table.rows_holding(member)}

    def update(self, changed: Iterable[int], allocations: AllocationIndex, drains: Drains) -> None:
        """Works out these rows again, after their leases or drains have changed."""
        self._count(changed, allocations, drains, same_statuses=True)

    def with_free(self, nodes: Mapping[int, FreeNode]) -> "ClusterState":
        """Returns a copy in which these rows have these amounts free, for what-if planning."""
        other = self.copy()
        other._overridden = self._overridden.union(nodes)
        other._put(nodes)
        return other

    def with_timeline(self, timeline: Timeline) -> "ClusterState":
        """Returns a state that shares all else with this one, so call `copy` before any change."""
        other = copy(self)
        other.timeline = timeline
        return other

    def with_allowances(self, allowances: tuple[Allowance, ...]) -> "ClusterState":
        """Returns the cluster as it is for a job with these quotas on GPU models. It shares all else."""
        if allowances == self.allowances:
            return self
        other = copy(self)
        other.allowances = allowances
        return other

    def with_bookings(self, bookings: Bookings) -> "ClusterState":
        is_current = bookings is self.timeline.bookings
        return self if is_current else self.with_timeline(Timeline(self.table, bookings))

    def _count(
        self, rows: Iterable[int], allocations: AllocationIndex, drains: Drains, same_statuses: bool
    ) -> None:
        """Recomputes these nodes' free resources and states. `states` adds staleness and flapping."""
        nodes, drained_before = {}, set(self.gpu_drains)
        for row in rows:
            config, status = self.table.configs[row], self.statuses[row]
            self._note_drains(row, drains)
            as_before = same_statuses and row not in self._overridden
            before = self.nodes[row] if as_before and self.gpu_drains.keys() == drained_before else None
            node = nodes[row] = free(config, status, allocations.on(config.spec), self.gpu_drains, before)
            state = min(status.state, NodeState.UNREACHABLE) if status.unreachable else status.state
            if row in self.drains:
                in_use = any(held.lease.live for held in node.allocations)
                state = min(state, NodeState.DRAINING if in_use else NodeState.MAINTENANCE)
            self._states[row], self._is_ready[row] = state, state is NodeState.READY
        self._put(nodes)

    def _put(self, by_row: Mapping[int, FreeNode]) -> None:
        """Writes nodes into the arrays. Memory views set one value several times as fast as NumPy does."""
        cpus, memory, ports = self.cpus.data, self.memory.data, self.ports.data
        free_gpus, state, is_free = self.free_gpus.data, self.gpu_state.data, self.is_free.data
        share, vram, unleased = self.share.data, self.vram.data, self.unleased.data
        in_foreign_use, exclusive = self.in_foreign_use.data, self.exclusive.data
        fingerprints, free_state = self.fingerprints.data, GpuState.FREE
        reserved_cpus, reserved_memory = self.cpus_in_reservations.data, self.memory_in_reservations.data
        for row, node in by_row.items():
            count, amounts = 0, [node.cpus // CPU_STEP, node.memory // MEMORY_STEP]
            for slot, free_gpu in enumerate(node.gpus, self.table.slots(row).start):
                state[slot], share[slot], vram[slot] = free_gpu.state, free_gpu.share, free_gpu.vram
                unleased[slot], exclusive[slot] = free_gpu.unleased, free_gpu.exclusive
                in_foreign_use[slot] = free_gpu.in_foreign_use
                is_free[slot] = whole = free_gpu.state is free_state
                count += whole
                amounts += free_gpu.share, free_gpu.vram, whole
            fingerprints[row] = hash(tuple(amounts))
            if freed := count - free_gpus[row]:
                self.freeing += ((freed > 0) - self.freeing) * min(1, abs(freed) / _FREEING_WINDOW)
            self.nodes[row], cpus[row], memory[row], free_gpus[row] = node, node.cpus, node.memory, count
            ports[row] = len(JOB_PORTS) - len(node.ports_taken)
            reserved_cpus[row], reserved_memory[row] = node.in_reservations
            if node.kept_gpus or self.table.configs[row].kept_gpus:
                self.is_kept[self.table.slots(row)] = [at in node.kept_gpus for at in range(len(node.gpus))]

    def prepare(self) -> None:
        """Builds the columns that the rules read, so that no request has to."""
        for rule in self.table.policy.rules:
            for condition in rule.require:
                self.column(condition.field).test(condition.selector)
            for preference in rule.prefer:
                self.column(preference.field)

    def states(self, now: float) -> Codes:
        """Returns each node's NodeState at this time."""
        states = self._states.copy()
        np.minimum(states, NodeState.STALE.value, out=states, where=now > self.fresh_until)
        np.minimum(states, NodeState.FLAPPING.value, out=states, where=now < self.steady_at)
        return states

    def ready(self, now: float) -> Mask:
        """Marks the nodes whose state is READY at this time. Callers must not change the result."""
        if self._all_steady_at <= now <= self._all_fresh_until:
            return self._is_ready
        return self._is_ready & (now <= self.fresh_until) & (now >= self.steady_at)

    def gpu_states(self, node_states: Codes) -> Codes:
        """Returns each GPU's state with its node's state taken into account, but not what is set aside."""
        of_node, states = node_states[self.table.row_of_slot], self.gpu_state.copy()
        measured = (states == GpuState.FREE) | (states == GpuState.FOREIGN)
        states[(of_node != NodeState.READY) & (states == GpuState.FREE)] = GpuState.UNAVAILABLE
        states[(of_node <= NodeState.STALE) & measured] = GpuState.UNKNOWN
        return states

    def reason(self, row: int, state: NodeState, now: float) -> str | None:
        """Returns the text that explains a node's state, if there is one."""
        status = self.statuses[row]
        if state is NodeState.STALE and status.state is NodeState.READY and status.sample:
            taken_at = status.sample.taken_at
            age, limit = (
                format_duration(round(now - taken_at)),
                format_duration(status.fresh_until - taken_at),
            )
            cause = f": {status.reason}" if status.reason else ""
            return f"its last complete scrape is {age} old, and the limit is {limit}{cause}"
        if state is NodeState.FLAPPING:
            wait = format_duration(max(1, round(status.steady_at - now)))
            return f"it was down recently, and gets work again in {wait} if it stays up"
        if state in (NodeState.DRAINING, NodeState.MAINTENANCE):
            return self.drains.get(row)
        if state is NodeState.UNREACHABLE:
            return status.unreachable
        if state is NodeState.READY and status.sample:
            if not status.sample.all_gpus_listed:
                return "its GPU driver does not answer, so some or all of its GPUs are unknown"
            return status.reason or "; ".join(status.sample.notes) or None
        return status.reason

    def column(self, name: str) -> Column:
        """Returns the values of a rule attribute for every node or every GPU."""
        attribute = NODE_ATTRIBUTES.get(name)
        if isinstance(attribute, FromAccounting):
            return NumberColumn(attribute.read(self).astype(np.float64), attribute.per_gpu)
        return self.table.column(name) if is_fixed(name) else self._readings.column(name)

    def ports_open_to(self, request: Request) -> Counts:
        """Returns how many ports the request's user may still lease on each node.

        No quota counts ports, so a user who holds more than a few on a node must leave as many free there.
        On nodes with enough for the request, the result may be less than the exact figure.
        """
        ports, user = self.ports - MAX_PORTS_PER_USER, request.user.casefold()
        members = (request.workers if request.colocate else 1) + bool(request.head)
        members += sum(group.workers for group in request.groups) if request.colocate else 0
        for row in (ports < max(1, request.ports) * members).nonzero()[0].tolist():
            left, held = self.ports.item(row), self.nodes[row].ports_by_user.get(user, 0)
            ports[row] = max(0, (left - held) // 2, min(left, _PORTS_FOR_ANYONE - held))
        return ports

    def free_gpu(self, row: int, uuid: str) -> FreeGpu:
        """Returns what is free of one GPU. A GPU that the node does not list is unknown."""
        for gpu, free_gpu in zip(self.table.specs[row].gpus, self.nodes[row].gpus, strict=True):
            if gpu.uuid == uuid:
                return free_gpu
        return FreeGpu(GpuState.UNKNOWN)

    def reading(self, row: int, uuid: str) -> GpuSample:
        """Returns a GPU's last reading, in which everything is unknown if there is none."""
        sample = self.statuses[row].sample
        return (sample and sample.gpus.get(uuid)) or _NO_READING

    def _note_drains(self, row: int, drains: Drains) -> None:
        spec, sample = self.table.specs[row], self.statuses[row].sample
        self.drains.pop(row, None)
        by_operator = drains.get(DrainTarget("node", spec.name)) if drains else None
        by_owner = sample.withdrawn if sample else "" if spec.withdrawn else None
        if by_operator is not None or by_owner is not None:
            causes = (("drained", by_operator), ("withdrawn by its owner", by_owner))
            self.drains[row] = "; ".join(
                f"{what}: {why}" if why else what for what, why in causes if why is not None
            )
        for gpu in spec.gpus if drains or self.gpu_drains else ():
            if (reason := drains.get(DrainTarget("gpu", gpu.uuid))) is None:
                self.gpu_drains.pop(gpu.uuid, None)
            else:
                self.gpu_drains[gpu.uuid] = reason

    def _set_telemetry(self, statuses: list[NodeStatus], signals: Mapping[str, Signal]) -> None:
        self.statuses = statuses
        self.signals = signals
        # The seconds that GPUs may take to be free after their job has stopped: it takes a scrape to see that
        # the job has gone, and another to see that they are clear.
        interval = max(filter(None, (status.interval for status in statuses)), default=USUAL_INTERVAL)
        self.handover = 2 * round(interval) + _HANDOVER_MARGIN
        self.fresh_until = np.array([status.fresh_until for status in statuses], dtype=np.float64)
        self.steady_at = np.array([status.steady_at for status in statuses], dtype=np.float64)
        self._all_steady_at = float(self.steady_at.max(initial=-inf))
        self._all_fresh_until = min(
            (status.fresh_until for status in statuses if status.state is NodeState.READY), default=inf
        )
        newest, unread = float(self.fresh_until.max(initial=-inf)), any(each.unread for each in statuses)
        # A partial first read is enough to grant from, but not for anything else, such as ending a lease.
        self.read_in_part = unread and newest > -inf
        self.informed_until = -inf if unread else newest  # after this, no node has a fresh sample
        self._readings = _Readings(self.table, statuses, signals)
        self.rows_with_model: dict[str, list[int]] = {}
        for row, status in enumerate(statuses):
            for model in status.sample.resident if status.sample else ():
                self.rows_with_model.setdefault(model, []).append(row)
