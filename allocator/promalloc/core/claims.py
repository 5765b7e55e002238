"""Which leases still bear on what is free, given the newest sample."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from promalloc.core.holdings import Holding
from promalloc.core.lease import Lease
from promalloc.core.node import Machine
from promalloc.core.snapshot import NodeSample

T = TypeVar("T")


def ended_since(lease: Lease, sample: NodeSample | None) -> bool:
    """The lease has ended, and no sample shows what it left behind."""
    return lease.ended_at is not None and (sample is None or sample.taken_at <= lease.ended_at)


def still_holds(lease: Lease, sample: NodeSample | None) -> bool:
    # Ending a lease stops no process, so its cards and ports stay held until a later sample has been taken.
    return lease.ended_at is None or (ended_since(lease, sample) and not lease.stopped)


def is_warm(lease: Lease, machine: Machine, sample: NodeSample) -> bool:
    return sample.taken_at >= lease.granted_at + machine.warm_up


def that_matter(holdings: Sequence[Holding], sample: NodeSample | None) -> Sequence[Holding]:
    """Leaves out jobs that came and went unseen since the sample, of which there can be any number."""
    if sample is None or not any(held.lease.stopped for held in holdings):
        return holdings
    seen = {use.lease for use in sample.uses} | {
        use.lease for gpu in sample.gpus.values() for use in gpu.uses
    }
    return [
        held
        for held in holdings
        if not (lease := held.lease).stopped
        or lease.granted_at <= sample.taken_at
        or lease.id in seen
        or lease.request.adopted
    ]


def by_lease(
    holding: Sequence[tuple[Lease, T]], stopped: Sequence[tuple[Lease, T]]
) -> Iterable[tuple[Lease, list[T], bool]]:
    """Use is measured per lease, so its members in one place make one claim. True if it still holds."""
    claims: dict[str, tuple[Lease, list[T], bool]] = {}
    for holds, pairs in ((True, holding), (False, stopped)):
        for lease, granted in pairs:
            _, grants, counted_as = claims.setdefault(lease.id, (lease, [], holds))
            if counted_as == holds:
                grants.append(granted)
    return claims.values()
