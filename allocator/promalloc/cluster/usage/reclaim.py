"""Decides when `reclaim_unused` warns the holder of a lease, and when it takes the lease back."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.running import fresh_sample
from promalloc.cluster.usage.streaks import Streaks
from promalloc.model.lease import Lease, ReclaimWarning, expired
from promalloc.model.policy import Rule
from promalloc.model.units import format_duration


class Load(Enum):
    IN_USE = auto()
    UNKNOWN = auto()


class UnusedSpan(NamedTuple):
    """The samples in which none of a lease's GPUs had load."""

    since: float
    until: float


def unused_span(
    lease: Lease, below: float, cluster: ClusterState, now: float, streaks: Streaks
) -> UnusedSpan | Load:
    """Returns for how long a lease has been unused, or why it does not count as unused."""
    seen_at, is_known = now, True
    for member in (each for each in lease.members if each.gpus):
        if (found := fresh_sample(member, cluster, now)) is None or found[1].taken_at <= lease.granted_at:
            is_known = False
            continue
        loads = [cluster.reading(found[0], gpu.uuid).utilization for gpu in member.gpus]
        if any(each is not None and each >= below for each in loads):
            return Load.IN_USE
        seen_at, is_known = min(seen_at, found[1].taken_at), is_known and None not in loads
    if not is_known:
        streaks.keep((lease.id, below))
        return Load.UNKNOWN
    return UnusedSpan(streaks.continued((lease.id, below), seen_at), seen_at)


def without_warning(lease: Lease) -> Lease:
    return replace(lease, warning=None) if lease.warning else lease


def after_unused(lease: Lease, rule: Rule, span: UnusedSpan, warm_up: float, now: float) -> Lease:
    """Returns an unused lease with its warning, or taken back. It is the same object if nothing is due.

    A holder always gets the whole time between the warning and the end, even if the rule is new.
    """
    terms, warning, unused_for = rule.reclaim_unused, lease.warning, span.until - span.since
    assert terms
    due_at = span.since + terms.after
    if_warned_now = max(due_at, now + terms.after - terms.warn_after)
    if warning is None or (warning.rule, warning.trial) != (rule.name, terms.trial):
        if unused_for < terms.warn_after or span.until < lease.granted_at + warm_up:
            return without_warning(lease)
        return replace(lease, warning=ReclaimWarning(rule.name, span.since, if_warned_now, terms.trial))
    # The rule may have been edited, and a restart begins the count again.
    if not warning.is_due and not due_at <= warning.reclaim_at <= if_warned_now:
        reclaim_at = min(max(warning.reclaim_at, due_at), if_warned_now)
        return replace(lease, warning=replace(warning, reclaim_at=reclaim_at))
    if span.until < warning.reclaim_at or warning.is_due:
        return lease
    if terms.trial:
        return replace(lease, warning=replace(warning, is_due=True))
    load = f"with less than {terms.below * 100:g}% load"
    return expired(
        lease, now, f"rule {rule.name} took it back after {format_duration(int(unused_for))} {load}"
    )
