"""The leases in memory, kept equal to the database, and the fleet that they are counted against."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.cluster.usage.expiry import has_settled
from promalloc.model.clock_steps import with_ends_by
from promalloc.model.lease import Lease, released
from promalloc.model.node import DrainTarget, NodeStatus
from promalloc.model.policy import MAX_STALE_AFTER, Policy
from promalloc.model.snapshot import Signal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.pending import PendingQueue
from promalloc.scheduler.quota import QuotaUsage
from promalloc.store.errors import StoreError
from promalloc.store.store import Store
from promalloc.store.transaction import Changes, Transaction
from promalloc.telemetry.source import Clock


class Ledger:
    """Hold `lock` to read it. Then it holds just what is committed."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self.store = store
        self.clock = clock
        # The Timekeeper sets these three.
        self.clock_in_doubt = False  # it may have been ahead since the start, so nothing may end by it yet
        self.clock_has_jumped = False  # the system clock differs, and may soon be followed
        self.doubted_leap = 0.0  # seconds that the clock has lately moved forward unwatched
        self.lock = threading.RLock()
        self._epoch, self._revision = "", 0
        self.packing: PackingModel | None = None
        self.openings = 0  # counts the changes that may let a waiting job start
        self.room_version = 0  # counts the changes to what is free
        self.on_opening: Callable[[], None] = lambda: None
        self.on_leaving_line: list[Callable[[str], None]] = []
        self._reset()
        self.store_problem: str | None = None
        self._missed: list[Changes] | None = None  # what a fleet that is being built has not seen
        self._uncounted: list[Changes] = []
        self._early: list[Lease] = []  # counted, and not yet committed
        self._cluster = ClusterState(NodeTable([], Policy()), [], {}, self.allocations, self._drains)
        with store.write() as transaction:
            self._load(transaction)

    @property
    def cluster(self) -> ClusterState:
        """With every commit counted."""
        self.recount()
        return self._cluster

    @property
    def table(self) -> NodeTable:
        return self._cluster.table

    def admission(self) -> Admission:
        return Admission(self.cluster, self.quota_usage, self.line, self.clock(), self.packing)

    def lease(self, lease_id: str) -> Lease | None:
        """Every live one, and those that ended lately."""
        return self.allocations.leases.get(lease_id) or self.line.leases.get(lease_id)

    def recount(self) -> None:
        """A commit leaves this to the next reader, so that its own reply need not wait for it."""
        if not self._uncounted:
            return
        with self.lock:
            cluster, rows = self._cluster, set[int]()
            for leases, drains in self._uncounted:
                rows.update(*map(cluster.rows_of, leases))
                rows.update(*map(cluster.table.rows_drained_by, drains))
            cluster.update(rows, self.allocations, self._drains)
            self._uncounted = []

    def recount_if_idle(self) -> None:
        """Whoever holds the lock recounts anyway."""
        if self._uncounted and self.lock.acquire(blocking=False):
            try:
                self.recount()
            finally:
                self.lock.release()

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Every write: take the lock, catch up on other writers, decide, commit. No network call inside."""
        with self.lock:
            try:
                with self.store.write() as transaction:
                    if not transaction.follows(self._epoch, self._revision):
                        self._load(transaction)
                    elif transaction.revision > self._revision:
                        self._apply(transaction.changes_since(self._revision))
                        self._revision = transaction.revision
                    yield transaction
            except StoreError as error:
                self.store_problem = str(error)
                raise
            else:
                early, self._early = len(self._early), []
            finally:
                self._take_back_early()
            if transaction.revision != self._revision:
                self.store_problem = None
                self._apply(Changes(transaction.written.leases[early:], transaction.written.drains))
                self._revision = transaction.revision

    def count_early(self, transaction: Transaction) -> bool:
        """Counts an open transaction's new grants, so that it can decide another request.

        False if it has queued a lease, which could not be taken back.
        """
        grants = transaction.written.leases[len(self._early) :]
        if any(lease.queued for lease in grants):
            return False
        self._early += grants
        self._apply(Changes(grants, {}))
        return True

    def catch_up(self) -> None:
        """Follows other writers. After a failure it tries a write, so that readiness comes back by itself."""
        try:
            behind = self.store.revision() != self._revision
        except StoreError as error:
            self.store_problem = str(error)
            raise
        if behind or self.store_problem:
            with self.write() as transaction:
                if self.store_problem:
                    transaction.probe()

    def rebuild(self, table: NodeTable, statuses: list[NodeStatus], signals: Mapping[str, Signal]) -> None:
        """Builds the new fleet outside the lock, so that no request waits for it. One thread at a time."""
        with self.lock:
            allocations, drains, missed = self.allocations.copy(), dict(self._drains), list[Changes]()
            self._missed = missed
            cluster = self.cluster.copy() if self._cluster.table is table else None
            ended = list(self._ended.values())
        if cluster:
            cluster.follow(statuses, signals, allocations, drains)
        else:
            cluster = ClusterState(table, statuses, signals, allocations, drains)
        cluster.prepare()
        now = self.clock()
        settled = [lease for lease in ended if has_settled(lease, cluster, now)]
        with self.lock:
            self._uncounted, self._cluster, self._missed = missed, cluster, None
            self.room_version += 1
            self.allocations.remove({lease.id for lease in settled if self._ended.pop(lease.id, None)})
            self._note_opening()

    def start_over(self) -> None:
        """Forgets all telemetry, and has the next write load every lease again. Hold the lock."""
        self._revision, self._uncounted = -1, []
        self._cluster = ClusterState(NodeTable([], self.table.policy), [], {}, self.allocations, self._drains)

    def _take_back_early(self) -> None:
        """If the commit went through after all, the next write finds them by their revision."""
        if grants := self._early:
            self._early = []
            for lease in grants:
                self.quota_usage.follow(lease, released(lease, self.clock(), stopped=True))
            self.allocations.remove({lease.id for lease in grants})
            self._note_uncounted(Changes(grants, {}))

    def _reset(self) -> None:
        self.allocations, self.quota_usage = AllocationIndex(), QuotaUsage()
        self.line = PendingQueue(self.quota_usage)
        self._drains: dict[DrainTarget, str] = {}
        self._ended: dict[str, Lease] = {}

    def _load(self, transaction: Transaction) -> None:
        current = transaction.current(ended_after=self.clock() - MAX_STALE_AFTER)
        self._note_uncounted(Changes(list(self.allocations.leases.values()), dict(self._drains)))
        self._reset()
        self._apply(current)
        self._epoch, self._revision = transaction.epoch, transaction.revision
        self._note_opening()

    def _apply(self, changes: Changes) -> None:
        opens = bool(changes.drains)  # a new drain may void the hold
        now = self.clock()
        for stored in changes.leases:
            # GPUs are held until a sample is taken after a lease's end, so no end may be in the future.
            before, lease = self.lease(stored.id), with_ends_by(stored, now)
            opens = opens or _is_opening(before, lease, self.clock)
            self._put(before, lease)
        for subject, reason in changes.drains.items():
            if reason is None:
                self._drains.pop(subject, None)
            else:
                self._drains[subject] = reason
        if changes.drains or any(lease.members for lease in changes.leases):
            self._note_uncounted(changes)
        if opens:
            self._note_opening()

    def _put(self, before: Lease | None, lease: Lease) -> None:
        self.quota_usage.follow(before, lease)
        if lease.members:
            self.allocations.put(lease)
            if not lease.live:
                self._ended[lease.id] = lease
        if before and before.queued and lease.queued and before.granted_at != lease.granted_at:
            self.line.follow(released(before, 0, stopped=False))  # the clock was set, so it is filed anew
        if lease.waiting:
            self.line.follow(lease)
            for notify in self.on_leaving_line if before and before.queued and not lease.queued else ():
                notify(lease.id)

    def _note_opening(self) -> None:
        self.openings += 1
        if self.line:
            self.on_opening()

    def _note_uncounted(self, changes: Changes) -> None:
        if self._missed is not None:
            self._missed.append(changes)
        self._uncounted.append(changes)
        self.room_version += 1


def _is_opening(before: Lease | None, after: Lease, clock: Clock) -> bool:
    if after.queued:
        return before is None or before.expires_at <= clock()  # one that was overdue was passed over
    return not after.live or after.returned != (before.returned if before else ())
