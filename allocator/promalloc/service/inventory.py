"""Every node ever seen whole, kept in step with a database that other allocators write to as well."""

from collections.abc import Iterable
from contextlib import suppress
from math import inf

from promalloc.core.batches import batches
from promalloc.core.hardware import NodeSpec
from promalloc.core.node import NodeState
from promalloc.core.survey import Survey
from promalloc.service.ledger import Ledger
from promalloc.store import node_names
from promalloc.store.errors import StoreError

_Stored = tuple[NodeSpec, float | None]  # with the time at which it was last seen
_AT_ONCE = 100  # nodes in one transaction, for which every grant has to wait


class Inventory:
    """One thread at a time."""

    def __init__(self, ledger: Ledger) -> None:
        self.specs: dict[str, NodeSpec] = {}
        self.sampled_at: dict[str, float] = {}
        self._ledger = ledger
        self._saved: dict[str, _Stored] = {}
        self._forgotten_at: dict[str, float] = {}  # while our own telemetry, which may lag, still shows it
        self._roll: str | None = None
        self._adopt(ledger.store.inventory())

    def last_seen(self, node: str) -> float | None:
        return self.sampled_at.get(node) or self._saved.get(node, (None, None))[1]

    def forget(self, node: str) -> None:
        """In memory. Only a later scrape brings it back."""
        for known in (self.specs, self.sampled_at, self._saved):
            known.pop(node, None)
        self._forgotten_at[node], self._roll = self._ledger.clock(), None

    def follow_store(self) -> bool:
        """True if another allocator has added or forgotten a node."""
        with self._ledger.store.reading() as connection:
            roll = node_names.roll(connection)
            if roll == self._roll:
                return False
            names = node_names.all_names(connection)
            new, gone = names - self._saved.keys(), self._saved.keys() - names
            found = [
                each for some in batches(new, _AT_ONCE) for each in node_names.stored_nodes(connection, some)
            ]
        self._roll = roll
        self._adopt(found)
        for name in gone:
            self.forget(name)
        return bool(found or gone)

    def remember(self, found: Survey) -> None:
        """Stores a node when its hardware changes or it goes away, not at every scrape."""
        unsaved, forgotten_at = [], {}
        for spec, standing in zip(found.specs, found.standings, strict=True):
            name, sample = spec.name, standing.sample
            if (
                name in self._forgotten_at
                and (sample.taken_at if sample else -inf) <= self._forgotten_at[name]
            ):
                forgotten_at[name] = self._forgotten_at[name]
            elif standing.state is not NodeState.PROVISIONING:
                self.specs[name] = spec
                if sample:
                    self.sampled_at[name] = sample.taken_at
                saved, seen_at = self._saved.get(name, (None, None))
                if spec != saved or (
                    standing.state is not NodeState.READY and self.last_seen(name) != seen_at
                ):
                    unsaved.append((spec, self.last_seen(name)))
        self._forgotten_at = forgotten_at
        with suppress(StoreError):  # the ledger reports it, and the next refresh tries again
            for some in batches(unsaved, _AT_ONCE):
                self._save(some)

    def _save(self, nodes: list[_Stored]) -> None:
        with self._ledger.write() as transaction:
            once_stored = [spec.name for spec, _ in nodes if spec.name in self._saved]
            # `follow_store` will find these gone.
            forgotten = node_names.missing(transaction.connection, once_stored)
            nodes = [each for each in nodes if each[0].name not in forgotten]
            transaction.put_nodes(nodes)
        self._saved.update((each[0].name, each) for each in nodes)
        self._roll = None  # another allocator could undo this, and leave the roll as it was

    def _adopt(self, stored: Iterable[_Stored]) -> None:
        for spec, seen_at in stored:
            self.specs.setdefault(spec.name, spec)
            self._saved[spec.name] = spec, seen_at
            self._forgotten_at.pop(spec.name, None)
