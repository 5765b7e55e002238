"""A reboot ends every process on a node, so its members are lost. Their lease keeps all that it holds."""

from msgspec.structs import replace

from promalloc.core.fleet import Fleet
from promalloc.core.lease import Lease, Member

# The kernel works its boot time out from the clock, so setting the clock moves it too.
_CLOCK_STEP = 30.0


def has_rebooted(before: float | None, now: float | None) -> bool:
    return before is not None and now is not None and now > before + _CLOCK_STEP


def with_lost_members(lease: Lease, fleet: Fleet) -> Lease:
    """The same lease, unless one is newly lost."""
    lost = {member.id for member in lease.members if not member.lost and _is_lost(member, fleet)}
    if not lost:
        return lease
    return replace(
        lease, members=tuple(replace(each, lost=True) if each.id in lost else each for each in lease.members)
    )


def _is_lost(member: Member, fleet: Fleet) -> bool:
    samples = (fleet.standings[row].sample for row in fleet.catalog.rows_holding(member))
    return any(sample and has_rebooted(member.booted_at, sample.booted_at) for sample in samples)
