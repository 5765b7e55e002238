"""Keeps the published state equal to the lease database.

Readers take `Ledger.state` and need no lock. Leases change only through `Ledger.write`, in the writer's
thread. Telemetry is published beside the writer, so that it stays fresh while the database is away.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import TypeVar

from promalloc.model.lease import Lease
from promalloc.model.policy import MAX_STALE_AFTER
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.queue.admission import Admission
from promalloc.service.state import State, empty_cluster
from promalloc.service.writer import WRITE_TIMEOUT, Write, Writer
from promalloc.store.backends.database import MAX_CONNECTIONS
from promalloc.store.errors import StoreError
from promalloc.store.store import Store
from promalloc.telemetry.limited_http import in_background
from promalloc.telemetry.source import Clock

T = TypeVar("T")

CATCH_UP_INTERVAL = 0.2
_READ_TIMEOUT = 10.0
BRIEF_WAIT = 0.2  # for a read that can do without the database, or when that is known to be failing
_PROBE_INTERVAL = 1.0  # an idle allocator takes the write lock this often, to learn whether it can


class Ledger:
    """Holds the published state, and is the service's only way to write to the database."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.store = store
        self.clock = clock
        self.state = State.empty()
        self.on_publish: list[Callable[[State], None]] = []
        # These hear only of the changes that this allocator makes, so that several can be added up.
        self.on_lease_change: list[Callable[[Lease, Lease], None]] = []
        self.serials: dict[str, int] = {}  # each lease's place in lists; only the writer changes it
        self.failures = 0  # counts the transactions that the database failed
        self.packing: PackingModel | None = None  # set by the PackingTrainer
        # The Timekeeper sets these three.
        self.clock_in_doubt = False  # it may have been ahead since the start, so nothing may end by it yet
        self.clock_has_jumped = False  # the system clock differs, and may soon be followed
        self.doubted_leap = 0.0  # seconds that the clock has lately moved forward unwatched

        self._epoch, self._revision = "", -1  # of the database, as far as `state` has followed it
        self._failure: str | None = None
        self._written_at = 0.0
        self._max_serials = 0  # beyond this, those of ended leases are dropped
        self._publishing = threading.Lock()
        # Slow reads of history get connections of their own, so that they hold up no brief read.
        self._brief_reads, self._long_reads = (
            threading.Semaphore(MAX_CONNECTIONS // 2 - 1) for _ in range(2)
        )
        with self._transaction():
            pass  # loads the leases
        self.writer = Writer(self._transaction, when_idle=lambda: self.state.cluster)
        self.write = self.writer.run

    @property
    def store_problem(self) -> str | None:
        """Says why the database cannot be written, or is None if it can."""
        return self._failure or ("it does not answer, or is locked" if self.writer.is_stalled else None)

    def admission(self, state: State) -> Admission:
        """Returns what decides requests on this state, at the present time."""
        return Admission(state.cluster, state.quota_usage, state.queue, self.clock(), self.packing)

    def read(self, query: Callable[[], T], timeout: float = _READ_TIMEOUT) -> T:
        """Runs a read of the database, and raises StoreError if it does not end in time.

        The read has a thread of its own, because nothing can interrupt a call to a frozen server.
        """
        deadline = time.monotonic() + (min(timeout, BRIEF_WAIT) if self.store_problem else timeout)
        slots = self._long_reads if timeout == _READ_TIMEOUT else self._brief_reads
        if slots.acquire(timeout=deadline - time.monotonic()):
            future = in_background(query)
            future.add_done_callback(lambda _: slots.release())
            with suppress(TimeoutError):
                return future.result(deadline - time.monotonic())
        raise StoreError("it does not answer")

    def latest_state(self) -> State:
        """Returns the state, with what other allocators have just written if that can be had at once."""
        if not self.store_problem:
            with suppress(StoreError, TimeoutError):
                if self.read(self.store.revision, BRIEF_WAIT) != self._revision:
                    deadline = time.monotonic() + WRITE_TIMEOUT
                    self.writer.submit(lambda _: None, "", urgent=True, deadline=deadline).result(BRIEF_WAIT)
        return self.state

    def catch_up(self) -> None:
        """Follows what other allocators wrote, and finds out whether the database can be written."""
        is_due = self._failure or time.monotonic() > self._written_at + _PROBE_INTERVAL
        with suppress(StoreError):  # the write below then reports it
            if not is_due and self.read(self.store.revision, BRIEF_WAIT) == self._revision:
                return
        self.write(lambda write: write.transaction.probe() if self._failure else None)

    def publish_telemetry(self, built: State) -> None:
        """Publishes a new cluster state. Leases that changed while it was being built are counted in."""
        with self._publishing:
            self._publish(self.state.with_telemetry_of(built))

    def start_over(self) -> None:
        """Forgets all telemetry, and has the next write load every lease again. Only for the writer."""
        self._revision = -1
        self.publish_telemetry(self.state.with_telemetry(empty_cluster(self.state.policy), False))

    def close(self) -> None:
        if self.writer.close():
            self.store.close()

    @contextmanager
    def _transaction(self) -> Iterator[Write]:
        """Takes the database's write lock and catches up. At the end it commits, and then publishes."""
        try:
            with self.store.write() as transaction:
                write = Write(transaction, self.state, self.clock)
                self._follow_other_allocators(write)
                yield write
        except BaseException as error:
            if isinstance(error, StoreError):
                self._failure, self.failures = str(error), self.failures + 1
            with self._publishing:  # the jobs that were started in it are waiting again
                self._publish(self.state.with_queue_due())
            raise
        if transaction.revision != transaction.found_revision:
            self._failure = None
        self.serials.update(transaction.serials)
        with self._publishing:
            is_behind = write.state.telemetry_version != self.state.telemetry_version
            self._publish(write.state.with_telemetry_of(self.state) if is_behind else write.state)
        self._epoch, self._revision = transaction.epoch, transaction.revision
        self._written_at = time.monotonic()
        if len(self.serials) > self._max_serials:
            self.serials = {each.id: self.serials.get(each.id, 0) for each in self.state.leases()}
            self._max_serials = 2 * len(self.serials)
        for listener, (old, new) in product(self.on_lease_change, write.lease_changes):
            listener(old, new)
        for action in write.after_commit:
            action()

    def _follow_other_allocators(self, write: Write) -> None:
        transaction, now = write.transaction, self.clock()
        if not transaction.follows(self._epoch, self._revision):
            write.state = write.state.reloaded(transaction.current(ended_after=now - MAX_STALE_AFTER), now)
        elif transaction.revision > self._revision:
            write.apply(transaction.changes_since(self._revision))

    def _publish(self, state: State) -> None:
        self.state = state
        for listener in self.on_publish:
            listener(state)
