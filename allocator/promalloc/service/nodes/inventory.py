"""Remembers every node that has had a complete scrape, in a database that other allocators share."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from sqlalchemy import Connection

from promalloc.cluster.gpu_history import with_faults_of
from promalloc.cluster.node_status import TrackedNodes, is_same_machine, related_names
from promalloc.model.batches import batches
from promalloc.model.hardware import NodeSpec
from promalloc.model.node import DrainTarget, NodeState
from promalloc.service.ledger import Ledger
from promalloc.service.writer import Write
from promalloc.store import nodes as stored_nodes
from promalloc.store.errors import StoreError

log = logging.getLogger(__name__)

_StoredNode = tuple[NodeSpec, float | None]  # with the time at which it was last seen
_NODES_PER_WRITE = 100  # so that no request waits long for the writer


class Inventory:
    """Keeps the known nodes in memory equal to the stored ones. Use it from one thread at a time."""

    def __init__(self, ledger: Ledger) -> None:
        self.specs: dict[str, NodeSpec] = {}
        self.sampled_at: dict[str, float] = {}
        self._ledger = ledger
        self._saved: dict[str, _StoredNode] = {}
        self._forgotten_at: dict[str, float] = {}  # kept while lagging telemetry still shows the node
        self._name_list: str | None = None
        self._compared_specs: list[NodeSpec] = []
        self._related: dict[str, set[str]] = {}
        self._adopt(ledger.store.inventory())

    def last_seen(self, node: str) -> float | None:
        return self.sampled_at.get(node) or self._saved.get(node, (None, None))[1]

    def forget(self, node: str) -> None:
        """Drops a node from memory. Only a scrape taken after this brings it back."""
        for known in (self.specs, self.sampled_at, self._saved):
            known.pop(node, None)
        self._forgotten_at[node], self._name_list = self._ledger.clock(), None

    def follow_store(self) -> bool:
        """Follows other allocators' adding and forgetting of nodes. Returns whether there was any."""
        saved, last_list = set(self._saved), self._name_list

        def query(connection: Connection) -> tuple[str, list[_StoredNode], set[str]]:
            if (name_list := stored_nodes.name_list(connection)) == last_list:
                return name_list, [], set()
            names = stored_nodes.all_names(connection)
            new = batches(names - saved, _NODES_PER_WRITE)
            return (
                name_list,
                [each for some in new for each in stored_nodes.named(connection, some)],
                saved - names,
            )

        self._name_list, found, gone = self._ledger.read(partial(self._ledger.store.read, query))
        self._adopt(found)
        for name in gone:
            self.forget(name)
        return bool(found or gone)

    def follow_faults(self) -> bool:
        """Takes over the GPU faults that other allocators have stored. Returns whether any is new."""
        return self._take_faults(
            self._ledger.read(partial(self._ledger.store.read, stored_nodes.with_faults))
        )

    def remember(self, found: TrackedNodes) -> dict[str, str]:
        """Stores each node whose hardware has changed or that has gone silent. Other scrapes write nothing.

        Returns the renamed nodes that must get no work yet, each with its former name.
        """
        unsaved, forgotten_at = [], {}
        for spec, status in zip(found.specs, found.statuses, strict=True):
            name, sample = spec.name, status.sample
            if (
                name in self._forgotten_at
                and (sample.taken_at if sample else -inf) <= self._forgotten_at[name]
            ):
                forgotten_at[name] = self._forgotten_at[name]
            elif status.state is not NodeState.PROVISIONING:
                self.specs[name] = spec
                if sample:
                    self.sampled_at[name] = sample.taken_at
                saved, seen_at = self._saved.get(name, (None, None))
                if spec != saved or (status.state is not NodeState.READY and self.last_seen(name) != seen_at):
                    unsaved.append(name)
        self._forgotten_at = forgotten_at
        renamed, with_new_faults = self._renamed(found.specs), set()
        for name, former in renamed.items():
            spec = self.specs[name]
            self.specs[name] = with_faults_of(spec, former)
            if self.specs[name] is not spec:
                with_new_faults.add(name)  # the next rebuild will show them
        waiting = set(renamed)
        with suppress(StoreError):  # the ledger reports it, and the next refresh tries again
            names = [] if self._ledger.store_problem else list(dict.fromkeys([*renamed, *unsaved]))
            for some in batches(names, _NODES_PER_WRITE):
                nodes = self._ledger.write(partial(self._save, some, renamed))
                self._saved.update((each[0].name, each) for each in nodes)
                self._name_list = None  # another allocator could undo this, and so leave the list as it was
                waiting.difference_update(some)
        return {name: renamed[name].name for name in waiting | with_new_faults}

    def _renamed(self, specs: list[NodeSpec]) -> dict[str, NodeSpec]:
        """Returns the nodes whose machine was last seen under another name, each with its spec from then."""
        if specs != self._compared_specs:
            outdated = [spec for name, (spec, _) in self._saved.items() if spec != self.specs.get(name)]
            self._compared_specs, self._related = specs, related_names([*specs, *outdated])
        renamed = {}
        for name in self._related.keys() & self.sampled_at.keys():
            spec, (saved, saved_at) = self.specs[name], self._saved.get(name, (None, None))
            formers = [
                (self.last_seen(other) or 0, other)
                for other in self._related[name] - {name}
                if other in self._saved and is_same_machine(spec, self._saved[other][0], saved is None)
            ]
            if formers:
                former_seen_at, other = max(formers)
                former = self._saved[other][0]
                is_back = (saved_at or 0) < former_seen_at < self.sampled_at[name]
                if is_back or saved is None or not is_same_machine(saved, former, has_new_name=False):
                    renamed[name] = former
        return renamed

    def _save(self, names: Sequence[str], renamed: Mapping[str, NodeSpec], write: Write) -> list[_StoredNode]:
        connection = write.transaction.connection
        # Another allocator has forgotten these, as `follow_store` will find.
        forgotten = stored_nodes.missing(connection, [name for name in names if name in self._saved])
        names = [name for name in names if name not in forgotten]
        self._take_faults(stored_nodes.with_faults(connection, names))
        for name in renamed.keys() & names:
            self._carry_drain(write, name, renamed[name])
        nodes = [(self.specs[name], self.last_seen(name)) for name in names]
        write.transaction.put_nodes(nodes)
        return nodes

    def _carry_drain(self, write: Write, name: str, former: NodeSpec) -> None:
        """Copies a machine's drain to its present name. The old name keeps it, for allocators that lag."""
        both = (name, former.name)
        stored = {spec.name: spec for spec, _ in stored_nodes.named(write.transaction.connection, both)}
        drains = stored_nodes.drain_records(write.transaction.connection, both)
        own, formers = drains[name], drains[former.name]
        if name in stored and is_same_machine(stored[name], former, name not in self._saved):
            follows = formers.revision > own.revision  # it has had both names, so the last order counts
        else:
            follows = own.reason is None
        if follows and former.name in stored and formers.reason != own.reason:
            write.set_drain(DrainTarget("node", name), formers.reason, name)
            state = "back in service" if formers.reason is None else "drained"
            log.info("Node %r is the machine that was %r, and so it is %s too", name, former.name, state)

    def _take_faults(self, stored: Iterable[NodeSpec]) -> bool:
        has_news = False
        for spec in stored:
            saved, seen_at = self._saved.get(spec.name, (spec, None))
            if (merged := with_faults_of(saved, spec)) is not saved:
                self._saved[spec.name] = merged, seen_at
                self.specs[spec.name] = with_faults_of(self.specs[spec.name], spec)
                has_news = True
        return has_news

    def _adopt(self, stored: Iterable[_StoredNode]) -> None:
        for spec, seen_at in stored:
            self.specs.setdefault(spec.name, spec)
            self._saved[spec.name] = spec, seen_at
            self._forgotten_at.pop(spec.name, None)
