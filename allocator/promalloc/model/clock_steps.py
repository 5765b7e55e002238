"""Corrects a lease's times when the clock is set, so that it keeps its age and its remaining time."""

from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.lease import Lease, LeaseState
from promalloc.model.request import DEFAULT_TTL

CLOCK_SKEW = 10.0  # by which the clocks of allocators that share a database may differ


class ClockStep(NamedTuple):
    """A jump of the clock from `before` to `after`, during which no real time passes."""

    before: float
    after: float
    wrong_since: float = -inf  # stored times before this one were already written by the right clock

    def applies_to(self, time: float) -> bool:
        """Tells whether a stored time was written by the clock as it was before the jump."""
        return self.wrong_since <= time <= self.before + CLOCK_SKEW

    def moved(self, time: float) -> float:
        """Returns a stored time as the new clock would have written it."""
        return time + (self.after - self.before) if self.applies_to(time) else time


def after_step(lease: Lease, step: ClockStep) -> Lease:
    """Returns the lease with every time that the old clock wrote changed to the new clock's."""

    def moved(time: float | None) -> float | None:
        return None if time is None else step.moved(time)

    waiting = lease.waiting
    if waiting:
        hold = waiting.hold
        if hold and step.applies_to(hold.since):
            starts_by = hold.starts_by and hold.starts_by + (step.after - step.before)
            hold = replace(hold, since=step.moved(hold.since), starts_by=starts_by)
        waiting = replace(waiting, since=step.moved(waiting.since), hold=hold)
    new = replace(
        lease,
        granted_at=step.moved(lease.granted_at),
        ended_at=moved(lease.ended_at),
        idle_since=moved(lease.idle_since),
        idle_seen_at=moved(lease.idle_seen_at),
        returned=tuple(replace(each, ended_at=step.moved(each.ended_at)) for each in lease.returned),
        waiting=waiting,
    )
    if lease.notice and step.applies_to(lease.notice.preempt_at - (lease.request.grace or 0)):
        preempt_at = lease.notice.preempt_at + (step.after - step.before)
        new = replace(new, notice=replace(lease.notice, preempt_at=preempt_at))
    if step.applies_to(lease.granted_at) or step.applies_to(lease.expires_at - _ttl(lease)):
        new = replace(new, expires_at=min(lease.expires_at + (step.after - step.before), new.time_limit_at))
    if new.state is LeaseState.ORPHANED and new.expires_at > step.after:
        new = replace(new, state=LeaseState.ACTIVE)  # it was overdue only by the old clock
    return new


def without_future_times(lease: Lease, now: float) -> Lease:
    """Returns the lease as if what is dated in the future had happened now.

    The times of a queued lease only give it its place in the queue, so they stay. So do those of a lease
    that both began and ended in the future, since they still say how long it ran.
    """
    latest = now + CLOCK_SKEW
    if lease.queued or (not lease.live and lease.granted_at > latest):
        return lease
    lease = with_ends_by(lease, now)
    if not lease.live:
        return lease
    if lease.granted_at > latest:
        lease = replace(lease, granted_at=now)
    if (lease.idle_seen_at or -inf) > latest:
        lease = replace(lease, idle_since=now, idle_seen_at=now)
    if lease.expires_at > latest + _ttl(lease):
        lease = replace(lease, expires_at=now + _ttl(lease))
    return replace(lease, expires_at=lease.time_limit_at) if lease.expires_at > lease.time_limit_at else lease


def with_ends_by(lease: Lease, now: float) -> Lease:
    """Returns the lease with any end that is dated in the future, also a member's, dated now."""
    latest = now + CLOCK_SKEW
    if any(each.ended_at > latest for each in lease.returned):
        returned = tuple(replace(each, ended_at=min(each.ended_at, now)) for each in lease.returned)
        lease = replace(lease, returned=returned)
    return replace(lease, ended_at=now) if lease.ended_at and lease.ended_at > latest else lease


def _ttl(lease: Lease) -> float:
    return lease.request.ttl or DEFAULT_TTL
