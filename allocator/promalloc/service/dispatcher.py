"""Decides when the queue is swept: after each opening, and when time alone changes something."""

import threading
import time

from promalloc.service.ledger import Ledger
from promalloc.service.sweep import Memory, Sweep

_POLL_INTERVAL = 0.2  # for what other allocators did
_BREATH = 0.0002  # between steps: a lock that is taken again at once never reaches those who wait for it
_MOST_RESTARTS = 3  # with no start in between; then it goes on, so that churn cannot keep it from the back


class Dispatcher:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._memory = Memory()
        self._sweep: Sweep | None = None
        self._restarts = 0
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
        while self._step(front_only=False):
            time.sleep(_BREATH)

    def serve_the_front(self) -> None:
        """Up to the first blocked job and its hold, so that a new request cannot slip in before them."""
        while self._step(front_only=True):
            pass

    def _step(self, front_only: bool) -> bool:
        if not self._ledger.line:
            return False
        with self._turn:
            sweep = self._sweep
            if sweep is None or (sweep.done and sweep.is_outdated()):
                sweep, self._restarts = Sweep(self._ledger, self._memory), 0
            elif not sweep.done and self._restarts < _MOST_RESTARTS and sweep.is_outdated():
                sweep, self._restarts = Sweep(self._ledger, self._memory), self._restarts + 1
            if sweep.done or (front_only and sweep.past_the_front):
                return False
            self._sweep = None  # after a failure, begin again
            if sweep.step(insist=self._restarts >= _MOST_RESTARTS):
                self._restarts = 0
            self._sweep = sweep
            return True
