"""Deletes the leases, bookings and events that are older than the rules' `retention`."""

import logging
import time
from collections.abc import Callable
from math import inf

from promalloc.model.units import format_duration
from promalloc.service.ledger import Ledger
from promalloc.service.writer import Write
from promalloc.store import events

log = logging.getLogger(__name__)

PRUNE_INTERVAL = 600.0
ROWS_PER_WRITE = 200
_PAUSE = 0.05  # longer than SQLite's first waits for a lock, so that other allocators get their turn


class Pruner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def prune(self) -> None:
        """Deletes what is old a little at a time, so that no request waits long."""
        retention = self._ledger.state.policy.retention
        self._prune("ended leases", retention.leases, _prune_leases)
        self._prune("events", retention.events, _prune_events)

    def _prune(self, what: str, kept_for: float, delete: Callable[[Write, float], int]) -> None:
        def command(write: Write) -> int:
            return delete(
                write, write.clock() - self._ledger.doubted_leap - kept_for
            )  # only the writer sets the clock

        pruned = 0
        while kept_for < inf:
            pruned += (deleted := self._ledger.write(command))
            if deleted < ROWS_PER_WRITE:
                break
            time.sleep(_PAUSE)
        if pruned:
            log.info("Deleted %d %s that were older than %s", pruned, what, format_duration(kept_for))


def _prune_leases(write: Write, before: float) -> int:
    write.transaction.prune_bookings(before)
    return write.transaction.prune(before, ROWS_PER_WRITE)


def _prune_events(write: Write, before: float) -> int:
    return events.prune(write.transaction.connection, before, ROWS_PER_WRITE)
