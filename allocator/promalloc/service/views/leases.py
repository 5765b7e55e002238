"""Calls that sleep until a lease leaves the queue."""

import threading

from promalloc.model.lease import Lease
from promalloc.service.ledger import Ledger
from promalloc.store.store import LeaseFilter

MAX_WAITERS = 128  # each takes one of the server's threads, and renewals need some too


class LeaseReader:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._asleep: dict[threading.Event, str] = {}  # guarded by the ledger's lock
        ledger.on_leaving_line.append(self._wake)

    def get(self, lease_id: str) -> Lease | None:
        return self._ledger.store.lease(lease_id)

    def page(self, wanted: LeaseFilter) -> tuple[list[Lease], int | None]:
        return self._ledger.store.leases(wanted)

    def wait(self, lease_id: str, seconds: float) -> None:
        """Returns at once if too many wait already."""
        if self._ledger.lease(lease_id) is None:
            self._ledger.catch_up()  # another allocator has just queued it
        event = threading.Event()
        with self._ledger.lock:
            if lease_id not in self._ledger.line.leases or len(self._asleep) >= MAX_WAITERS:
                return
            self._asleep[event] = lease_id
        event.wait(seconds)
        with self._ledger.lock:
            del self._asleep[event]

    def wake_all(self) -> None:
        for event in list(self._asleep):
            event.set()

    def _wake(self, lease_id: str) -> None:
        for event, awaited in self._asleep.items():
            if awaited == lease_id:
                event.set()
