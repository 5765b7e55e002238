"""Deletes the leases that ended long ago."""

import logging
import time

from promalloc.service.ledger import Ledger

log = logging.getLogger(__name__)
PRUNE_INTERVAL = 600.0
KEPT_DAYS = 30  # an Idempotency-Key lasts as long as its lease's row, and is promised for a day
AT_ONCE = 200
_PAUSE = 0.05  # longer than SQLite's first waits for a lock, so that other allocators get their turn


class Pruner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def prune(self) -> None:
        with self._ledger.lock:  # so that the clock is not set between the two readings
            now = self._ledger.clock() - self._ledger.doubted_leap
        ended_before, pruned = now - KEPT_DAYS * 86400, 0
        while True:
            with self._ledger.write() as transaction:
                deleted = transaction.prune(ended_before, AT_ONCE)
            pruned += deleted
            if deleted < AT_ONCE:
                break
            time.sleep(_PAUSE)
        if pruned:
            log.info("Deleted %d leases that ended over %d days ago", pruned, KEPT_DAYS)
