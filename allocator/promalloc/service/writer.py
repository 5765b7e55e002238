"""The one thread that changes leases. It takes commands from a queue, and commits them in batches."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from promalloc.model.booking import Booking
from promalloc.model.event import Event
from promalloc.model.lease import Lease
from promalloc.model.node import DrainTarget
from promalloc.model.request import Request
from promalloc.model.token import StoredToken
from promalloc.model.units import format_duration
from promalloc.service.changes import booking_event, drain_event, lease_event
from promalloc.service.errors import ApiError
from promalloc.service.state import State
from promalloc.store.errors import StoreError
from promalloc.store.transaction import Changes, Idempotency, Transaction
from promalloc.telemetry.source import Clock

T = TypeVar("T")

WRITE_TIMEOUT = 10.0
STALLED_AFTER = 3.0  # a transaction that has been open this long means that the database does not answer
# A batch may take the longer time, or the shorter one if commands of the other kind are waiting.
_BATCH_SECONDS, _SHARED_BATCH_SECONDS = 0.05, 0.01
_MAX_WAITING_WHILE_STALLED = 64  # each waiting command ties up one of the HTTP server's threads


class Write:
    """The open transaction that a command works in. `state` includes all that was written in it so far."""

    def __init__(self, transaction: Transaction, state: State, clock: Clock) -> None:
        self.transaction = transaction
        self.state = state
        self.after_commit: list[Callable[[], object]] = []
        self.lease_changes: list[tuple[Lease, Lease]] = []  # each as it was, and as it is
        self.ends_batch = False  # a command sets it if no other may run before its `after_commit`
        self.clock = clock

    def add(
        self,
        lease: Lease,
        idempotency: Idempotency | None,
        asked: Request | None = None,
        actor: str | None = None,
    ) -> None:
        """Stores a new lease. Here and below, `actor` is who asked for the change, if anyone did."""
        self.transaction.add(lease, idempotency, asked)
        self.record(lease_event(None, lease, self.clock(), actor))
        self.apply(Changes([lease], {}))

    def change(self, *leases: Lease, actor: str | None = None) -> None:
        for lease in leases:
            self.transaction.change(lease)
            if (old := self.state.lease(lease.id)) and old.live:
                self.record(lease_event(old, lease, self.clock(), actor))
                self.lease_changes.append((old, lease))
        self.apply(Changes(list(leases), {}))

    def set_drain(self, target: DrainTarget, reason: str | None, node: str, actor: str | None = None) -> None:
        """Drains a node or one of its GPUs. A reason of None puts it back in service."""
        self.transaction.set_drain(target, reason)
        self.record(
            drain_event(target, node, self.state.stored_drains.get(target), reason, self.clock(), actor)
        )
        self.apply(Changes([], {target: reason}))

    def book(self, *bookings: Booking, actor: str | None = None) -> None:
        for booking in bookings:
            self.transaction.put_booking(booking)
            self.record(booking_event(self.state.bookings.get(booking.id), booking, self.clock(), actor))
        self.apply(Changes([], {}, bookings))

    def put_token(self, token: StoredToken) -> None:
        self.transaction.put_token(token)
        self.apply(Changes([], {}, tokens=[token]))

    def record(self, event: Event | None) -> None:
        if event:
            self.transaction.record(event)

    def apply(self, changes: Changes) -> None:
        """Brings `state` up to date with changes that are already in the database."""
        self.state = self.state.with_changes(changes, self.clock())


class _Command(NamedTuple):
    run: Callable[[Write], Any]
    start_by: float  # a little before the deadline, since a command that ends late fails its whole batch
    deadline: float
    future: Future[Any]


class _FairQueue:
    """Commands in the order in which they run. Callers take turns, so a busy one delays mostly itself."""

    def __init__(self) -> None:
        self.by_caller: dict[str, deque[_Command]] = {}

    def __len__(self) -> int:
        return sum(map(len, self.by_caller.values()))

    def put(self, caller: str, command: _Command) -> None:
        self.by_caller.setdefault(caller, deque()).append(command)

    def take(self) -> _Command | None:
        """Returns the next command whose caller still waits for it, and marks it as running."""
        while self.by_caller:
            caller = next(iter(self.by_caller))
            commands = self.by_caller.pop(caller)
            command = commands.popleft()
            if commands:
                self.by_caller[caller] = commands
            if time.monotonic() < command.start_by and command.future.set_running_or_notify_cancel():
                return command
        return None


class Writer:
    """Runs commands one at a time. Those that wait together share a transaction, and one wait for the disk.

    `begin` opens a transaction, and commits it at the end of the block.
    """

    def __init__(
        self, begin: Callable[[], AbstractContextManager[Write]], when_idle: Callable[[], object]
    ) -> None:
        self._when_idle = when_idle
        self.idle = threading.Event()  # set while no command runs or waits
        self._begin = begin
        self._urgent, self._ordinary = _FairQueue(), _FairQueue()
        self._queue_changed = threading.Condition()
        self._is_closed = self._was_urgent = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._serve, name="writer", daemon=True)
        self._thread.start()

    @property
    def is_stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > STALLED_AFTER

    @property
    def waiting(self) -> int:
        with self._queue_changed:
            return len(self._urgent) + len(self._ordinary)

    def run(
        self, command: Callable[[Write], T], caller: str = "", urgent: bool = False, deadline: float = 0
    ) -> T:
        """Runs `command` in the writer's thread, and returns its result once that is committed.

        A command may raise ApiError, which fails it alone and undoes nothing. Any other error rolls back
        the whole batch. At `deadline`, a time of `time.monotonic`, the command is dropped and StoreError is
        raised; only a commit that has already been sent can still take effect after that.
        """
        deadline = deadline or time.monotonic() + WRITE_TIMEOUT
        future = self.submit(command, caller, urgent, deadline)
        try:
            return future.result(deadline - time.monotonic())
        except TimeoutError:
            future.cancel()
            raise _timed_out() from None

    def submit(self, command: Callable[[Write], T], caller: str, urgent: bool, deadline: float) -> Future[T]:
        """Queues a command as `run` does, but does not wait for it."""
        if self._is_closed or (self.is_stalled and self.waiting >= _MAX_WAITING_WHILE_STALLED):
            raise StoreError("the allocator is stopping" if self._is_closed else "it does not answer")
        future: Future[T] = Future()
        start_by = 0.9 * deadline + 0.1 * time.monotonic()
        with self._queue_changed:
            queue = self._urgent if urgent else self._ordinary
            queue.put(caller.casefold(), _Command(command, start_by, deadline, future))
            self._queue_changed.notify()
        return future

    def close(self) -> bool:
        """Stops the thread. Returns False if it is stuck in a call to the database."""
        with self._queue_changed:
            self._is_closed = True
            self._queue_changed.notify()
        self._thread.join(STALLED_AFTER)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while True:
            with self._queue_changed:
                while not (self._urgent.by_caller or self._ordinary.by_caller):
                    if self._is_closed:
                        return
                    self.idle.set()
                    self._queue_changed.wait()
                self.idle.clear()
            self._busy_since = time.monotonic()
            answers = self._run_batch()
            self._busy_since = None
            for command, outcome in answers:
                if isinstance(outcome, Exception):
                    command.future.set_exception(outcome)
                else:
                    command.future.set_result(outcome)
            if not self.waiting:
                self._when_idle()

    def _run_batch(self) -> list[tuple[_Command, object]]:
        """Runs waiting commands in one transaction, and returns each with its result or its error."""
        batch: list[_Command] = []
        outcomes: list[object] = []
        try:
            with self._begin() as write:
                for command in self._next_batch():
                    batch.append(command)
                    try:
                        outcomes.append(command.run(write))
                    except ApiError as error:
                        outcomes.append(error)
                    if write.ends_batch:
                        break
                if any(time.monotonic() >= command.deadline for command in batch):
                    raise _timed_out()  # its caller was told that it failed, so it must not be committed
        except Exception as error:
            return [(command, error) for command in batch or self._next_batch()]
        return list(zip(batch, outcomes, strict=True))

    def _next_batch(self) -> Iterator[_Command]:
        """Yields commands of one kind, so that no renewal's commit waits for a search.

        Urgent commands go first, but the kinds take turns while both are waiting, so neither can starve.
        """
        has_turn = self._urgent.by_caller and not (self._was_urgent and self._ordinary.by_caller)
        queue, other = (self._urgent, self._ordinary) if has_turn else (self._ordinary, self._urgent)
        self._was_urgent, started = queue is self._urgent, time.monotonic()
        while True:
            with self._queue_changed:
                command = queue.take()
            if command:
                yield command
            limit = _SHARED_BATCH_SECONDS if other.by_caller else _BATCH_SECONDS
            if command is None or time.monotonic() > started + limit:
                return


def _timed_out() -> StoreError:
    return StoreError(f"the change was not written within {format_duration(WRITE_TIMEOUT)}")
