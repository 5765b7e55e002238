"""One walk down the queue, in steps short enough that no renewal waits long for the lock."""

import logging
from itertools import islice
from math import inf
from typing import NamedTuple, Self

from msgspec.structs import replace

from promalloc.cluster.node_table import NodeTable
from promalloc.model.lease import Hold, Lease, started, with_hold
from promalloc.model.resources import Resources
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.queue.admission import Admission, hold_ends
from promalloc.scheduler.queue.hold_planner import HoldPlanner
from promalloc.scheduler.queue.pending import FRONT, SortKey, enqueue_key
from promalloc.scheduler.queue.summary import RequestSummary, room_in, summarize
from promalloc.service.ledger import Ledger

log = logging.getLogger(__name__)
_JOBS_PER_STEP = 200
_OUTLINES_PER_STEP = 10
_MAX_PLANS = 32  # shapes that one sweep tries to hold for
# Seconds between two plans for one job. A plan takes several searches, and reads every lease.
_MIN_REST, _REST_PER_LEASE, _MAX_REST = 0.25, 0.001, 2.0


class _Planned(NamedTuple):
    held_for: str | None  # None where nothing can be held
    room_version: int
    rests_until: float


class Memory:
    """What one sweep leaves to the next."""

    def __init__(self) -> None:
        self.table: NodeTable | None = None
        self.outlines: dict[str, RequestSummary | Refusal] = {}
        self.planned: dict[int, _Planned] = {}  # by shape

    def forget(self, lease_id: str) -> None:
        self.outlines.pop(lease_id, None)


