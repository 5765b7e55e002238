"""Reads leases: live ones from the published state, and older ones from the database."""

import threading
from functools import partial
from heapq import nsmallest
from itertools import chain, islice

from promalloc.model.lease import Lease
from promalloc.scheduler.queue.pending import FRONT
from promalloc.service.ledger import BRIEF_WAIT, Ledger
from promalloc.service.state import State
from promalloc.store.errors import StoreError
from promalloc.store.store import LeaseFilter

MAX_WAITERS = 128  # of each kind; each ties up one of the HTTP server's threads, and renewals need some too


class LeaseReader:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By whether its lease is queued: each caller that waits, with that lease.
        self._waiters: dict[bool, dict[threading.Event, str]] = {True: {}, False: {}}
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
        if lease and lease.live and lease != known and (lease.queued or lease.request.preemptible):
            ledger.latest_state()  # its place in the queue, and any wait for news, go by the state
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

    def noticed(self, wanted: LeaseFilter) -> list[Lease]:
        """Returns the live leases that have been told to leave."""
        return list(filter(wanted.accepts, self._ledger.state.allocations.noticed.values()))[: wanted.limit]

    def in_queue_order(self, limit: int) -> list[Lease]:
        state = self._ledger.latest_state()
        return [lease for _, lease in islice(state.queue.after(state.cluster.table, FRONT), limit)]

    def wait(self, lease: Lease, seconds: float) -> None:
        """Waits until a queued lease leaves the queue, or a preemptible one gets its notice or ends.

        Returns at once if too many callers are waiting for the same already.
        """
        event, waiters = threading.Event(), self._waiters[lease.queued]
        with self._lock:
            if not _awaits_news(self._ledger.state, lease.id, lease.queued) or len(waiters) >= MAX_WAITERS:
                return
            waiters[event] = lease.id
        event.wait(seconds)
        with self._lock:
            del waiters[event]

    def wake_all(self) -> None:
        with self._lock:
            for event in chain(*self._waiters.values()):
                event.set()

    def _wake_waiters(self, state: State) -> None:
        with self._lock:
            for was_queued, waiters in self._waiters.items():
                for event, lease_id in waiters.items():
                    if not _awaits_news(state, lease_id, was_queued):
                        event.set()


def _awaits_news(state: State, lease_id: str, was_queued: bool) -> bool:
    if was_queued:
        return lease_id in state.queue.leases
    lease = state.allocations.leases.get(lease_id)
    return bool(lease and lease.live and lease.request.preemptible and not lease.notice)
