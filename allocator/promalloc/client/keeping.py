"""Keeping a lease alive, through outages too."""

import logging
import threading

from promalloc.client.allocators import Allocators
from promalloc.client.errors import Json, PromallocError, Refused

log = logging.getLogger(__name__)
RENEWALS_PER_TTL = 3


class HeldLease:
    """A lease that is being renewed. `lost` is set once it can no longer be: stop the job then."""

    def __init__(self, reply: Json) -> None:
        self.id: str = reply["lease"]
        self.head: Json = reply["head"]
        self.members: list[Json] = reply["members"]
        self.lost = threading.Event()


def keep(allocators: Allocators, held: HeldLease, ttl: float, done: threading.Event) -> None:
    pause = ttl / RENEWALS_PER_TTL
    while not done.wait(pause):
        try:
            allocators.call("POST", f"/leases/{held.id}/renew", timeout=patience(allocators, ttl))
            pause = ttl / RENEWALS_PER_TTL
        except PromallocError as error:
            if isinstance(error, Refused) and error.code in ("lease_ended", "not_found", "denied"):
                if not done.is_set():
                    held.lost.set()
                    log.warning("Lease %s is lost: %s", held.id, error)
                return
            pause = retry_pause(ttl)


def patience(allocators: Allocators, ttl: float) -> float:
    """For one try, so that an allocator that hangs leaves time for the next."""
    return min(allocators.timeout, max(1, ttl / 6))


def retry_pause(ttl: float) -> float:
    """Well inside the grace that follows an outage."""
    return min(ttl / 10, 5)
