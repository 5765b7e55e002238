"""Records changes to nodes and GPUs as events. The latest are kept in memory, for people to read."""

import threading
from collections import deque
from itertools import count, islice

import numpy as np
from msgspec import Struct

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState, Codes
from promalloc.cluster.usage.expiry import has_rebooted
from promalloc.model.node import DrainTarget, NodeState
from promalloc.service.ledger import Ledger
from promalloc.telemetry.source import Clock

MAX_KEPT = 10_000


class Event(Struct, frozen=True):
    id: int
    time: float
    kind: str
    node: str
    gpu: str | None
    before: str | None
    after: str | None
    reason: str | None


class Events:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._kept: deque[Event] = deque(maxlen=MAX_KEPT)
        self._ids = count(int(clock() * 1000))  # so that they still rise after a restart

    def add(
        self,
        kind: str,
        node: str,
        before: str | None,
        after: str | None,
        reason: str | None,
        gpu: str | None = None,
    ) -> None:
        with self._lock:
            self._kept.append(Event(next(self._ids), self._clock(), kind, node, gpu, before, after, reason))

    def all(self) -> list[Event]:
        """Returns the events that are kept, oldest first."""
        with self._lock:
            return list(self._kept)

    def newest(self, limit: int) -> list[Event]:
        with self._lock:
            return list(islice(reversed(self._kept), limit))


class EventRecorder:
    """Records an event for each difference between the cluster and the one that it saw last."""

    def __init__(self, ledger: Ledger, events: Events) -> None:
        self._ledger, self._events = ledger, events
        self._cluster: ClusterState | None = None
        self._states: Codes = np.zeros(0, dtype=np.int8)
        self._booted_at: dict[str, float] = {}
        self._gpu_problems: dict[tuple[str, str], str] = {}

    def note_changes(self) -> None:
        state, now = self._ledger.state, self._ledger.clock()
        if not state.has_read_telemetry:
            return
        cluster = state.cluster
        states, faulty = cluster.states(now), np.flatnonzero(cluster.gpu_state == GpuState.FAULTY.value)
        if self._cluster is None or cluster.statuses is not self._cluster.statuses:
            self._note_reboots(cluster)
        self._note_states(cluster, states, now)
        self._note_gpus(cluster, faulty.tolist(), cluster.gpu_drains)
        self._cluster, self._states = cluster, states

    def _note_states(self, cluster: ClusterState, states: Codes, now: float) -> None:
        old, specs = self._cluster, cluster.table.specs
        if old is None:
            before = np.full(len(states), NodeState.READY)  # at a start, only problems are reported
        elif old.table is cluster.table:
            before = self._states
        else:
            rows = old.table.row_of
            before = np.array([self._states[rows[spec.name]] if spec.name in rows else -1 for spec in specs])
            for name in sorted(rows.keys() - cluster.table.row_of.keys()):
                self._booted_at.pop(name, None)
                self._events.add(
                    "node", name, str(NodeState(self._states[rows[name]])), None, "no longer known"
                )
        for row in np.flatnonzero(before != states).tolist():
            state, was = (
                NodeState(states[row]),
                str(NodeState(before[row])) if old and before[row] >= 0 else None,
            )
            self._events.add("node", specs[row].name, was, str(state), cluster.reason(row, state, now))

    def _note_reboots(self, cluster: ClusterState) -> None:
        for spec, status in zip(cluster.table.specs, cluster.statuses, strict=True):
            if status.sample and (booted_at := status.sample.booted_at):
                if has_rebooted(self._booted_at.get(spec.name), booted_at):
                    self._events.add("reboot", spec.name, None, None, "its boot time has changed")
                self._booted_at[spec.name] = booted_at

    def _note_gpus(self, cluster: ClusterState, faulty: list[int], drains: dict[str, str]) -> None:
        table = cluster.table
        problems = {
            (table.specs[row].name, uuid): ("drained", reason)
            for uuid, reason in drains.items()
            for row in table.rows_drained_by(DrainTarget("gpu", uuid))
        }
        for slot in faulty:
            row, gpu = int(table.row_of_slot[slot]), table.gpus[slot]
            problems[table.specs[row].name, gpu.uuid] = (
                "faulty",
                ", ".join(cluster.reading(row, gpu.uuid).faults),
            )
        for name, uuid in sorted(problems.keys() | self._gpu_problems.keys()):
            before, (after, reason) = (
                self._gpu_problems.get((name, uuid), "usable"),
                problems.get((name, uuid), ("usable", "")),
            )
            if name not in table.row_of:
                self._gpu_problems.pop((name, uuid))
            elif before != after and (
                before != "faulty" or cluster.reading(table.row_of[name], uuid).healthy
            ):
                self._events.add("gpu", name, before, after, reason or None, uuid)
                self._gpu_problems[name, uuid] = after
                if after == "usable":
                    del self._gpu_problems[name, uuid]
