"""Where a waiting lease stands, and what blocks it."""

import time
from typing import NamedTuple

from promalloc.model.lease import Hold, Lease
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.queue.admission import hold_ends
from promalloc.scheduler.queue.pending import enqueue_key
from promalloc.service.ledger import Ledger

_SHORT_LINE = 100  # up to this length every reply's explanation is current
_REST_PER_WORK = 10


class Blocker(NamedTuple):
    code: str
    detail: str


class QueuePosition(NamedTuple):
    position: int
    length: int
    blocked_by: Blocker | None  # None if it is about to start, or was not looked at yet
    hold: Hold | None = None
    hold_ends: float = 0


class QueueStatus:
    """An explanation costs several searches, so in a long queue a reply may carry an earlier one."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._explained: dict[str, tuple[object, Blocker | None]] = {}
        self._rest_until = 0.0
        ledger.on_leaving_line.append(self._forget)

    def on_joining(self, lease: Lease, refusal: Refusal) -> QueuePosition:
        with self._ledger.lock:
            if lease.id in self._ledger.line.leases:
                self._explained[lease.id] = self._moment(), Blocker(refusal.code, refusal.detail)
            return self.position(lease, anew=False)

    def position(self, lease: Lease, anew: bool) -> QueuePosition:
        """`anew` asks for a current explanation, if there is time for it."""
        if self._ledger.lease(lease.id) is None:
            self._ledger.catch_up()  # another allocator has just queued it
        with self._ledger.lock:
            line, admission = self._ledger.line, self._ledger.admission()
            if (waiting := line.leases.get(lease.id)) is None:
                return QueuePosition(1, len(line) + 1, None)  # it has left since the caller read it
            table, (as_of, blocker) = admission.cluster.table, self._explained.get(lease.id, (None, None))
            rested = anew and (as_of is None or time.monotonic() >= self._rest_until)
            if as_of != self._moment() and (rested or len(line) <= _SHORT_LINE):
                started = time.monotonic()
                outcome = admission.decide(waiting.request, enqueue_key(waiting))
                blocker = Blocker(outcome.code, outcome.detail) if isinstance(outcome, Refusal) else None
                self._explained[lease.id] = self._moment(), blocker
                self._rest_until = started + (time.monotonic() - started) * _REST_PER_WORK
            return QueuePosition(
                line.position(table, waiting),
                len(line),
                blocker,
                waiting.hold if waiting is admission.holder else None,
                hold_ends(waiting, table.policy.queue.hold_for, admission.now),
            )

    def _moment(self) -> object:
        ledger = self._ledger
        informed = ledger.clock() <= ledger.cluster.informed_until
        return (
            ledger.openings,
            ledger.quota_usage.version,
            ledger.line.holder and ledger.line.holder.id,
            informed,
        )

    def _forget(self, lease_id: str) -> None:
        self._explained.pop(lease_id, None)
