"""Keeps `pack` up to date with what is asked for. A refit takes a while, so no request waits for it."""

from promalloc.model.request import Request
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.packing.training import Demand
from promalloc.service.ledger import Ledger


class PackingTrainer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        with ledger.lock:
            leases = [*ledger.allocations.leases.values(), *ledger.line.leases.values()]
        leases.sort(key=lambda lease: lease.granted_at)
        self._demand = Demand(lease.request for lease in leases if not lease.request.adopted)
        self._worth: PackingModel | None = None

    def note(self, request: Request) -> None:
        """For each request that is granted, queued or refused. Hold the ledger's lock."""
        self._demand.note(request)

    def learn(self) -> None:
        """A fleet with new hardware or rules starts with no worth, and gets one here."""
        ledger = self._ledger
        with ledger.lock:
            cluster, now = ledger.cluster, ledger.clock()
            outdated = self._worth is not None and self._worth.table is not cluster.table
            if not (outdated or self._demand.is_due()) or now > cluster.informed_until:
                return
            cluster = cluster.copy()
        self._worth = self._demand.refit(cluster, now)
        with ledger.lock:
            ledger.packing = self._worth
