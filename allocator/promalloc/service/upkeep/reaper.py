"""What happens to leases with no call from their holders: deadlines, idleness and reboots."""

import logging
import time
from math import inf

from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.expiry import after_deadline, with_lost_members
from promalloc.cluster.usage.measured import Activity, activity, idle_time, with_activity
from promalloc.model.batches import batches
from promalloc.model.lease import Lease, expired
from promalloc.model.policy import Policy
from promalloc.model.request import DEFAULT_TTL
from promalloc.model.units import format_duration
from promalloc.scheduler.job import rules_of_lease
from promalloc.service.ledger import Ledger
from promalloc.store.errors import StoreError

log = logging.getLogger(__name__)
_LEASES_PER_WRITE = 50  # so that no request waits long for the lock
_REST_PER_WORK = 10
_MAX_GRACE = 600.0
_STALL = 5.0  # between two rounds: this process or the database was not answering


class LeaseReaper:
    def __init__(self, ledger: Ledger) -> None:
        self.rest = 0.0  # seconds to wait before the next `follow_readings`
        self._ledger = ledger
        self._fleet_seen: ClusterState | None = None
        self._serving_since = ledger.clock()
        self._served_at = self._serving_since
        self._longest_gap = inf

    def keep_deadlines(self) -> None:
        """`end_overdue` for a thread that calls it all the time, so that a gap means an outage."""
        self._longest_gap = _STALL
        self.end_overdue()

    def end_overdue(self) -> None:
        """Orphans or expires each lease that is past its deadline."""
        try:
            self._ledger.catch_up()
            if self._ledger.clock_in_doubt:
                self._served_at = -inf
                return
            overdue = self._ledger.store.overdue(self._ledger.clock())
            self._notice_outage()
            due = [lease_id for lease_id in overdue if self._judged(lease_id)]
            for some in batches(due, _LEASES_PER_WRITE):
                self._end(some)
        except StoreError:
            self._served_at = -inf
            raise

    def follow_readings(self) -> None:
        """Looks at every lease once for each new fleet, and takes the lock only for those that changed."""
        cluster = self._ledger.cluster
        if cluster is self._fleet_seen or cluster.informed_until == -inf:
            return
        started = time.thread_time()
        with self._ledger.lock:
            cluster, leases = self._ledger.cluster, list(self._ledger.allocations.leases.values())
        changed = [lease.id for lease in leases if self._watched(lease) is not lease]
        self.rest, pause = (time.thread_time() - started) * _REST_PER_WORK, 0.0
        for some in batches(changed, _LEASES_PER_WRITE):
            time.sleep(pause)
            started = time.thread_time()
            self._store(some)
            self._ledger.recount()  # or the next request would have to
            pause = (time.thread_time() - started) * _REST_PER_WORK
        self._fleet_seen = cluster

    def _notice_outage(self) -> None:
        now = self._ledger.clock()
        if not 0 <= now - self._served_at < self._longest_gap:
            self._serving_since = now
        self._served_at = now

    def _end(self, ids: list[str]) -> None:
        with self._ledger.write() as transaction:
            self._notice_outage()
            for lease in filter(None, map(self._judged, ids)):
                transaction.change(lease)
        for lease in transaction.written.leases:
            log.info("Lease %s was not renewed, and is %s", lease.id, lease.state)

    def _judged(self, lease_id: str) -> Lease | None:
        """The lease in its new state, if it has one. After an outage its holder first gets time to renew."""
        lease, now = self._ledger.lease(lease_id), self._ledger.clock()
        if lease is None or not lease.live:
            return None
        grace = min(lease.request.ttl or DEFAULT_TTL, _MAX_GRACE)
        if now < max(lease.expires_at, min(self._serving_since + grace, lease.runs_until)):
            return None
        judged = after_deadline(lease, self._ledger.cluster, now)
        return None if judged.state is lease.state else judged

    def _store(self, ids: list[str]) -> None:
        with self._ledger.write() as transaction:
            for lease in filter(None, map(self._ledger.allocations.leases.get, ids)):
                if (watched := self._watched(lease)) is not lease:
                    transaction.change(watched)
        for lease in transaction.written.leases:
            if lease.end_reason:
                log.info("Lease %s has ended: %s", lease.id, lease.end_reason)

    def _watched(self, lease: Lease) -> Lease:
        if not lease.live:
            return lease
        cluster, now = self._ledger.cluster, self._ledger.clock()
        return after_watching(
            with_lost_members(lease, cluster), activity(lease, cluster, now), cluster.table.policy, now
        )


def after_watching(lease: Lease, seen: Activity, policy: Policy, now: float) -> Lease:
    lease, idle_for = with_activity(lease, seen), idle_time(lease, seen) or 0
    due = [rule for rule in policy.rules if rule.reclaim_idle and idle_for >= rule.reclaim_idle]
    if due and (rule := next(rules_of_lease(due, lease), None)):
        return expired(
            lease, now, f"rule {rule.name} took it back after {format_duration(int(idle_for))} idle"
        )
    return lease
