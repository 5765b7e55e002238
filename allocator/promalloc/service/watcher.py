"""What happens to leases with no call from their holders: deadlines, idleness and reboots."""

import logging
import time

from promalloc.core.expiry import after_deadline
from promalloc.core.fleet import Fleet
from promalloc.core.lease import Lease
from promalloc.core.reboots import with_lost_members
from promalloc.core.usage import activity, after_watching
from promalloc.service.ledger import Ledger

log = logging.getLogger(__name__)
_LEASES_PER_WRITE = 50  # so that no request waits long for the lock
_REST_PER_WORK = 10


class Watcher:
    def __init__(self, ledger: Ledger) -> None:
        self.rest = 0.0  # seconds to wait before the next `follow_readings`
        self._ledger = ledger
        self._fleet_seen: Fleet | None = None

    def end_overdue(self) -> None:
        """Orphans or expires each lease that is past its deadline."""
        self._ledger.catch_up()
        overdue = self._ledger.store.overdue(self._ledger.clock())
        if not overdue:
            return
        with self._ledger.write() as transaction:
            now = self._ledger.clock()
            for lease in filter(None, map(self._ledger.holdings.leases.get, overdue)):
                if lease.live and lease.expires_at <= now:
                    judged = after_deadline(lease, self._ledger.fleet, now)
                    if judged.state is not lease.state:
                        transaction.change(judged)
        for lease in transaction.written.leases:
            log.info("Lease %s was not renewed, and is %s", lease.id, lease.state)

    def follow_readings(self) -> None:
        """Looks at every lease once for each new fleet, and takes the lock only for those that changed."""
        if self._ledger.fleet is self._fleet_seen:
            return
        started = time.thread_time()
        with self._ledger.lock:
            fleet, leases = self._ledger.fleet, list(self._ledger.holdings.leases.values())
        changed = [lease.id for lease in leases if self._watched(lease) is not lease]
        for first in range(0, len(changed), _LEASES_PER_WRITE):
            self._store(changed[first : first + _LEASES_PER_WRITE])
        self._fleet_seen, self.rest = fleet, (time.thread_time() - started) * _REST_PER_WORK

    def _store(self, ids: list[str]) -> None:
        with self._ledger.write() as transaction:
            for lease in filter(None, map(self._ledger.holdings.leases.get, ids)):
                if (watched := self._watched(lease)) is not lease:
                    transaction.change(watched)
        for lease in transaction.written.leases:
            if lease.end_reason:
                log.info("Lease %s has ended: %s", lease.id, lease.end_reason)

    def _watched(self, lease: Lease) -> Lease:
        if not lease.live:
            return lease
        fleet, now = self._ledger.fleet, self._ledger.clock()
        return after_watching(
            with_lost_members(lease, fleet), activity(lease, fleet, now), fleet.catalog.policy, now
        )
