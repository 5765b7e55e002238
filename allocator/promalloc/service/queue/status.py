"""Tells a caller where a waiting job stands in the queue, and what blocks it."""

import threading
import time
from math import ceil
from typing import NamedTuple

from promalloc.model.lease import Hold, Lease
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.place import is_quick
from promalloc.scheduler.queue.holds import lapses_at
from promalloc.scheduler.queue.pending import enqueue_key
from promalloc.service.ledger import Ledger
from promalloc.service.queue.estimates import Estimates
from promalloc.service.searches import BackgroundSearches, PendingSearch, SearchSlots
from promalloc.service.state import State

_SHORT_QUEUE = 100  # up to this length, every reply has a current explanation
_PAUSE_PER_WORK = 10
_MAX_WAIT = 0.2  # for a large job's explanation; a later reply carries it if it takes longer


class BlockReason(NamedTuple):
    code: str
    detail: str


class QueuePosition(NamedTuple):
    position: int
    length: int
    blocked_by: BlockReason | None  # None if the job is about to start, or has not been explained yet
    hold: Hold | None = None
    hold_ends: float = 0
    starts_by: float | None = None  # a promise
    estimated_start: float | None = None


class _Explanation(NamedTuple):
    as_of: object = None
    blocker: BlockReason | None = None


class QueueStatus:
    """An explanation costs several searches, so in a long queue a reply may carry an earlier one."""

    def __init__(self, ledger: Ledger, slots: SearchSlots, estimates: Estimates) -> None:
        self._ledger, self._estimates = ledger, estimates
        self._searches = BackgroundSearches(slots)
        self._explanations: dict[str, _Explanation] = {}
        self._paused_until = 0.0
        # Many long polls can end at one moment, and that many searches at once would starve the writer.
        self._explaining = threading.Lock()

    def on_joining(self, lease: Lease, refusal: Refusal) -> QueuePosition:
        """Returns the position of a job that was just queued because of this refusal."""
        state = self._ledger.state
        self._keep(
            state, lease, _Explanation(self._version(state), BlockReason(refusal.code, refusal.detail))
        )
        return self._position(state, lease)

    def position(self, lease: Lease, refresh: bool) -> QueuePosition:
        """Returns a job's position. `refresh` asks for a current explanation, if there is time for one."""
        state = self._ledger.state
        as_of = self._explanations.get(lease.id, _Explanation()).as_of
        if (waiting := state.queue.leases.get(lease.id)) and as_of != self._version(state):
            has_time = refresh and (as_of is None or time.monotonic() >= self._paused_until)
            is_short = len(state.queue) <= _SHORT_QUEUE
            if has_time or is_short:
                started = time.monotonic()
                self._explain(state, waiting, _MAX_WAIT if is_short or as_of is None else 0)
                pause = (time.monotonic() - started) * _PAUSE_PER_WORK
                self._paused_until = max(self._paused_until, started + pause)
        return self._position(state, lease)

    def _position(self, state: State, lease: Lease) -> QueuePosition:
        if (waiting := state.queue.leases.get(lease.id)) is None:
            return QueuePosition(1, len(state.queue) + 1, None)  # it has left since the caller read it
        admission = self._ledger.admission(state)
        hold, starts_by = waiting.hold if admission.has_hold(waiting) else None, None
        hold_ends, estimate = lapses_at(waiting, state.policy.queue), self._estimates.start_of(waiting)
        if hold and hold.is_bounded:
            hold_ends = ceil((hold.starts_by or 0) + state.cluster.handover)
        if hold and hold.is_promise:
            starts_by, estimate = hold_ends, min(estimate or hold_ends, hold_ends)
        return QueuePosition(
            state.queue.position(state.cluster.table, waiting),
            len(state.queue),
            self._explanations.get(lease.id, _Explanation()).blocker,
            hold,
            hold_ends,
            starts_by,
            estimate,
        )

    def _explain(self, state: State, lease: Lease, wait_for_turn: float) -> None:
        def search() -> _Explanation:
            outcome = self._ledger.admission(state).decide(lease.request, enqueue_key(lease))
            blocker = BlockReason(outcome.code, outcome.detail) if isinstance(outcome, Refusal) else None
            return _Explanation(self._version(state), blocker)

        if is_quick(lease.request):
            if self._explaining.acquire(timeout=wait_for_turn):
                try:
                    self._keep(state, lease, search())
                finally:
                    self._explaining.release()
            return
        found = self._searches.result(lease.id, lease.request, search, _MAX_WAIT)
        if isinstance(found, PendingSearch) and found.wait(until=found.expected_by):
            found = self._searches.result(lease.id, lease.request, search, _MAX_WAIT)
        if not isinstance(found, PendingSearch) and found.result:
            self._keep(state, lease, found.result)

    def _keep(self, state: State, lease: Lease, explanation: _Explanation) -> None:
        self._explanations[lease.id] = explanation
        if len(self._explanations) > 2 * len(state.queue) + _SHORT_QUEUE:
            for gone in self._explanations.copy().keys() - self._ledger.state.queue.leases.keys():
                self._explanations.pop(gone, None)

    def _version(self, state: State) -> object:
        """Returns a value that changes whenever an explanation may."""
        queue, is_informed = state.queue, self._ledger.clock() <= state.cluster.informed_until
        return (
            state.queue_version,
            state.quota_usage.version,
            *queue.holders,
            len(queue.quota_holders),
            is_informed,
        )
