"""One pass over the queue: it starts each job that fits, and holds room for the first that does not."""

import logging
import time
from enum import Enum, auto
from functools import partial
from itertools import islice
from math import inf
from typing import Self

from msgspec.structs import replace

from promalloc.model.lease import Hold, Lease, started, with_hold
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import is_quick
from promalloc.scheduler.queue.admission import Admission, hold_ends
from promalloc.scheduler.queue.pending import FRONT, SortKey
from promalloc.scheduler.queue.summary import RequestSummary, Room
from promalloc.service.queue.job_searches import JobSearches, Retry, is_same_hold
from promalloc.service.searches import PendingSearch
from promalloc.service.state import State
from promalloc.service.writer import Write

log = logging.getLogger(__name__)
# A new request waits only for the head of the queue. The head ends after 200 jobs that stay queued, and a
# job that needed a search counts as 10.
_HEAD_LENGTH, _SEARCH_WEIGHT = 200, 10
_SUMMARIES_PER_STEP = 10
_MAX_PLANS = 32  # shapes for which one pass tries to hold room


class _Visit(Enum):
    """How a look at one job ended."""

    CHEAP = auto()
    COSTLY = auto()
    UNFINISHED = auto()


class SchedulingPass:
    """Walks the queue in short steps, so that the writer can serve others in between."""

    def __init__(self, state: State, searches: JobSearches) -> None:
        self.queue_version = state.queue_version
        self.quota_version = state.quota_usage.version
        self.due_at = inf  # when a new pass is due without any event, as when a hold ends
        self.is_done = False
        self.is_past_head = False
        self.awaited: PendingSearch | None = None  # the next step needs its result
        self.skipped: list[PendingSearch] = []  # these took too long, and the pass went on without them
        self._searches = searches
        self._walked = 0
        self._position = FRONT
        # What did not fit: the shape, the user or None for all, and whether it may use the hold.
        self._refused: set[tuple[int, str | None, bool]] = set()
        self._rooms: dict[bool, Room] = {}  # by whether the hold may be used
        self._is_hold_settled = False
        self._unholdable: set[int] = set()

    @property
    def is_deep(self) -> bool:
        return self._walked >= _HEAD_LENGTH and not self.is_done

    def without_the_hold(self) -> Self:
        """Stops this pass from changing the hold, which belongs to the newest pass."""
        self._is_hold_settled = True
        return self

    def step(self, write: Write, admission: Admission) -> None:
        """Goes on until it has made one search or one change, or has passed over many jobs."""
        state, self.awaited = write.state, None
        if admission.now > state.cluster.informed_until:
            self.is_done = True
            return
        self._searches.follow(state)
        seen = summaries = 0
        for key, lease in islice(state.queue.after(state.cluster.table, self._position), _HEAD_LENGTH):
            summaries += not self._searches.has_summary(lease)
            visit = self._visit(write, admission, lease, key)
            if visit is not _Visit.UNFINISHED:
                self._position, seen = key, seen + 1
                if lease.id in write.state.queue.leases:
                    self._walked += 1 if visit is _Visit.CHEAP else _SEARCH_WEIGHT
                self.is_past_head |= self._walked >= _HEAD_LENGTH
            if visit is not _Visit.CHEAP or summaries == _SUMMARIES_PER_STEP:
                return
        if seen < _HEAD_LENGTH:
            self._finish(write, admission)

    def _visit(self, write: Write, admission: Admission, lease: Lease, key: SortKey) -> _Visit:
        state, visit = write.state, _Visit.CHEAP
        summary = self._searches.summary(state, lease)
        # An overdue lease is not started, because its client may be dead.
        if isinstance(summary, Refusal) or admission.now >= lease.expires_at:
            return visit
        uses_hold = admission.may_use_hold(summary, key)
        if self._may_fit(admission, lease, summary, uses_hold) and _is_within_quota(state, lease, summary):
            outcome, visit = self._searches.placement(state, admission, lease), _Visit.COSTLY
            if isinstance(outcome, Placement):
                self._start(write, lease, outcome, admission.now)
                return visit
            if isinstance(outcome, Retry) or (isinstance(outcome, PendingSearch) and self._awaits(outcome)):
                return _Visit.UNFINISHED
            if isinstance(outcome, PendingSearch) or outcome.code == "busy":
                # A user who holds many ports may be refused where the same job of another user would fit.
                is_personal = not is_quick(lease.request) or _is_short_of_ports(admission, lease)
                self._refused.add((summary.shape, lease.request.user if is_personal else None, uses_hold))
        if self._wants_hold(state, lease, summary, admission.now):
            return self._hold_for(write, lease, summary, admission.now)
        return visit

    def _may_fit(self, admission: Admission, lease: Lease, summary: RequestSummary, uses_hold: bool) -> bool:
        """Returns False if it is plain without a search that the job does not fit."""
        if any((summary.shape, user, uses_hold) in self._refused for user in (None, lease.request.user)):
            return False
        if not (uses_hold or self._may_fit(admission, lease, summary, uses_hold=True)):
            return False  # the whole cluster is tested first, because subtracting a large hold is slow
        if uses_hold not in self._rooms:
            cluster = admission.cluster if uses_hold else admission.cluster_beside_hold
            self._rooms[uses_hold] = Room(cluster, admission.now)
        return self._rooms[uses_hold].may_fit(summary)

    def _awaits(self, search: PendingSearch) -> bool:
        """Decides whether to wait for a background search or to go on without it."""
        if time.monotonic() < search.expected_by:
            self.awaited = search
            return True
        self.skipped.append(search)
        return False

    def _start(self, write: Write, lease: Lease, placement: Placement, now: float) -> None:
        write.change(started(lease, placement.request, placement.members, now))
        details = lease.id, lease.request.user, placement.members[0].node
        write.after_commit.append(partial(log.info, "Granted %s to %r from the queue, led by %r", *details))
        self._note_change(hold_changed=lease.hold is not None)

    def _wants_hold(self, state: State, lease: Lease, summary: RequestSummary, now: float) -> bool:
        if self._is_hold_settled or summary.shape in self._unholdable or len(self._unholdable) >= _MAX_PLANS:
            return False
        has_time_left = now < hold_ends(lease, state.policy.queue.hold_for, now)
        return has_time_left and _is_within_quota(state, lease, summary)

    def _hold_for(self, write: Write, lease: Lease, summary: RequestSummary, now: float) -> _Visit:
        hold = self._searches.hold(write.state, now, lease, summary.shape)
        if isinstance(hold, PendingSearch):
            if self._awaits(hold):
                return _Visit.UNFINISHED
            hold = lease.hold
        if hold is None:
            self._unholdable.add(summary.shape)
        else:
            self._set_hold(write, lease, hold, now)
        return _Visit.COSTLY

    def _set_hold(self, write: Write, lease: Lease | None, hold: Hold | None, now: float) -> None:
        """Stores the hold. There is one at most, and every allocator keeps to the one in the database."""
        self._is_hold_settled = True
        holder = write.state.queue.holder
        if holder is lease and is_same_hold(lease.hold if lease else None, hold):
            return
        if holder and holder is not lease:
            write.change(with_hold(holder, None, now))
            self.due_at = -inf  # the jobs that it kept back get another look
        if lease and hold:
            since = lease.hold.since if lease.hold else now
            write.change(with_hold(lease, Hold(hold.members, since, hold.starts_by), now))
        self._note_change(hold_changed=True)

    def _note_change(self, hold_changed: bool) -> None:
        self._rooms = {}
        if hold_changed:
            self._refused = {
                (shape, user, uses_hold) for shape, user, uses_hold in self._refused if uses_hold
            }

    def _finish(self, write: Write, admission: Admission) -> None:
        cluster, now = admission.cluster, admission.now
        self.is_done = self.is_past_head = True
        if not self._is_hold_settled:
            self._set_hold(write, None, None, now)
        self.due_at = min(self.due_at, cluster.steady_at[cluster.steady_at > now].min(initial=inf))
        if holder := write.state.queue.holder:
            self.due_at = min(self.due_at, hold_ends(holder, write.state.policy.queue.hold_for, now))


def _is_within_quota(state: State, lease: Lease, summary: RequestSummary) -> bool:
    return state.quota_usage.allows(state.policy.quotas, lease.request, summary.least)


def _is_short_of_ports(admission: Admission, lease: Lease) -> bool:
    own, anybody = (
        admission.cluster.ports_open_to(each) for each in (lease.request, replace(lease.request, user=""))
    )
    return bool((own < anybody).any())