class SchedulingPass:
    def __init__(self, ledger: Ledger, memory: Memory) -> None:
        self.openings = ledger.openings
        self.tally_version = ledger.quota_usage.version
        self.done = False
        self.past_the_front = False
        self._ledger, self._memory = ledger, memory
        self._walked = 0
        self._due_at = inf
        self._place = FRONT
        self._failed: set[tuple[int, bool]] = set()  # shapes, and whether they could use the hold
        self._rooms: dict[bool, Resources] = {}
        self._hold_settled = False
        self._unholdable: set[int] = set()
        self._planner: HoldPlanner | None = None

    def is_outdated(self) -> bool:
        return self.openings != self._ledger.openings or self._ledger.clock() >= self._due_at

    def outdate(self) -> None:
        self._due_at = -inf

    @property
    def is_deep(self) -> bool:
        return self._walked >= _JOBS_PER_STEP and not self.done

    def without_the_hold(self) -> Self:
        """The hold belongs to the newest sweep."""
        self._hold_settled = True
        return self

    def step(self, openings: int) -> None:
        """Starts no job if there were more than these `openings`, since one ahead of it may fit by now."""
        with self._ledger.lock:
            admission = self._ledger.admission()
            informed = admission.now <= admission.cluster.informed_until
            found = self._next_job(admission) if informed else None
            self.done |= not informed
        if found is None:
            if self.done and informed and not self._hold_settled:
                self._set_hold(None, None)
            return
        lease, outline, fits = found
        if fits:
            self._start(lease.id, openings)
        elif self._wants_hold(lease, outline, admission):
            self._plan(lease, outline, admission.now)

    def _next_job(self, admission: Admission) -> tuple[Lease, RequestSummary, bool] | None:
        """The next that was worth a search or may get the hold, and whether it fits."""
        table, memory, now = admission.cluster.table, self._memory, admission.now
        if memory.table is not table:
            memory.table, memory.outlines, memory.planned = table, {}, {}
        known, seen = len(memory.outlines), 0
        for place, lease in islice(self._ledger.line.after(table, self._place), _JOBS_PER_STEP):
            self._place, seen = place, seen + 1
            self._walked += 1
            outline = memory.outlines.get(lease.id)
            if outline is None:
                outline = memory.outlines[lease.id] = summarize(table, lease.request)
            # An overdue lease keeps its place through a grace, but its client may be dead.
            if isinstance(outline, RequestSummary) and now < lease.expires_at:
                fits = self._fits(admission, lease, outline, place)
                if fits is not None or self._wants_hold(lease, outline, admission):
                    return lease, outline, bool(fits)
            if len(memory.outlines) >= known + _OUTLINES_PER_STEP:
                return None
        self.past_the_front = True
        if seen < _JOBS_PER_STEP:
            self._finish(admission)
        return None

    def _fits(
        self, admission: Admission, lease: Lease, outline: RequestSummary, place: SortKey
    ) -> bool | None:
        """None where it is plain without a search that it does not."""
        uses_hold = admission.may_use_hold(outline, place)
        if uses_hold not in self._rooms:
            cluster = admission.cluster if uses_hold else admission.cluster_beside_hold
            self._rooms[uses_hold] = room_in(cluster, admission.now)
        if not self._rooms[uses_hold].covers(outline.need) or (outline.shape, uses_hold) in self._failed:
            return None
        if not self._within_quota(lease, outline, admission):
            return None
        outcome = admission.decide(lease.request, place[1], explained=False)
        # A user who holds many ports may be refused where another user's like job would fit.
        if (
            isinstance(outcome, Refusal)
            and outcome.code == "busy"
            and not _is_short_of_ports(admission, lease)
        ):
            self._failed.add((outline.shape, uses_hold))
        return isinstance(outcome, Placement)

    def _start(self, lease_id: str, openings: int) -> None:
        """Decides again under the database's lock, which has the last word on capacity, quota and order."""
        with self._ledger.write() as transaction:
            lease, admission = self._ledger.line.leases.get(lease_id), self._ledger.admission()
            if lease is None or openings != self._ledger.openings:
                return
            outcome = admission.decide(lease.request, enqueue_key(lease), explained=False)
            if isinstance(outcome, Refusal):
                self.outdate()  # another grant came first, so this job may now need the hold
                return
            transaction.change(started(lease, outcome.request, outcome.members, admission.now))
        log.info(
            "Granted %s to %r from the queue, led by %r",
            lease.id,
            lease.request.user,
            outcome.members[0].node,
        )
        self._note_change(hold_changed=lease.hold is not None)

    def _within_quota(self, lease: Lease, outline: RequestSummary, admission: Admission) -> bool:
        return self._ledger.quota_usage.allows(
            admission.cluster.table.policy.quotas, lease.request, outline.least
        )

    def _wants_hold(self, lease: Lease, outline: RequestSummary, admission: Admission) -> bool:
        if self._hold_settled or outline.shape in self._unholdable or len(self._unholdable) >= _MAX_PLANS:
            return False
        hold_for, now = admission.cluster.table.policy.queue.hold_for, admission.now
        return now < hold_ends(lease, hold_for, now) and self._within_quota(lease, outline, admission)

    def _plan(self, lease: Lease, outline: RequestSummary, now: float) -> None:
        def stands(plan: _Planned) -> bool:
            return plan.room_version == room_version or now < plan.rests_until

        room_version, planned = self._ledger.room_version, self._memory.planned
        last = planned.get(outline.shape)
        if last and stands(last) and last.held_for == (lease.id if lease.hold else None):
            hold = lease.hold
            if last.room_version != room_version:
                self._due_at = min(self._due_at, last.rests_until)
        else:
            if self._planner is None:
                with self._ledger.lock:
                    self._planner = HoldPlanner(self._ledger.cluster.copy(), now, self._ledger.packing)
            hold = self._planner.hold_for(lease.request, lease.hold)
            rest = min(_MIN_REST + len(self._ledger.allocations.leases) * _REST_PER_LEASE, _MAX_REST)
            planned = self._memory.planned = {shape: each for shape, each in planned.items() if stands(each)}
            planned[outline.shape] = _Planned(lease.id if hold else None, room_version, now + rest)
        if hold is None:
            self._unholdable.add(outline.shape)
        else:
            self._set_hold(lease.id, hold)

    def _set_hold(self, lease_id: str | None, hold: Hold | None) -> None:
        """There is one hold at most, and the database has it, so every allocator keeps to the same one."""
        self._hold_settled = self.past_the_front = True
        if _is_held(self._ledger.line.holder, lease_id, hold):
            return
        with self._ledger.write() as transaction:
            line, now = self._ledger.line, self._ledger.clock()
            before, lease = line.holder, line.leases.get(lease_id or "")
            if before and before is not lease:
                transaction.change(with_hold(before, None, now))
            if lease and hold:
                since = lease.hold.since if lease.hold else now
                transaction.change(with_hold(lease, Hold(hold.members, since, hold.starts_by), now))
        self._note_change(hold_changed=True)
        if before and before is not lease:
            self.outdate()  # those that it kept back get another look

    def _note_change(self, hold_changed: bool) -> None:
        self._rooms, self._planner = {}, None
        if hold_changed:
            self._failed = {each for each in self._failed if each[1]}

    def _finish(self, admission: Admission) -> None:
        cluster, now, self.done = admission.cluster, admission.now, True
        self._due_at = min(self._due_at, cluster.steady_at[cluster.steady_at > now].min(initial=inf))
        if self._hold_settled and (holder := self._ledger.line.holder):
            self._due_at = min(self._due_at, hold_ends(holder, cluster.table.policy.queue.hold_for, now))


def _is_short_of_ports(admission: Admission, lease: Lease) -> bool:
    own, anybody = (
        admission.cluster.ports_open_to(each) for each in (lease.request, replace(lease.request, user=""))
    )
    return bool((own < anybody).any())


def _is_held(holder: Lease | None, lease_id: str | None, hold: Hold | None) -> bool:
    """Members also record measured use, which moves with every scrape."""

    def essence(each: Hold | None) -> object:
        return each and (each.starts_by, [(one.node, [gpu.uuid for gpu in one.gpus]) for one in each.members])

    return (holder and holder.id) == lease_id and essence(holder.hold if holder else None) == essence(hold)
