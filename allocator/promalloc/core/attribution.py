"""Which of a sample's processes are a lease's."""

from collections.abc import Sequence

from promalloc.core.lease import GpuGrant, Lease
from promalloc.core.snapshot import NodeSample, Use
from promalloc.core.units import WHOLE


def host_uses(lease: Lease, sample: NodeSample) -> list[Use]:
    return [use for use in sample.uses if use.lease == lease.id] if sample.uses else []


def card_uses(lease: Lease, grant: GpuGrant, sample: NodeSample) -> list[Use]:
    """Untagged use counts only on a whole card, for the lease's user, if it began after the grant.

    An adopted card's lease gets all of its user's use, since that is what it was made for.
    """
    card = sample.gpus.get(grant.uuid)
    if card is None or not card.uses:
        return []
    lease_age = sample.taken_at - lease.granted_at
    return [
        use
        for use in card.uses
        if use.lease == lease.id
        or (lease.request.adopted and use.user == lease.request.user)
        or (
            not use.lease
            and grant.share == WHOLE
            and use.user == lease.request.user
            and use.oldest_age is not None
            and use.oldest_age <= lease_age
        )
    ]


def total(amounts: Sequence[int | None]) -> int | None:
    """None if nothing was measured."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None
