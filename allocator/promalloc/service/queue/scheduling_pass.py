"""One pass over the queue: it starts each job that fits, and brings the holds of the others up to date."""

import logging
import time
from collections.abc import Hashable
from enum import Enum, auto
from functools import partial
from itertools import chain, islice
from math import inf
from typing import Self

from msgspec.structs import replace

from promalloc.model.lease import Lease, started
from promalloc.model.periods import Period
from promalloc.scheduler.closures import closure_key
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import is_quick
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.pending import FRONT, enqueue_key
from promalloc.scheduler.queue.summary import RequestSummary, Room
from promalloc.service.queue.hold_keeper import HoldKeeper
from promalloc.service.queue.protocols import QueueWrite, Retry, Searches
from promalloc.service.searches import PendingSearch
from promalloc.service.state import State

log = logging.getLogger(__name__)
# A new request waits only for the head of the queue. The head ends after 200 jobs that stay queued, and a
# job that needed a search counts as 10.
_HEAD_LENGTH, _SEARCH_WEIGHT = 200, 10
_SUMMARIES_PER_STEP = 10


class _Visit(Enum):
    """How a look at one job ended."""

    CHEAP = auto()
    COSTLY = auto()
    UNFINISHED = auto()


class SchedulingPass:
    """Walks the queue in short steps, so that the writer can serve others in between."""

    def __init__(self, state: State, searches: Searches) -> None:
        self.queue_version = state.queue_version
        self.quota_version = state.quota_usage.version
        self.due_at = inf  # when a new pass is due without any event, as when a hold lapses
        self.is_done = False
        self.is_past_head = False
        self.awaited: PendingSearch | None = None  # the next step needs its result
        self.skipped: list[PendingSearch] = []  # these took too long, and the pass went on without them
        self._searches = searches
        self._keeper: HoldKeeper | None = HoldKeeper(searches, self._awaits)
        self._walked = 0
        self._position = FRONT
        self._visited_holders: set[str] = set()
        self._passed_twins: set[int] = set()
        self._refused: set[Hashable] = set()  # see `_case`
        self._rooms: dict[tuple[str, ...], Room] = {}  # by the holds that are in the way

    @property
    def is_deep(self) -> bool:
        return self._walked >= _HEAD_LENGTH and not self.is_done

    def without_the_holds(self) -> Self:
        """Stops this pass from changing holds, which belong to the newest pass."""
        self._keeper = None
        return self

    def step(self, write: QueueWrite, admission: Admission) -> None:
        """Goes on until it has made one search or one change, or has passed over many jobs."""
        state, self.awaited = write.state, None
        if admission.now > state.cluster.informed_until:
            self.is_done = True
            return
        self._searches.follow(state)
        if self.is_past_head and self._visit_other_holders(write, admission):
            return
        seen = summaries = 0
        ahead = state.queue.after(state.cluster.table, self._position, self._passed_twins)
        for key, lease in islice(ahead, _HEAD_LENGTH):
            summaries += not self._searches.has_summary(lease)
            visit = self._visit(write, admission, lease)
            if visit is not _Visit.UNFINISHED:
                self._position, seen = key, seen + 1
                if lease.id in write.state.queue.leases:
                    self._walked += 1 if visit is _Visit.CHEAP else _SEARCH_WEIGHT
                self.is_past_head |= self._walked >= _HEAD_LENGTH
            if visit is not _Visit.CHEAP or summaries == _SUMMARIES_PER_STEP:
                return
        if seen < _HEAD_LENGTH and not self._visit_other_holders(write, admission):
            cluster, now = admission.cluster, admission.now
            self.is_done = self.is_past_head = True
            steady_at = cluster.steady_at[cluster.steady_at > now].min(initial=inf)
            self.due_at = min(self.due_at, steady_at, cluster.timeline.next_opening(now))
            if admission.policy.limits_gpu_hours:  # every period begins at a midnight
                self.due_at = min(self.due_at, Period.DAY.end(now))

    def _visit_other_holders(self, write: QueueWrite, admission: Admission) -> bool:
        """Visits the jobs with a hold that the walk has not met, so that no hold waits for a long queue.

        Returns whether that has used up this step.
        """
        queue = write.state.queue
        holders = chain(queue.holders.values(), queue.quota_holders.values()) if self._keeper else ()
        unvisited = (each for each in holders if each.id not in self._visited_holders)
        return any(self._visit(write, admission, each) is not _Visit.CHEAP for each in unvisited)

    def _visit(self, write: QueueWrite, admission: Admission, lease: Lease) -> _Visit:
        state, visit = write.state, _Visit.CHEAP
        summary = self._searches.summary(state, lease)
        # An overdue lease is not started, because its client may be dead.
        is_eligible = isinstance(summary, RequestSummary) and admission.now < lease.expires_at
        if isinstance(summary, RequestSummary) and is_eligible:
            visit = self._try_to_start(write, admission, lease, summary)
        if visit is _Visit.UNFINISHED or lease.id not in write.state.queue.leases:
            return visit
        if self._keeper:
            change = self._keeper.update(write, admission, lease, summary if is_eligible else None)
            if change.is_unfinished:
                return _Visit.UNFINISHED
            self.due_at = min(self.due_at, change.due_at)
            if write.state is not state:
                self._note_change(frees_room=change.frees_room)
            visit = _Visit.COSTLY if change.has_planned or write.state is not state else visit
        hold = write.state.queue.leases[lease.id].hold
        if hold:
            self._visited_holders.add(lease.id)
        # If it is preempting others, so may its twins.
        if is_eligible and not (hold and hold.is_promise and state.quota_usage.may_preempt(lease.request)):
            self._passed_twins.add(state.queue.twin_key(lease))
        return visit

    def _try_to_start(
        self, write: QueueWrite, admission: Admission, lease: Lease, summary: RequestSummary
    ) -> _Visit:
        key = enqueue_key(lease)
        if not self._may_fit(admission, lease, summary, ()) or admission.excesses(
            summary.resolved, summary.least, admission.awaited_model(summary, key), key
        ):
            return _Visit.CHEAP
        holders = admission.in_the_way(summary.resolved, key)
        if holders and not self._may_fit(admission, lease, summary, holders):
            return _Visit.CHEAP
        outcome = self._searches.placement(write.state, admission, lease)
        if isinstance(outcome, Placement):
            write.change(started(lease, outcome.request, outcome.members, admission.now))
            details = lease.id, lease.request.user, outcome.members[0].node
            write.after_commit.append(
                partial(log.info, "Granted %s to %r from the queue, led by %r", *details)
            )
            self._note_change(frees_room=lease.hold is not None)
        elif isinstance(outcome, Retry) or (isinstance(outcome, PendingSearch) and self._awaits(outcome)):
            return _Visit.UNFINISHED
        elif not isinstance(outcome, Refusal) or outcome.code == "busy":
            # A user who holds many ports may be refused where the same job of another user would fit.
            is_personal = not is_quick(lease.request) or _is_short_of_ports(admission, lease)
            self._refused.add(
                _case(admission, lease, summary, holders, lease.request.user if is_personal else None)
            )
        return _Visit.COSTLY

    def _may_fit(
        self, admission: Admission, lease: Lease, summary: RequestSummary, holders: tuple[Lease, ...]
    ) -> bool:
        """Returns False if it is plain without a search that the job does not fit beside these holds."""
        users = (None, lease.request.user) if self._refused else ()
        if any(_case(admission, lease, summary, holders, user) in self._refused for user in users):
            return False
        if (ids := tuple(each.id for each in holders)) not in self._rooms:
            self._rooms[ids] = Room(admission.cluster_beside(holders), admission.now)
        return self._rooms[ids].may_fit(summary)

    def _awaits(self, search: PendingSearch) -> bool:
        """Decides whether to wait for a background search or to go on without it."""
        if time.monotonic() < search.expected_by:
            self.awaited = search
            return True
        self.skipped.append(search)
        return False

    def _note_change(self, frees_room: bool) -> None:
        self._rooms = {}
        if frees_room and self._walked:
            self.due_at = -inf  # the jobs that a hold kept back get another look
        if frees_room:
            self._refused = set()


def _case(
    admission: Admission, lease: Lease, summary: RequestSummary, holders: tuple[Lease, ...], user: str | None
) -> Hashable:
    """Returns a key that is equal for jobs that either all fit or all do not. A `user` of None is anybody."""
    closed = closure_key(admission.cluster, summary.resolved)
    allowances = admission.allowances(summary.resolved, enqueue_key(lease))
    return summary.shape, user, closed, allowances, *(each.id for each in holders)


def _is_short_of_ports(admission: Admission, lease: Lease) -> bool:
    own, anybody = (
        admission.cluster.ports_open_to(each) for each in (lease.request, replace(lease.request, user=""))
    )
    return bool((own < anybody).any())
