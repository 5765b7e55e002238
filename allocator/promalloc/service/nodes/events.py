"""Observes changes to nodes and GPUs, for the event log."""

import numpy as np

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState, Codes
from promalloc.cluster.usage.expiry import has_rebooted
from promalloc.model.event import Event, EventKind
from promalloc.model.node import DrainTarget, NodeState
from promalloc.service.changes import utc_time
from promalloc.service.event_log import EventLog
from promalloc.service.ledger import Ledger

_NEW = -1  # in place of the state of a node that was not there before
_USABLE = "usable"


class EventRecorder:
    """Reports each difference between the cluster and the one that it saw last."""

    def __init__(self, ledger: Ledger, log: EventLog) -> None:
        self._ledger, self._log = ledger, log
        self._cluster: ClusterState | None = None
        self._states: Codes = np.zeros(0, dtype=np.int8)
        self._booted_at: dict[str, float] = {}
        self._gpu_problems: dict[tuple[str, str], str] = {}

    def note_changes(self) -> None:
        state, now = self._ledger.state, self._ledger.clock()
        if state.has_read_telemetry:
            cluster = state.cluster
            states, before = cluster.states(now), self._states_before(cluster)
            if self._cluster is None or cluster.statuses is not self._cluster.statuses:
                self._note_reboots(cluster, now)
            self._note_states(cluster, before, states, now)
            self._note_gpus(cluster, now)
            self._cluster, self._states = cluster, states
        self._log.store()

    def _states_before(self, cluster: ClusterState) -> Codes:
        """Returns the nodes' last known states. At a start these are the log's, and otherwise `ready`."""
        old, specs = self._cluster, cluster.table.specs
        if old and old.table is cluster.table:
            return self._states
        if old:
            rows = old.table.row_of
            return np.array(
                [self._states[rows[each.name]] if each.name in rows else _NEW for each in specs], np.int8
            )
        logged = [each for each in self._log.latest((EventKind.NODE, EventKind.GPU)) if each.after]
        self._gpu_problems = {
            (each.node or "", each.gpu): each.after or ""
            for each in logged
            if each.gpu and each.after != _USABLE
        }
        last = {each.subject: NodeState[(each.after or "").upper()] for each in logged if not each.gpu}
        return np.array([last.get(spec.name, NodeState.READY) for spec in specs], np.int8)

    def _note_states(self, cluster: ClusterState, before: Codes, states: Codes, now: float) -> None:
        old, specs = self._cluster, cluster.table.specs
        if old and old.table is not cluster.table:
            for name in sorted(old.table.row_of.keys() - cluster.table.row_of.keys()):
                self._booted_at.pop(name, None)
                last = str(NodeState(self._states[old.table.row_of[name]]))
                self._log.observe(
                    Event(now, EventKind.NODE, "changed", name, last, None, "no longer known", node=name)
                )
        for row in np.flatnonzero(before != states).tolist():
            name, state = specs[row].name, NodeState(states[row])
            was = str(NodeState(before[row])) if old and before[row] != _NEW else None
            reason = cluster.reason(row, state, now)
            self._log.observe(Event(now, EventKind.NODE, "changed", name, was, str(state), reason, node=name))

    def _note_reboots(self, cluster: ClusterState, now: float) -> None:
        for spec, status in zip(cluster.table.specs, cluster.statuses, strict=True):
            if status.sample and (booted_at := status.sample.booted_at):
                if has_rebooted(self._booted_at.get(spec.name), booted_at):
                    reason = f"by its own clock, it booted at {utc_time(min(booted_at, 2**33))}"
                    self._log.observe(
                        Event(now, EventKind.REBOOT, "rebooted", spec.name, reason=reason, node=spec.name)
                    )
                self._booted_at[spec.name] = booted_at

    def _note_gpus(self, cluster: ClusterState, now: float) -> None:
        table = cluster.table
        problems = {
            (table.specs[row].name, uuid): ("drained", reason)
            for uuid, reason in cluster.gpu_drains.items()
            for row in table.rows_drained_by(DrainTarget("gpu", uuid))
        }
        for slot in np.flatnonzero(cluster.gpu_state == GpuState.FAULTY.value).tolist():
            row, uuid = int(table.row_of_slot[slot]), table.gpus[slot].uuid
            problems[table.specs[row].name, uuid] = "faulty", ", ".join(cluster.reading(row, uuid).faults)
        for name, uuid in sorted(problems.keys() | self._gpu_problems.keys()):
            before = self._gpu_problems.get((name, uuid), _USABLE)
            after, reason = problems.get((name, uuid), (_USABLE, ""))
            if name not in table.row_of:
                self._gpu_problems.pop((name, uuid))
            elif before != after and (
                before != "faulty" or cluster.reading(table.row_of[name], uuid).healthy
            ):
                event = Event(
                    now, EventKind.GPU, "changed", uuid, before, after, reason or None, node=name, gpu=uuid
                )
                self._log.observe(event)
                self._gpu_problems[name, uuid] = after
                if after == _USABLE:
                    del self._gpu_problems[name, uuid]
