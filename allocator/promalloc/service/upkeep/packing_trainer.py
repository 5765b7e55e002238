"""Keeps the packing model fitted to what users ask for. Fitting is slow, so no request waits for it."""

from promalloc.model.request import Request
from promalloc.scheduler.packing.training import Demand
from promalloc.service.ledger import Ledger


class PackingTrainer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        leases = sorted(ledger.state.leases(), key=lambda lease: lease.granted_at)
        self._demand = Demand(lease.request for lease in leases if not lease.request.adopted)

    def note(self, request: Request) -> None:
        """Records a request, whether it is granted, queued or refused. Only the writer calls this."""
        self._demand.note(request)

    def train(self) -> None:
        """Fits the model again after enough new requests, and after a change to the nodes or the rules."""
        ledger = self._ledger
        cluster, now = ledger.state.cluster, ledger.clock()
        is_outdated = ledger.packing is not None and ledger.packing.table is not cluster.table
        if (is_outdated or self._demand.is_due()) and now <= cluster.informed_until:
            ledger.packing = self._demand.refit(cluster, now)
