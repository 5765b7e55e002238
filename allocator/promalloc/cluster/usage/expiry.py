"""Decides what happens to a lease after its deadline, and when an ended one can be forgotten."""

from msgspec.structs import replace

from promalloc.cluster.accounting import ended_since
from promalloc.cluster.attribution import host_uses
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.running import is_running
from promalloc.model.lease import Lease, Member, expired, orphaned
from promalloc.model.policy import MAX_STALE_AFTER

# A dead node must not keep a job's other nodes for ever. Its own GPUs stay out until it is seen again.
SILENT_NODE_GRACE = 900.0


def after_deadline(lease: Lease, cluster: ClusterState, now: float) -> Lease:
    """Returns an overdue lease as expired or orphaned.

    It expires only if telemetry shows that none of it runs, so stale telemetry never ends a lease.
    """
    if lease.queued:
        return expired(lease, now, "it was not renewed while it waited")
    if now > cluster.informed_until:
        return orphaned(lease)
    running = [is_running(lease, member, cluster, now) for member in lease.members]
    if True in running or (None in running and now < lease.expires_at + SILENT_NODE_GRACE):
        return orphaned(lease)
    return expired(lease, now)


def has_settled(lease: Lease, cluster: ClusterState, now: float) -> bool:
    """Tells whether an ended lease no longer affects what is free."""
    if lease.ended_at is None:
        return False
    if now > lease.ended_at + MAX_STALE_AFTER:
        return True
    first = cluster.table.row_of.get(lease.members[0].node)
    if first is not None and ended_since(lease, cluster.statuses[first].sample):
        return False  # a shortcut, so that a large job's other nodes need not be read
    rows = cluster.rows_of(lease)
    samples = [cluster.statuses[row].sample for row in rows]
    return bool(rows) and not any(
        ended_since(lease, sample) or (sample and host_uses(lease, sample)) for sample in samples
    )


# The kernel works its boot time out from the clock, so setting the clock moves it too.
_CLOCK_STEP = 30.0


def has_rebooted(before: float | None, now: float | None) -> bool:
    """Tells whether two boot times are far enough apart to mean a reboot."""
    return before is not None and now is not None and now > before + _CLOCK_STEP


def with_lost_members(lease: Lease, cluster: ClusterState) -> Lease:
    """Marks the members whose nodes have rebooted. Returns the same object if there is no new one."""
    lost = {member.id for member in lease.members if not member.lost and _is_lost(member, cluster)}
    if not lost:
        return lease
    return replace(
        lease, members=tuple(replace(each, lost=True) if each.id in lost else each for each in lease.members)
    )


def _is_lost(member: Member, cluster: ClusterState) -> bool:
    samples = (cluster.statuses[row].sample for row in cluster.table.rows_holding(member))
    return any(sample and has_rebooted(member.booted_at, sample.booted_at) for sample in samples)
