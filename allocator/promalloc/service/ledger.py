"""The leases in memory, kept equal to the database, and the fleet that they are counted against."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from promalloc.core.catalog import Catalog
from promalloc.core.expiry import has_settled
from promalloc.core.fleet import Fleet
from promalloc.core.holdings import Holdings
from promalloc.core.lease import Lease
from promalloc.core.node import Drained, Standing
from promalloc.core.policy import MAX_STALE_AFTER, Policy
from promalloc.core.snapshot import Signal
from promalloc.store.errors import StoreError
from promalloc.store.store import Store
from promalloc.store.transaction import Changes, Transaction
from promalloc.telemetry.source import Clock


class Ledger:
    """Hold `lock` to read `fleet` or `holdings`. They change only after a commit."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.store = store
        self.clock = clock
        self.lock = threading.RLock()
        self.holdings = Holdings()
        self.store_problem: str | None = None
        self._drains: dict[Drained, str] = {}
        self._ended: dict[str, Lease] = {}
        self._missed: list[Changes] | None = None  # what a fleet that is being built has not seen
        self._uncounted: list[Changes] = []
        self._fleet = Fleet(Catalog([], Policy()), [], {}, self.holdings, self._drains)
        with store.write() as transaction:
            self._revision = transaction.revision
            self._apply(transaction.current(ended_after=clock() - MAX_STALE_AFTER))

    @property
    def fleet(self) -> Fleet:
        """With every commit counted."""
        self.recount()
        return self._fleet

    def recount(self) -> None:
        """A commit leaves this to the next reader, so that its own reply need not wait for it."""
        if not self._uncounted:
            return
        with self.lock:
            fleet, rows = self._fleet, set[int]()
            for leases, drains in self._uncounted:
                rows.update(*map(fleet.rows_of, leases))
                rows.update(*map(fleet.catalog.rows_drained_by, drains))
            fleet.update(rows, self.holdings, self._drains)
            self._uncounted = []

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Every write: take the lock, catch up on other writers, decide, commit. No network call inside."""
        with self.lock:
            try:
                with self.store.write() as transaction:
                    if transaction.revision != self._revision:
                        self._apply(transaction.changes_since(self._revision))
                        self._revision = transaction.revision
                    yield transaction
            except StoreError as error:
                self.store_problem = str(error)
                raise
            if transaction.revision != self._revision:
                self.store_problem = None
                self._apply(transaction.written)
                self._revision = transaction.revision

    def catch_up(self) -> None:
        """Follows other writers. After a failure it tries a write, so that readiness comes back by itself."""
        if self.store_problem or self.store.revision() != self._revision:
            with self.write() as transaction:
                if self.store_problem:
                    transaction.probe()

    def rebuild(self, catalog: Catalog, standings: list[Standing], signals: Mapping[str, Signal]) -> None:
        """Builds the new fleet outside the lock, so that no request waits for it. One thread at a time."""
        with self.lock:
            holdings, drains, missed = self.holdings.copy(), dict(self._drains), list[Changes]()
            self._missed = missed
            fleet, ended = self.fleet.copy(), list(self._ended.values())
        if fleet.catalog is catalog:
            fleet.follow(standings, signals, holdings, drains)
        else:
            fleet = Fleet(catalog, standings, signals, holdings, drains)
        fleet.prepare()
        now = self.clock()
        settled = [lease for lease in ended if has_settled(lease, fleet, now)]
        with self.lock:
            self._uncounted, self._fleet, self._missed = missed, fleet, None
            for lease in settled:
                self.holdings.remove(lease.id)
                del self._ended[lease.id]

    def _apply(self, changes: Changes) -> None:
        for lease in changes.leases:
            self.holdings.put(lease)
            if not lease.live:
                self._ended[lease.id] = lease
        for subject, reason in changes.drains.items():
            if reason is None:
                self._drains.pop(subject, None)
            else:
                self._drains[subject] = reason
        if self._missed is not None:
            self._missed.append(changes)
        self._uncounted.append(changes)
