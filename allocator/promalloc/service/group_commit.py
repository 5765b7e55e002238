"""Requests for a lease that come at the same time share one transaction, and one wait for the disk."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from promalloc.model.lease import Lease
from promalloc.service.errors import ApiError
from promalloc.service.ledger import Ledger
from promalloc.store.transaction import Transaction

T = TypeVar("T")
_LONGEST = 0.01  # seconds after which a transaction takes no more, since renewals wait for the lock too


class _Call(Generic[T]):
    result: T

    def __init__(self, step: Callable[[Transaction], T]) -> None:
        self.step = step
        self.error: BaseException | None = None
        self.is_done = False
        self.next_to_wake: _Call[Any] | None = None
        self.asleep = threading.Lock()
        self.asleep.acquire()


class GroupCommit:
    """The first in line runs its own step and those behind it. Nobody is answered before the commit."""

    def __init__(self, ledger: Ledger, on_commit: Callable[[Lease], None]) -> None:
        self._ledger, self._on_commit = ledger, on_commit
        self._line: deque[_Call[Any]] = deque()
        self._lock = threading.Lock()

    def write(self, step: Callable[[Transaction], T]) -> T:
        """`step` may add one lease and change nothing else. It raises Declined only before it writes."""
        call = _Call(step)
        with self._lock:
            self._line.append(call)
            is_first = len(self._line) == 1
        if not is_first:
            call.asleep.acquire()
        if not call.is_done:
            self._lead()
        if call.next_to_wake:  # one by one, since threads that wait for the interpreter slow it down
            call.next_to_wake.asleep.release()
        if call.error:
            raise call.error
        return call.result

    def _lead(self) -> None:
        group = [self._line[0]]
        try:
            with self._ledger.write() as transaction:
                self._run(group, transaction)
            for lease in transaction.written.leases:
                self._on_commit(lease)
        except BaseException as error:
            for call in group:
                call.error = error
        with self._lock:
            for call in group:
                self._line.popleft().is_done = True
                call.next_to_wake = self._line[0] if self._line else None

    def _run(self, group: list[_Call[Any]], transaction: Transaction) -> None:
        end = time.monotonic() + _LONGEST
        while True:
            try:
                group[-1].result = group[-1].step(transaction)
            except ApiError as declined:
                group[-1].error = declined
            if len(self._line) == len(group) or time.monotonic() > end:
                return
            if not self._ledger.count_early(transaction):
                return
            group.append(self._line[len(group)])
