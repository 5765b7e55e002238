"""What becomes of a lease after its deadline, and after its end."""

from promalloc.core.attribution import host_uses
from promalloc.core.claims import ended_since
from promalloc.core.fleet import Fleet
from promalloc.core.lease import Lease, expired, orphaned
from promalloc.core.policy import MAX_STALE_AFTER
from promalloc.core.running import is_running

# A dead node must not keep a job's other nodes for ever. Its own cards stay out until it is seen again.
SILENT_NODE_GRACE = 900.0


def after_deadline(lease: Lease, fleet: Fleet, now: float) -> Lease:
    """Expired only if telemetry shows that nothing of it runs: stale telemetry never ends a lease."""
    if lease.queued:
        return expired(lease, now, "it was not renewed while it waited")
    if now > fleet.informed_until:
        return orphaned(lease)
    running = [is_running(lease, member, fleet, now) for member in lease.members]
    if True in running or (None in running and now < lease.expires_at + SILENT_NODE_GRACE):
        return orphaned(lease)
    return expired(lease, now)


def has_settled(lease: Lease, fleet: Fleet, now: float) -> bool:
    """Whether an ended lease no longer bears on what is free."""
    if lease.ended_at is None:
        return False
    if now > lease.ended_at + MAX_STALE_AFTER:
        return True
    first = fleet.catalog.row_of.get(lease.members[0].node)
    if first is not None and ended_since(lease, fleet.standings[first].sample):
        return False  # without looking at every node of a large job
    rows = fleet.rows_of(lease)
    samples = [fleet.standings[row].sample for row in rows]
    return bool(rows) and not any(
        ended_since(lease, sample) or (sample and host_uses(lease, sample)) for sample in samples
    )
