"""What telemetry shows of a lease's processes. None means unknown."""

from msgspec.structs import astuple

from promalloc.core.attribution import card_uses, host_uses
from promalloc.core.cards import CardState
from promalloc.core.fleet import Fleet
from promalloc.core.lease import GpuGrant, Lease, Member
from promalloc.core.node import NodeState
from promalloc.core.snapshot import NodeSample
from promalloc.core.units import WHOLE


def fresh_sample(member: Member, fleet: Fleet, now: float) -> tuple[int, NodeSample] | None:
    """The member's row, and its node's sample."""
    for row in sorted(fleet.catalog.rows_holding(member)):
        standing = fleet.standings[row]
        if standing.sample and standing.state is NodeState.READY and now <= standing.fresh_until:
            return row, standing.sample
    return None


def is_attributed(lease: Lease, fleet: Fleet) -> bool:
    return any(
        _has_processes(lease, member, sample)
        for member in lease.members
        for row in fleet.catalog.rows_holding(member)
        if (sample := fleet.standings[row].sample)
    )


def is_running(lease: Lease, member: Member, fleet: Fleet, now: float) -> bool | None:
    found = fresh_sample(member, fleet, now)
    if found and _has_processes(lease, member, found[1]):
        return True
    return uses_its_cards(lease, member, fleet, *found) if found else None


def uses_its_cards(lease: Lease, member: Member, fleet: Fleet, row: int, sample: NodeSample) -> bool | None:
    if any(card_uses(lease, grant, sample) for grant in member.gpus):
        return True
    if sample.taken_at <= lease.granted_at:
        return None
    return any_of([_is_in_use(lease, grant, fleet, row, sample) for grant in member.gpus])


def any_of(answers: list[bool | None]) -> bool | None:
    return True if True in answers else None if None in answers else False


def _has_processes(lease: Lease, member: Member, sample: NodeSample) -> bool:
    return bool(host_uses(lease, sample) or any(card_uses(lease, grant, sample) for grant in member.gpus))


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
    others: dict[str, int] = {}
    for other, other_grant in map(astuple, card.holds):
        if uses := card_uses(other, other_grant, sample):
            others[other.id] = sum(use.memory or 0 for use in uses)
        else:
            others[other.id] = others.get(other.id, 0) + other_grant.vram
    others.pop(lease.id, None)
    return reading.used - sum(others.values()) - grant.foreign_at_grant >= machine.idle_below
