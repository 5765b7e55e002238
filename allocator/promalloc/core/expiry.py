"""What becomes of a lease after its deadline, and after its end."""

from promalloc.core.attribution import card_uses, host_uses
from promalloc.core.fleet import Fleet
from promalloc.core.free import CardState, ended_since
from promalloc.core.lease import GpuGrant, Lease, Member, expired, orphaned
from promalloc.core.node import NodeState
from promalloc.core.policy import MAX_STALE_AFTER
from promalloc.core.snapshot import NodeSample
from promalloc.core.units import WHOLE

# A dead node must not keep a job's other nodes for ever. Its own cards stay out until it is seen again.
SILENT_NODE_GRACE = 900.0


def after_deadline(lease: Lease, fleet: Fleet, now: float) -> Lease:
    """Expired only if telemetry shows that nothing of it runs: stale telemetry never ends a lease."""
    if now > fleet.informed_until:
        return orphaned(lease)
    running = [_is_running(lease, member, fleet, now) for member in lease.members]
    if True in running or (None in running and now < lease.expires_at + SILENT_NODE_GRACE):
        return orphaned(lease)
    return expired(lease, now)


def has_settled(lease: Lease, fleet: Fleet, now: float) -> bool:
    """Whether an ended lease no longer bears on what is free."""
    if lease.ended_at is None:
        return False
    if now > lease.ended_at + MAX_STALE_AFTER:
        return True
    rows = fleet.rows_of(lease)
    samples = [fleet.standings[row].sample for row in rows]
    return bool(rows) and not any(
        ended_since(lease, sample) or (sample and host_uses(lease, sample)) for sample in samples
    )


def is_attributed(lease: Lease, fleet: Fleet) -> bool:
    return any(
        _has_processes(lease, member, sample)
        for member in lease.members
        for row in fleet.catalog.rows_holding(member)
        if (sample := fleet.standings[row].sample)
    )


def _has_processes(lease: Lease, member: Member, sample: NodeSample) -> bool:
    return bool(host_uses(lease, sample) or any(card_uses(lease, grant, sample) for grant in member.gpus))


def _is_running(lease: Lease, member: Member, fleet: Fleet, now: float) -> bool | None:
    """None if unknown."""
    for row in sorted(fleet.catalog.rows_holding(member)):
        standing = fleet.standings[row]
        sample = standing.sample
        if not sample or standing.state is not NodeState.READY or now > standing.fresh_until:
            continue
        if _has_processes(lease, member, sample):
            return True
        if sample.taken_at > lease.granted_at:
            in_use = [_is_in_use(lease, grant, fleet, row, sample) for grant in member.gpus]
            return True if True in in_use else None if None in in_use else False
    return None


def _is_in_use(lease: Lease, grant: GpuGrant, fleet: Fleet, row: int, sample: NodeSample) -> bool | None:
    """Whether the card shows use that came after the grant and that no other lease accounts for."""
    machine, reading = fleet.catalog.machines[row], sample.gpus.get(grant.uuid)
    if reading is None:
        return False if sample.all_gpus_listed else None
    card = fleet.nodes[row].cards[[gpu.uuid for gpu in machine.spec.gpus].index(grant.uuid)]
    if grant.share == WHOLE and reading.processes:
        return True
    if reading.used is None:
        return False if card.state is CardState.FAULTY or reading.processes == 0 else None
    others = 0
    for other, other_grant in card.holds:
        if other.id != lease.id:
            uses = card_uses(other, other_grant, sample)
            others += sum(use.memory or 0 for use in uses) if uses else other_grant.vram
    return reading.used - others - grant.foreign_at_grant >= machine.idle_below
