"""Reads leases: live ones from the published state, and older ones from the database."""

import threading
from functools import partial
from heapq import nsmallest

from promalloc.model.lease import Lease
from promalloc.service.ledger import BRIEF_WAIT, Ledger
from promalloc.service.state import State
from promalloc.store.errors import StoreError
from promalloc.store.store import LeaseFilter

MAX_WAITERS = 128  # each ties up one of the HTTP server's threads, and renewals need some too


class LeaseReader:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiters: dict[threading.Event, str] = {}  # the lease that each waits for
        self._lock = threading.Lock()
        ledger.on_publish.append(self._wake_waiters)

    def get(self, lease_id: str) -> Lease | None:
        """Returns a lease as the database has it or, if that does not answer at once, as last published."""
        ledger = self._ledger
        known, query = ledger.state.lease(lease_id), partial(ledger.store.lease, lease_id)
        if known and ledger.store_problem:
            return known
        try:
            lease = ledger.read(query, BRIEF_WAIT) if known else ledger.read(query)
        except StoreError:
            if known is None:
                raise
            return ledger.state.lease(lease_id) or known
        if lease and lease.queued and lease != known:
            ledger.latest_state()  # its place in the queue is worked out from the state
        return lease

    def page(self, wanted: LeaseFilter) -> tuple[list[Lease], int | None]:
        """Returns one page of leases, oldest first, and the `after` of the next page if there is one."""
        ledger = self._ledger
        if not wanted.is_live_only:
            return ledger.read(lambda: ledger.store.leases(wanted))
        state, serials = ledger.latest_state(), ledger.serials
        numbered = ((serials.get(lease.id, 0), lease) for lease in state.leases())
        matching = (each for each in numbered if each[0] > wanted.after and wanted.accepts(each[1]))
        found = nsmallest(wanted.limit + 1, matching, key=lambda each: each[0])
        page = found[: wanted.limit]
        return [lease for _, lease in page], page[-1][0] if len(found) > len(page) else None

    def wait(self, lease_id: str, seconds: float) -> None:
        """Waits until a lease leaves the queue. Returns at once if too many callers are waiting already."""
        event = threading.Event()
        with self._lock:
            if lease_id not in self._ledger.state.queue.leases or len(self._waiters) >= MAX_WAITERS:
                return
            self._waiters[event] = lease_id
        event.wait(seconds)
        with self._lock:
            del self._waiters[event]

    def wake_all(self) -> None:
        with self._lock:
            for event in self._waiters:
                event.set()

    def _wake_waiters(self, state: State) -> None:
        with self._lock:
            for event, lease_id in self._waiters.items():
                if lease_id not in state.queue.leases:
                    event.set()
