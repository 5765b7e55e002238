"""Builds and publishes a new cluster state for each snapshot or set of rules. No request waits for this."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from promalloc.cluster.node_status import NodeTracker
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.event import Event, EventKind
from promalloc.model.node import DrainTarget, NodeState
from promalloc.model.policy import SignalQuery
from promalloc.model.snapshot import Snapshot
from promalloc.model.units import quoted
from promalloc.rules.file import RulesFile
from promalloc.service.errors import ApiError, no_such_node
from promalloc.service.ledger import Ledger
from promalloc.service.nodes.inventory import Inventory
from promalloc.service.writer import Write
from promalloc.store.errors import StoreError
from promalloc.telemetry.source import SignalTrial, Source, TelemetryError
from promalloc.telemetry.third_party.registry import needs_node_exporter

log = logging.getLogger(__name__)
_DATABASE_TIMEOUT = 1.0


class Refresher:
    def __init__(self, ledger: Ledger, rules: RulesFile, source: Source) -> None:
        self.rules = rules
        self.source = source
        self.problem: str | None = f"{source.description} has not been read yet"
        self._ledger = ledger
        self._snapshot = Snapshot()
        self._building = threading.RLock()
        self._inventory = Inventory(ledger)
        self._tracker = NodeTracker()
        self._unreachable: Mapping[str, str] = {}
        self._rebuild()

    def refresh(self) -> None:
        """Reads the telemetry once. After a failure the last snapshot stays, and goes stale as it ages."""
        self._follow_other_allocators()
        try:
            snapshot = self.source.read(self.rules.policy, None if self.has_read else self._take_part)
        except TelemetryError as error:
            if self.problem != str(error):
                log.warning("No telemetry: %s", error)
            self.problem = str(error)
            return
        except Exception:
            self.problem = f"reading {self.source.description} failed: see the allocator's log"
            raise
        if snapshot != self._snapshot:
            self._snapshot = snapshot
            self._rebuild()
        if self.problem:
            log.info("Reading %s", self.source.description)
        self.problem = None

    def follow_rules(self) -> None:
        if self.rules.poll():
            self._rebuild()

    def follow_probe(self, unreachable: Mapping[str, str]) -> None:
        if unreachable != self._unreachable:
            self._unreachable = unreachable
            self._rebuild()

    def forget(self, node: str, actor: str) -> None:
        """Forgets a lost node. Its GPUs' drains stay, since the GPUs may turn up in another machine."""

        def command(write: Write) -> None:
            _check_forgettable(write.state.cluster, node)
            write.transaction.remove_node(node)
            write.set_drain(DrainTarget("node", node), None, node, actor)
            write.record(
                Event(write.clock(), EventKind.NODE, "forgotten", node, "lost", actor=actor, node=node)
            )

        with self._building:
            self._ledger.write(command)
            self._inventory.forget(node)
            self._rebuild()
        log.info("Node %r is forgotten", node)

    def try_signals(self, queries: Mapping[str, SignalQuery]) -> SignalTrial:
        return self.source.try_signals(queries, self._snapshot.reports)

    @property
    def has_read(self) -> bool:
        return self._snapshot.is_whole

    def last_seen(self, node: str) -> float | None:
        return self._inventory.last_seen(node)

    def _take_part(self, part: Snapshot) -> None:
        """Publishes a partial first read, so that grants need not wait until a large fleet has been read."""
        with self._building:
            trusted = self._tracker.trusted_part(self._inventory.specs, part)
            if trusted != self._snapshot:
                self._snapshot = trusted
                self._rebuild()

    def _follow_other_allocators(self) -> None:
        if self._ledger.store_problem:
            return
        with self._building, suppress(StoreError):  # telemetry is read even if the database fails
            self._ledger.read(self._ledger.store.revision, _DATABASE_TIMEOUT)  # gives up early if it hangs
            has_news = self._inventory.follow_store()
            if needs_node_exporter(self.rules.policy.telemetry.sources):  # our exporter keeps faults itself
                has_news |= self._inventory.follow_faults()
            if has_news:
                self._rebuild()

    def _rebuild(self) -> None:
        with self._building:
            policy, snapshot = self.rules.policy, self._snapshot
            known, sampled_at = self._inventory.specs, self._inventory.sampled_at
            found = self._tracker.update(known, snapshot, policy.telemetry, sampled_at)
            table = self._ledger.state.cluster.table
            if table.policy is not policy or table.specs != found.specs:
                table = NodeTable(found.specs, policy)
            statuses = list(found.statuses)
            for name, former in self._inventory.remember(found).items():
                if statuses[row := table.row_of[name]].state is NodeState.READY:
                    reason = (
                        f"it was {former} until now, and has yet to take over that node's drain and faults"
                    )
                    statuses[row] = replace(statuses[row], state=NodeState.STALE, reason=reason)
            for name in self._unreachable.keys() & table.row_of.keys():
                row = table.row_of[name]
                statuses[row] = replace(statuses[row], unreachable=self._unreachable[name])
            state = self._ledger.state
            if state.cluster.table is table:
                cluster = state.cluster.copy()
                cluster.follow(statuses, snapshot.signals, state.allocations, state.drains)
            else:
                cluster = ClusterState(table, statuses, snapshot.signals, state.allocations, state.drains)
            cluster.prepare()
            self._ledger.publish_telemetry(state.with_telemetry(cluster, snapshot.is_whole))


def _check_forgettable(cluster: ClusterState, node: str) -> None:
    row = cluster.table.row_of.get(node)
    if row is None:
        raise no_such_node(node)
    if cluster.statuses[row].state is not NodeState.LOST:
        raise ApiError(
            "node_in_use", f"Node {quoted(node)} is not lost: take it out of the scrape targets first."
        )
    for held in cluster.nodes[row].allocations:
        if held.lease.live and held.member.node == node:
            detail = f"Lease {held.lease.id} has {held.member.id} on {quoted(node)}: give that back first."
            raise ApiError("node_in_use", detail)
