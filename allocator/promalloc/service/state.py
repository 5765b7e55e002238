"""The allocator's state at one moment: its leases, its queue, and what is free in the cluster."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain, count

from msgspec import Struct
from msgspec.structs import replace

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.cluster.timeline import NO_BOOKINGS, Bookings
from promalloc.model.booking import Maintenance
from promalloc.model.clock_steps import with_ends_by
from promalloc.model.lease import Lease, released
from promalloc.model.node import Drains, DrainTarget
from promalloc.model.policy import Policy
from promalloc.model.token import StoredToken
from promalloc.scheduler.queue.pending import PendingQueue
from promalloc.scheduler.quota.costs import QuotaOwner
from promalloc.scheduler.quota.usage import QuotaUsage, Spending
from promalloc.store.transaction import Changes

# No version is used twice, so a state that was rolled back cannot be mistaken for a later one.
_new_version = count(1).__next__


def empty_cluster(policy: Policy) -> ClusterState:
    return ClusterState(NodeTable([], policy), [], {}, AllocationIndex(), {})


class _LazyCluster:
    """A cluster state of which some rows are counted only when it is first read."""

    def __init__(self, cluster: ClusterState, uncounted: frozenset[int] = frozenset()) -> None:
        self.parts = cluster, uncounted  # one attribute, so that no thread sees one part without the other
        self._counting = threading.Lock()  # without it, every reader would repeat a large job's count

    def counted(self, allocations: AllocationIndex, drains: Drains) -> ClusterState:
        if not self.parts[1]:
            return self.parts[0]  # readers that queued up for the lock would hold up the writer
        with self._counting:
            cluster, uncounted = self.parts
            if uncounted:
                cluster = cluster.copy()
                cluster.update(uncounted, allocations, drains)
                self.parts = cluster, frozenset()
        return cluster


class State(Struct, frozen=True, eq=False):
    """Nothing in a state ever changes, so any thread may read it. Its methods return new states."""

    _cluster: _LazyCluster
    allocations: AllocationIndex  # the granted leases, including ended ones that are still settling
    quota_usage: QuotaUsage
    queue: PendingQueue
    stored_drains: Drains = {}
    drains: Drains = {}  # those, and the maintenance that has begun
    bookings: Bookings = NO_BOOKINGS  # those that have not ended
    tokens: Mapping[str, StoredToken] = {}  # by hash
    has_read_telemetry: bool = False  # true once the first read has covered every node
    telemetry_version: int = 0  # changes with each new snapshot or set of rules
    capacity_version: int = 0  # changes whenever what is free may have changed
    queue_version: int = 0  # changes whenever a waiting job may have become able to start

    @classmethod
    def empty(cls) -> "State":
        usage = QuotaUsage()
        return cls(_LazyCluster(empty_cluster(Policy())), AllocationIndex(), usage, PendingQueue(usage))

    @property
    def cluster(self) -> ClusterState:
        """What is free. A change is counted at the first read after it, so its own reply need not wait."""
        return self._cluster.counted(self.allocations, self.drains)

    @property
    def policy(self) -> Policy:
        return self._cluster.parts[0].table.policy

    def lease(self, lease_id: str) -> Lease | None:
        """Returns a lease that is live or still settling. Older ones are only in the database."""
        return self.allocations.leases.get(lease_id) or self.queue.leases.get(lease_id)

    def leases(self) -> Iterator[Lease]:
        return chain(self.allocations.leases.values(), self.queue.leases.values())

    def with_changes(self, changes: Changes, now: float) -> "State":
        """Returns the state after these leases, drains, bookings and tokens were written."""
        # GPUs are held until a sample is taken after a lease's end, so no end may be in the future.
        pairs = [(self.lease(lease.id), with_ends_by(lease, now)) for lease in changes.leases]
        allocations = self.allocations.copy() if any(new.members for _, new in pairs) else self.allocations
        usage = self.quota_usage.copy()
        queue = self.queue.copy(usage)
        for old, new in pairs:
            usage.follow(old, new, now)
            if new.members:
                allocations.put(new)
            if old and old.queued and new.queued and old.granted_at != new.granted_at:
                queue.follow(released(old, now, stopped=False))  # the clock was set, so it is sorted anew
            if new.waiting:
                queue.follow(new)
        state = replace(self, allocations=allocations, quota_usage=usage, queue=queue)
        if changes.tokens:
            state = replace(
                state, tokens={**self.tokens, **{each.token.sha256: each for each in changes.tokens}}
            )
        # A new drain or booking counts too, because it may be on the nodes that are held for a job.
        if changes.drains or changes.bookings:
            state = state._with_drains_and_bookings(changes)
        if (
            changes.drains
            or changes.bookings
            or any(_may_let_a_job_start(old, new, now) for old, new in pairs)
        ):
            usage.advance(now, self.policy.queue.half_life)
            state = state.with_queue_due()
        changed = [new for old, new in pairs if new.members and not _is_renewal(old, new)]
        return state._recounted(changed, _differing(self.drains, state.drains))

    def reloaded(self, everything: Changes, now: float) -> "State":
        """Returns a state with the same telemetry and past use, and with only what is in `everything`."""
        state = State.empty().with_changes(everything, now).with_telemetry_of(self)
        state = state.with_spending(self.quota_usage.spending_at(now))
        return state.with_past_use(self.quota_usage.past_gpus(now), now)

    def with_spending(self, spending: Spending) -> "State":
        usage = self.quota_usage.copy()
        usage.set_spending(spending)
        return replace(self, quota_usage=usage, queue=self.queue.copy(usage))

    def with_past_use(self, past: Mapping[QuotaOwner, float], now: float) -> "State":
        usage = self.quota_usage.copy()
        usage.set_past_gpus(past, now)
        usage.advance(now, self.policy.queue.half_life)
        return replace(self, quota_usage=usage, queue=self.queue.copy(usage)).with_queue_due()

    def with_telemetry(self, cluster: ClusterState, is_complete: bool) -> "State":
        """Returns the state with a cluster that was built from this state's leases and drains."""
        return replace(
            self,
            _cluster=_LazyCluster(cluster.with_bookings(self.bookings)),
            has_read_telemetry=is_complete,
            telemetry_version=_new_version(),
        )

    def with_telemetry_of(self, other: "State") -> "State":
        """Returns this state's leases and drains on the other's nodes, samples and rules."""
        changed = [
            new or old
            for old, new in self.allocations.leases.changes_since(other.allocations.leases)
            if not (old and new and _is_renewal(old, new))
        ]
        cluster, uncounted = other._cluster.parts
        state = replace(
            self,
            _cluster=_LazyCluster(cluster.with_bookings(self.bookings), uncounted),
            has_read_telemetry=other.has_read_telemetry,
            telemetry_version=other.telemetry_version,
            capacity_version=_new_version(),
            queue_version=_new_version(),
        )
        return state._recounted(filter(None, changed), _differing(self.drains, other.drains))

    def without_settled(self, lease_ids: Set[str]) -> "State":
        """Returns the state without ended leases that no longer affect what is free."""
        allocations = self.allocations.copy()
        allocations.remove(lease_ids & allocations.leases.keys())
        return replace(self, allocations=allocations)

    def with_queue_due(self) -> "State":
        """Returns the state marked so that the queue is scheduled again from its head."""
        return replace(self, queue_version=_new_version())

    def _with_drains_and_bookings(self, changes: Changes) -> "State":
        stored = {
            each: why for each, why in {**self.stored_drains, **changes.drains}.items() if why is not None
        }
        bookings = self.bookings
        if changes.bookings:
            both = {**bookings, **{each.id: each for each in changes.bookings}}
            bookings = {name: each for name, each in both.items() if each.ended_at is None}
        begun = (each for each in bookings.values() if isinstance(each, Maintenance) and each.has_begun)
        drains = {
            DrainTarget("node", each.node): each.reason or "planned maintenance" for each in begun
        } | stored
        cluster, uncounted = self._cluster.parts
        return replace(
            self,
            _cluster=_LazyCluster(cluster.with_bookings(bookings), uncounted),
            stored_drains=stored,
            drains=drains,
            bookings=bookings,
            capacity_version=_new_version(),
        )

    def _recounted(self, leases: Iterable[Lease], drains: Iterable[DrainTarget]) -> "State":
        """Marks the nodes that these leases and drains concern, so that they are counted again."""
        cluster, uncounted = self._cluster.parts
        rows = set[int]().union(*map(cluster.rows_of, leases), *map(cluster.table.rows_drained_by, drains))
        if not rows:
            return self
        return replace(
            self, _cluster=_LazyCluster(cluster, uncounted | rows), capacity_version=_new_version()
        )


def _differing(one: Drains, other: Drains) -> list[DrainTarget]:
    return [] if one is other else [each for each, _ in one.items() ^ other.items()]


def _is_renewal(old: Lease | None, new: Lease) -> bool:
    """Tells whether at most the deadline and the usage summary differ. Neither affects what is free."""
    return old is new or (
        old is not None and replace(old, expires_at=new.expires_at, usage_summary=new.usage_summary) == new
    )


def _may_let_a_job_start(old: Lease | None, new: Lease, now: float) -> bool:
    if new.queued:
        return old is None or old.expires_at <= now  # an overdue job is passed over until it is renewed
    if (
        old
        and old.members
        and (old.gone_by, old.request.preemptible) != (new.gone_by, new.request.preemptible)
    ):
        return True  # a hold may now be planned otherwise
    return not new.live or new.returned != (old.returned if old else ())
