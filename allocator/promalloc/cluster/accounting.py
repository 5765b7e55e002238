"""Splits the measured use of one resource between the leases on it and everyone else.

    free = total - reserve - foreign - sum over live leases of max(granted, measured for that lease)

`measured free - granted` would count a running job twice. `min(measured free, total - granted)` would
oversell: with 100 in all, 40 foreign and an unstarted lease of 50, it offers 50 where 10 remain.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from promalloc.cluster.allocations import Allocation
from promalloc.model.lease import Lease
from promalloc.model.node import NodeConfig
from promalloc.model.snapshot import NodeSample


class Claim(Struct, frozen=True, gc=False):
    """One lease's part in the use of one resource."""

    granted: int
    measured: int | None  # None if none of the use can be attributed to this lease
    warm: bool  # past its warm-up when the sample was taken
    foreign_at_grant: int
    holds: bool = True  # False for a job known to have stopped since the sample


class Account(Struct, frozen=True, gc=False):
    """How the use of one resource divides into foreign use, which is no lease's, and what leases hold."""

    foreign: int
    held: int
    surely_foreign: int  # even if every unattributed lease uses all of its grant


def account(measured: int, claims: Iterable[Claim], explainable: int | None = None) -> Account:
    """Splits `measured` between the claims and foreign use.

    A lease whose use cannot be attributed is assumed to cause measured use up to its grant. Where the
    exporter shows whose the processes are, `explainable` is the most that such leases can have caused.
    """
    uncredited, held, unattributed, explained, floor = measured, 0, 0, 0, 0
    for claim in claims:
        if claim.holds:
            held += max(claim.granted, claim.measured or 0)
        if claim.measured is not None:
            uncredited -= claim.measured
            continue
        unattributed += claim.granted
        if claim.warm and claim.granted:
            explained += claim.granted
            floor = max(floor, claim.foreign_at_grant)
    if explainable is not None:
        explained, unattributed = min(explained, explainable), min(unattributed, explainable)
    foreign = max(0, min(uncredited, floor), uncredited - explained)
    return Account(foreign, held, max(0, uncredited - unattributed))


T = TypeVar("T")


def ended_since(lease: Lease, sample: NodeSample | None) -> bool:
    """Tells whether the lease ended after the sample, so that no scrape shows yet what it left behind."""
    return lease.ended_at is not None and (sample is None or sample.taken_at <= lease.ended_at)


def still_holds(lease: Lease, sample: NodeSample | None) -> bool:
    """Tells whether a lease's GPUs and ports are still taken.

    Ending a lease stops no process, so they stay taken until the next scrape, unless the job is known to have
    stopped.
    """
    return lease.ended_at is None or (ended_since(lease, sample) and not lease.stopped)


def is_warm(lease: Lease, config: NodeConfig, sample: NodeSample) -> bool:
    """Tells whether the lease's job had had time to show in the readings when the sample was taken."""
    return sample.taken_at >= lease.granted_at + config.warm_up


def relevant_allocations(
    allocations: Sequence[Allocation], sample: NodeSample | None
) -> Sequence[Allocation]:
    """Leaves out the jobs that began and stopped after the sample, of which there can be any number."""
    if sample is None or not any(held.lease.stopped for held in allocations):
        return allocations
    seen = {use.lease for use in sample.uses} | {
        use.lease for gpu in sample.gpus.values() for use in gpu.uses
    }
    return [
        held
        for held in allocations
        if not (lease := held.lease).stopped
        or lease.granted_at <= sample.taken_at
        or lease.id in seen
        or lease.request.adopted
    ]


def by_lease(
    holding: Sequence[tuple[Lease, T]], stopped: Sequence[tuple[Lease, T]]
) -> Iterable[tuple[Lease, list[T], bool]]:
    """Yields each lease with its grants, and whether it still holds them.

    Use is measured per lease, so all of a lease's members on one node or GPU make one claim.
    """
    claims: dict[str, tuple[Lease, list[T], bool]] = {}
    for holds, pairs in ((True, holding), (False, stopped)):
        for lease, granted in pairs:
            _, grants, counted_as = claims.setdefault(lease.id, (lease, [], holds))
            if counted_as == holds:
                grants.append(granted)
    return claims.values()
