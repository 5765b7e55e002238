"""Decides when the queue is swept: after each opening, and when time alone changes something."""

import threading
import time

from promalloc.service.ledger import Ledger
from promalloc.service.queue.scheduling_pass import Memory, SchedulingPass

_POLL_INTERVAL = 0.2  # for what other allocators did
_YIELD_SECONDS = (
    0.0002  # between steps: a lock that is taken again at once never reaches those who wait for it
)


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._memory = Memory()
        self._sweep: SchedulingPass | None = None
        # Each opening sends a new sweep from the front. Once that is deep in the queue, an older one that
        # got further ends its walk first, so that steady churn cannot keep the back from being looked at.
        self._left_behind: SchedulingPass | None = None
        self._turn = threading.Lock()
        self._opened = threading.Event()
        ledger.on_opening = self._opened.set
        ledger.on_leaving_line.append(self._memory.forget)

    def await_and_dispatch(self) -> None:
        self._opened.wait(_POLL_INTERVAL)
        self._opened.clear()
        if self._ledger.line:
            self._ledger.catch_up()
            self.dispatch()

    def dispatch(self) -> None:
        """Starts every waiting job that may start, and settles the hold."""
        self._walk()
        # Grants free nothing, but they move teams in the order, and so may move the hold.
        if (sweep := self._sweep) and sweep.tally_version != self._ledger.quota_usage.version:
            sweep.outdate()
            self._walk()

    def serve_the_front(self) -> None:
        """Up to the first blocked job and its hold, so that a new request cannot slip in before them."""
        while self._step(front_only=True):
            pass

    def _walk(self) -> None:
        while self._step(front_only=False):
            time.sleep(_YIELD_SECONDS)

    def _step(self, front_only: bool) -> bool:
        if not self._ledger.line:
            return False
        with self._turn:
            sweep, left_behind = self._sweep, self._left_behind
            if sweep is None or sweep.is_outdated():
                if sweep and sweep.is_deep and not left_behind:
                    left_behind = sweep.without_the_hold()
                sweep = SchedulingPass(self._ledger, self._memory)
            if sweep.done or (front_only and sweep.past_the_front):
                return False
            self._sweep = self._left_behind = None  # after a failure, begin again
            (left_behind if left_behind and sweep.is_deep else sweep).step(sweep.openings)
            self._sweep = sweep
            self._left_behind = left_behind if left_behind and not (left_behind.done or sweep.done) else None
            return True
