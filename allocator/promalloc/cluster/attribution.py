"""Decides which of a sample's processes are a lease's.

A process that carries a lease's id is that lease's. An exporter that is not root cannot read the id in
another user's environment, so an untagged process is judged by its user and by the GPU that it runs on.
"""

from collections import defaultdict
from collections.abc import Sequence

from promalloc.model.lease import GpuGrant, Lease
from promalloc.model.request import ANONYMOUS
from promalloc.model.snapshot import NodeSample, Use
from promalloc.model.units import MILLI

ROOT = "root"
# A sample bears the time at which its scrape began, and the exporter reads ages up to this much later.
_SCRAPE_SECONDS = 3.0


def host_uses(lease: Lease, sample: NodeSample) -> list[Use]:
    """Returns the lease's tagged processes on the node."""
    return [use for use in sample.uses if use.lease == lease.id] if sample.uses else []


def gpu_uses(lease: Lease, grant: GpuGrant, sample: NodeSample) -> list[Use]:
    """Returns the lease's processes on one of its GPUs: the tagged ones, and its user's untagged ones."""
    reading = sample.gpus.get(grant.uuid)
    if reading is None or not reading.uses:
        return []
    return [use for use in reading.uses if use.lease == lease.id or _is_credited(lease, grant, use, sample)]


def _is_credited(lease: Lease, grant: GpuGrant, use: Use, sample: NodeSample) -> bool:
    """Tells whether processes without the lease's id count as the lease's."""
    if not is_holder(lease, use.user):
        return False
    if lease.request.adopted:
        return True
    if use.lease or sample.taken_at <= lease.granted_at:
        return False
    if lease.stopped and grant.share < MILLI:
        return False  # it may be another job of theirs, which has not stopped
    return use.processes > grant.earlier_processes or began_after_grant(lease, use.oldest_age, sample)


def gpu_memory_by_lease(
    allocations: Sequence[tuple[Lease, GpuGrant]], sample: NodeSample
) -> dict[str, int | None]:
    """Returns the GPU memory that each lease is seen to hold. Leases with no process there are left out.

    One user's untagged processes on a GPU are measured together, so their memory is divided among that
    user's leases in proportion to the grants. What the user held there before the grant is left out.
    """
    claimants: dict[tuple[str, Use], dict[str, int]] = defaultdict(dict)
    earlier: dict[tuple[str, Use], int] = {}
    for lease, grant in allocations:
        for use in gpu_uses(lease, grant, sample):
            grants = claimants[grant.uuid, use]
            grants[lease.id] = grants.get(lease.id, 0) + max(1, grant.vram)
            if not use.lease and not began_after_grant(lease, use.oldest_age, sample):
                earlier[grant.uuid, use] = max(earlier.get((grant.uuid, use), 0), grant.earlier_memory)
    tagged = {use.lease for _, use in claimants}
    amounts: dict[str, list[int | None]] = defaultdict(list)
    for (uuid, use), grants in claimants.items():
        memory = None if use.memory is None else max(0, use.memory - earlier.get((uuid, use), 0))
        owners = [lease_id for lease_id in grants if lease_id not in tagged] or list(grants)
        # With fewer processes than leases, some lease has not started, and it must not hide another's use.
        owners = sorted(owners, key=grants.__getitem__, reverse=True)[: use.processes]
        granted = sum(grants[lease_id] for lease_id in owners)
        for lease_id in owners:
            amounts[lease_id].append(None if memory is None else memory * grants[lease_id] // granted)
    return {lease_id: total(each) for lease_id, each in amounts.items()}


def is_holder(lease: Lease, user: str) -> bool:
    """Tells whether a process's login name is that of the lease's user."""
    return user.casefold() == lease.request.user.casefold()


def may_be_holder(lease: Lease, user: str) -> bool:
    """Tells whether an untagged process of this login may be the lease's job.

    A container's processes run as root or under a bare uid, and a lease with no user may be anybody's.
    """
    unnamed = user in ("", ROOT) or user.isdigit()
    return unnamed or lease.request.user == ANONYMOUS or is_holder(lease, user)


def belongs_to_another(lease: Lease, use: Use) -> bool:
    """Tells whether the processes are those of another lease or another user."""
    return use.lease != lease.id if use.lease else not may_be_holder(lease, use.user)


def began_after_grant(lease: Lease, age: float | None, sample: NodeSample) -> bool:
    """Tells whether a process of this age was started after the lease was granted."""
    return age is not None and age <= sample.taken_at - lease.granted_at + _SCRAPE_SECONDS


def total(amounts: Sequence[int | None]) -> int | None:
    """Adds up the amounts that are known, or returns None if there are none."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None
