"""Builds the history event for each change to a lease, a booking or a drain.

The writer calls these for all that it stores, so no change can go unrecorded. A change that only keeps a
record current, such as a renewal that moves the deadline, has no event.
"""

from datetime import UTC, datetime

from promalloc.model.booking import Booking, Maintenance, Reservation
from promalloc.model.event import Event, EventKind
from promalloc.model.lease import PREEMPTED, Lease, LeaseState, Member, gpu_share_of, nodes_of
from promalloc.model.node import DrainTarget
from promalloc.model.units import MILLI, counted, format_duration

_MAX_NODES_NAMED = 3
_Change = tuple[str, str | None]  # the action, and the reason


def lease_event(old: Lease | None, new: Lease, now: float, actor: str | None) -> Event | None:
    """Returns the event for a lease that was `old`, or that is new."""
    change = _same_state(old, new) if old and old.state is new.state else _new_state(old, new)
    if change is None:
        return None
    return Event(
        now,
        EventKind.LEASE,
        change[0],
        new.id,
        old.state.value if old else None,
        new.state.value,
        change[1],
        actor,
        new.members[0].node if new.members else None,
        user_name=new.request.user,
        team=new.request.team,
    )


def booking_event(old: Booking | None, new: Booking, now: float, actor: str | None) -> Event | None:
    if (change := _booking_change(old, new)) is None:
        return None
    facts = change[0], new.id, old.state if old else None, new.state, change[1], actor
    if isinstance(new, Maintenance):
        return Event(now, EventKind.DRAIN, *facts, node=new.node)
    node, request = new.members[0].node, new.request
    return Event(now, EventKind.RESERVATION, *facts, node=node, user_name=request.user, team=request.team)


def drain_event(
    target: DrainTarget, node: str, old: str | None, new: str | None, now: float, actor: str | None
) -> Event | None:
    """Returns the event for a drain whose reason goes from `old` to `new`. None is no drain."""
    if old == new:
        return None
    before, after = ("in service" if reason is None else "drained" for reason in (old, new))
    action, gpu = "undrained" if new is None else "drained", target.name if target.kind == "gpu" else None
    return Event(now, EventKind.DRAIN, action, target.name, before, after, new or None, actor, node, gpu)


def utc_time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _new_state(old: Lease | None, new: Lease) -> _Change:
    match new.state:
        case LeaseState.QUEUED:
            return "queued", None
        case LeaseState.ORPHANED:
            return "orphaned", "it was not renewed, and its job may still be running"
        case LeaseState.ACTIVE if old and old.state is LeaseState.ORPHANED:
            return "renewed", "it is no longer overdue"
        case LeaseState.ACTIVE:
            return "adopted" if new.request.adopted else "granted", _extent(new.members)
    why = (
        f"it was preempted, as {new.notice.reason}"
        if new.notice and new.end_reason == PREEMPTED
        else new.end_reason
    )
    why = why or ("it was not renewed" if new.state is LeaseState.EXPIRED else None)
    had = f"it had {_extent(new.members)}" if new.members else None
    return new.state.value, "; ".join(filter(None, (why, had))) or None


def _same_state(old: Lease, new: Lease) -> _Change | None:
    if new.notice and not old.notice:
        return "preempted", new.notice.reason
    if returned := new.returned[len(old.returned) :]:
        return "member_released", f"{returned[0].member.id} had {_extent((returned[0].member,))}"
    if new.request.max_runtime != old.request.max_runtime:
        return "extended", f"its max_runtime is now {format_duration(new.request.max_runtime or 0)}"
    if old.request.reservation and not new.request.reservation:
        return "left_reservation", f"it is no longer part of reservation {old.request.reservation}"
    if new.members is not old.members and (lost := _lost(new) - _lost(old)):
        return "member_lost", f"{', '.join(sorted(lost)[:_MAX_NODES_NAMED])} rebooted"
    if new.warning == old.warning:
        return None
    if not (warning := new.warning):
        return "warning_lifted", "it is no longer due to be taken back"
    action = "would_reclaim" if warning.is_due else "would_warn" if warning.trial else "warned"
    return action, f"rule {warning.rule}: no load since {utc_time(warning.since)}"


def _lost(lease: Lease) -> set[str]:
    return {member.node for member in lease.members if member.lost}


def _booking_change(old: Booking | None, new: Booking) -> _Change | None:
    if new.ended_at is not None:
        return "ended", new.end_reason
    if old is None or (old.start, old.duration) != (new.start, new.duration):
        what = _extent(new.members) if isinstance(new, Reservation) else new.reason or "maintenance"
        length = f" for {format_duration(new.duration)}" if new.duration else ""
        return "booked", f"{what}, from {utc_time(new.start)}{length}"
    if new.has_begun != old.has_begun:
        return "begun", None
    if not (isinstance(old, Reservation) and isinstance(new, Reservation)):
        return None
    if new.members != old.members:
        return "moved", f"it now has {_extent(new.members)}"
    return None if new.problem == old.problem else ("at_risk" if new.problem else "sound", new.problem)


def _extent(members: tuple[Member, ...]) -> str:
    """Returns words such as "320 GPUs on a, b, c and 37 more"."""
    gpus = gpu_share_of(members)
    nodes = nodes_of(members)
    more = f" and {len(nodes) - _MAX_NODES_NAMED} more" if nodes[_MAX_NODES_NAMED:] else ""
    return f"{counted(gpus / MILLI, 'GPU')} on {', '.join(nodes[:_MAX_NODES_NAMED])}{more}"
