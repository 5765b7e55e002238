"""Deletes the leases and bookings that ended long ago."""

import logging
import time

from promalloc.service.ledger import Ledger
from promalloc.service.writer import Write

log = logging.getLogger(__name__)
PRUNE_INTERVAL = 600.0
KEPT_DAYS = 30  # an Idempotency-Key lasts as long as its lease's row, and is promised for a day
LEASES_PER_WRITE = 200
_PAUSE = 0.05  # longer than SQLite's first waits for a lock, so that other allocators get their turn


class Pruner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def prune(self) -> None:
        """Deletes the old leases a few at a time, so that no request waits long."""

        def command(write: Write) -> int:
            now = self._ledger.clock() - self._ledger.doubted_leap  # only the writer sets the clock
            write.transaction.prune_bookings(now - KEPT_DAYS * 86400)
            return write.transaction.prune(now - KEPT_DAYS * 86400, LEASES_PER_WRITE)

        pruned = 0
        while True:
            deleted = self._ledger.write(command)
            pruned += deleted
            if deleted < LEASES_PER_WRITE:
                break
            time.sleep(_PAUSE)
        if pruned:
            log.info("Deleted %d leases that ended over %d days ago", pruned, KEPT_DAYS)
