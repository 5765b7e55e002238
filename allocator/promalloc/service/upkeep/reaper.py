"""Changes leases when their holders do not: after a deadline, after idling, and after a node's reboot."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from promalloc.cluster.usage.expiry import after_deadline, has_settled, with_lost_members
from promalloc.cluster.usage.measured import Activity, activity, idle_time, with_activity
from promalloc.model.batches import batches
from promalloc.model.lease import Lease, expired
from promalloc.model.policy import Policy
from promalloc.model.request import DEFAULT_TTL
from promalloc.model.units import format_duration
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.job import rules_of_lease
from promalloc.service.ledger import Ledger
from promalloc.service.state import State
from promalloc.service.writer import Write

log = logging.getLogger(__name__)
_LEASES_PER_WRITE = 50  # so that no request waits long for the writer
_PAUSE_PER_WORK = 10
_MAX_GRACE = 600.0
_OUTAGE = 5.0  # a gap this long between two checks means that this process could not answer


class LeaseReaper:
    def __init__(self, ledger: Ledger) -> None:
        self.pause = 0.0  # extra seconds to wait before the next `follow_telemetry`
        self._ledger = ledger
        self._telemetry_seen = -1
        self._failures_seen = ledger.failures
        self._serving_since = self._checked_at = ledger.clock()
        self._max_gap = inf

    def expect_steady_calls(self) -> None:
        """From now on, takes a long gap between two calls of `end_overdue` for an outage."""
        self._max_gap = _OUTAGE

    def end_overdue(self) -> None:
        """Orphans or expires each lease that is past its deadline."""
        ledger = self._ledger
        if ledger.clock_in_doubt or ledger.store_problem:
            self._checked_at = -inf
            return
        self._notice_outage()
        state, now = ledger.state, ledger.clock()
        overdue = (lease for lease in state.leases() if lease.expires_at <= now)
        due = [lease.id for lease in overdue if self._after_deadline(state, lease) is not lease]
        for some in batches(due, _LEASES_PER_WRITE):
            for lease in ledger.write(partial(self._end, some)):
                log.info("Lease %s was not renewed, and is %s", lease.id, lease.state)

    def follow_telemetry(self) -> None:
        """Checks every lease against each new snapshot, and writes only those that it changes."""
        ledger, state = self._ledger, self._ledger.state
        is_news = state.telemetry_version != self._telemetry_seen and state.cluster.informed_until > -inf
        if not is_news or ledger.store_problem:
            return
        started, now, leases = time.thread_time(), ledger.clock(), state.allocations.leases.values()
        settled = {lease.id for lease in leases if has_settled(lease, state.cluster, now)}
        changed = [lease.id for lease in leases if self._after_telemetry(state, lease) is not lease]
        self.pause, pause = (time.thread_time() - started) * _PAUSE_PER_WORK, 0.0
        if settled:
            ledger.write(partial(_forget, settled))
        for some in batches(changed, _LEASES_PER_WRITE):
            time.sleep(pause)
            written, seconds = ledger.write(partial(self._update, some))
            pause = seconds * _PAUSE_PER_WORK
            for lease in written:
                if lease.end_reason:
                    log.info("Lease %s has ended: %s", lease.id, lease.end_reason)
        self._telemetry_seen = state.telemetry_version

    def _notice_outage(self) -> None:
        now, failures = self._ledger.clock(), self._ledger.failures
        if not 0 <= now - self._checked_at < self._max_gap or failures != self._failures_seen:
            self._serving_since = now
        self._checked_at, self._failures_seen = now, failures

    def _end(self, lease_ids: Sequence[str], write: Write) -> list[Lease]:
        self._notice_outage()
        return _change(write, lease_ids, self._after_deadline)

    def _update(self, lease_ids: Sequence[str], write: Write) -> tuple[list[Lease], float]:
        started = time.thread_time()
        return _change(write, lease_ids, self._after_telemetry), time.thread_time() - started

    def _after_deadline(self, state: State, lease: Lease) -> Lease:
        """Returns the lease as its deadline leaves it. After an outage, its holder gets time to renew."""
        now, grace = self._ledger.clock(), min(lease.request.ttl or DEFAULT_TTL, _MAX_GRACE)
        if not lease.live or now < max(lease.expires_at, min(self._serving_since + grace, lease.runs_until)):
            return lease
        after = after_deadline(lease, state.cluster, now)
        return lease if after.state is lease.state else after

    def _after_telemetry(self, state: State, lease: Lease) -> Lease:
        if not lease.live:
            return lease
        checkpoint()
        cluster, now = state.cluster, self._ledger.clock()
        return _after_activity(
            with_lost_members(lease, cluster), activity(lease, cluster, now), state.policy, now
        )


def _change(write: Write, lease_ids: Sequence[str], after: Callable[[State, Lease], Lease]) -> list[Lease]:
    """Judges the leases again in the write, since their holders may have changed them meanwhile."""
    leases = filter(None, map(write.state.lease, lease_ids))
    changed = [new for lease in leases if (new := after(write.state, lease)) is not lease]
    write.change(*changed)
    return changed


def _forget(settled: set[str], write: Write) -> None:
    write.state = write.state.without_settled(settled)


def _after_activity(lease: Lease, seen: Activity, policy: Policy, now: float) -> Lease:
    """Records whether the lease is idle, and ends it if it has been idle for longer than a rule allows."""
    lease, idle_for = with_activity(lease, seen), idle_time(lease, seen) or 0
    due = [rule for rule in policy.rules if rule.reclaim_idle and idle_for >= rule.reclaim_idle]
    if due and (rule := next(rules_of_lease(due, lease), None)):
        reason = f"rule {rule.name} took it back after {format_duration(int(idle_for))} idle"
        return expired(lease, now, reason)
    return lease
