"""Finds placements and holds for waiting jobs, without keeping the writer busy for long.

Only a search that is known to be fast runs in the writer. Any other runs in the background, and the writer
picks up its result later. Call everything here from the writer's thread.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.timeline import members_by_row
from promalloc.model.lease import Hold, Lease
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import is_quick
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.hold_planner import HoldInputs, Reach, plan_hold
from promalloc.scheduler.queue.holds import is_same_hold
from promalloc.scheduler.queue.pending import enqueue_key
from promalloc.scheduler.queue.summary import RequestSummary, summarize
from promalloc.scheduler.queue.what_if import beside_holds, held_rows
from promalloc.service.ledger import Ledger
from promalloc.service.queue.protocols import Retry
from promalloc.service.searches import (
    FAST_SEARCH,
    PAUSE_PER_WORK,
    SMALL_JOB,
    BackgroundSearches,
    PendingSearch,
    SearchSlots,
    timed,
)
from promalloc.service.state import State

MAX_WAIT = 0.5  # seconds for which the jobs behind a job wait for its search
_MAX_WAIT_AFTER_CONFLICT = 3.0
_FAST_PLAN = 0.01  # seconds of processor time
# Seconds between two plans for one job. A plan takes several searches, and reads every lease.
_MIN_PLAN_PAUSE, _PLAN_PAUSE_PER_LEASE, _MAX_PLAN_PAUSE = 0.25, 0.001, 2.0
_PLAN_PAUSE_PER_WORK, _NEW_PLAN_PAUSE_PER_WORK = 10, 8
_LONG_QUEUE = 200
_UNDECIDED = Refusal("busy", "The search for it failed.")


@dataclass
class _JobRecord:
    summary: RequestSummary | Refusal
    user: str
    is_fast: bool = False  # as its last search was
    had_conflict: bool = False  # another job took part of the last placement that was found for it
    refusal: Refusal = _UNDECIDED  # from its last background search
    refused_in: int = -1  # the queue version that this refusal is for
    paused_until: float = -inf


class _HoldPlan(NamedTuple):
    hold: Hold | None
    reach: Reach
    version: object  # of the state that it is for
    paused_until: float
    is_fast: bool

    def stands(self, state: State, now: float, inputs: HoldInputs) -> bool:
        """Tells whether this plan is to be used in place of a new one."""
        hold = self.hold
        if hold and hold.is_bounded and now > (hold.starts_by or 0) + state.cluster.handover:
            return False
        is_current = self.version == _version(state, hold)
        if hold and not inputs.before:  # it was not stored, or it has lapsed
            return is_current and self.reach is inputs.reach and not inputs.others
        return is_current or now < self.paused_until


class JobSearches:
    """Remembers what the searches found, from one pass over the queue to the next."""

    def __init__(self, ledger: Ledger, slots: SearchSlots, on_done: Callable[[], None]) -> None:
        self.due_at = inf  # when a search that was put off may be repeated
        self._ledger = ledger
        self._placements = BackgroundSearches(slots, on_done)
        self._holds = BackgroundSearches(slots, on_done)
        self._table: NodeTable | None = None
        self._jobs: dict[str, _JobRecord] = {}
        self._slow_jobs: dict[str, str] = {}  # the user of each job that needs searches in the background
        self._plans: dict[Hashable, _HoldPlan] = {}  # by lease or, where nothing can be held, by case
        self._plan_seconds = 0.0  # that the latest plan took
        self._newly_planned, self._newly_planned_at = "", -inf

    def follow(self, state: State) -> None:
        """Forgets jobs that have left the queue, and everything once the nodes or the rules change."""
        if self._table is not state.cluster.table:
            self._table, self._jobs, self._slow_jobs, self._plans = state.cluster.table, {}, {}, {}
        elif len(self._jobs) > 2 * len(state.queue):
            self._jobs = {each: job for each, job in self._jobs.items() if each in state.queue.leases}
            self._slow_jobs = {each: user for each, user in self._slow_jobs.items() if each in self._jobs}

    def has_summary(self, lease: Lease) -> bool:
        return lease.id in self._jobs

    def summary(self, state: State, lease: Lease) -> RequestSummary | Refusal:
        if lease.id not in self._jobs:
            self._jobs[lease.id] = _JobRecord(
                summarize(state.cluster.table, lease.request), lease.request.user.casefold()
            )
        return self._jobs[lease.id].summary

    def placement(
        self, state: State, admission: Admission, lease: Lease
    ) -> Placement | Refusal | PendingSearch | Retry:
        """Decides whether a waiting job can start in this state. Call `summary` for it first."""
        job, user = self._jobs[lease.id], lease.request.user
        if is_quick(lease.request):
            return _decide(admission, lease)
        if job.is_fast and _is_small(job.summary) and not self._placements.limiter.is_slow(user):
            outcome, seconds = timed(lambda: _decide(admission, lease))
            job.is_fast = seconds < FAST_SEARCH
            self._placements.limiter.note_time(user, seconds)
            return outcome
        if job.refused_in == state.queue_version:
            return job.refusal
        if admission.now < job.paused_until and not lease.hold:
            self.due_at = min(self.due_at, job.paused_until)
            return job.refusal
        return self._search_in_background(state, admission, lease, job)

    def hold(
        self, state: State, now: float, lease: Lease, inputs: HoldInputs, case: Hashable
    ) -> Hold | PendingSearch | None:
        """Returns a plan for a blocked job. Planning is costly, so it may be a little old."""

        def plan() -> tuple[Hold | None, State, Reach]:
            hold = plan_hold(state.cluster, inputs, now, self._ledger.packing)
            if hold and lease.hold and is_same_hold(replace(hold, since=lease.hold.since), lease.hold):
                hold = lease.hold  # so that the writer need not compare their members in each pass
            elif hold and len(hold.members) > SMALL_JOB:
                # This is memoized, and would otherwise keep the writer busy.
                for _ in range(2):  # the second time takes in the nodes that changed during the first
                    cluster = self._ledger.state.cluster
                    beside_holds(cluster, [hold], range(len(cluster.table)))
            return hold, state, inputs.reach

        last = self._plans.get(lease.id) or (None if inputs.before else self._plans.get(case))
        if not (last and last.stands(state, now, inputs)):
            if not (inputs.before or self._may_plan_anew(state, now, lease)):
                return None
            wait = MAX_WAIT if last is None or last.is_fast else 0
            found = self._holds.result(lease.id, lease.request, plan, wait)
            if isinstance(found, PendingSearch):
                return found
            hold, planned_on, reach = found.result or (None, state, inputs.reach)
            pause = min(
                _MIN_PLAN_PAUSE + len(state.allocations.leases) * _PLAN_PAUSE_PER_LEASE, _MAX_PLAN_PAUSE
            )
            # The jobs for which nothing can be held take turns, so that those behind them get one too.
            turns = 1 if hold else 1 + sum(each.hold is None for each in self._plans.values())
            until = now + max(pause, found.seconds * _PLAN_PAUSE_PER_WORK * turns)
            self._plan_seconds = found.seconds
            version = _version(planned_on, hold)
            if hold and hold.is_promise and not _is_still_sure(hold, lease, planned_on, state):
                hold, version = inputs.before or replace(hold, is_bounded=False), None
            last = _HoldPlan(hold, reach, version, until, found.seconds < _FAST_PLAN)
            self._plans = {
                key: each
                for key, each in self._plans.items()
                if now < each.paused_until + 60 and key != lease.id
            }
            self._plans[lease.id if hold else case] = last
        if last.version != _version(state, last.hold):
            self.due_at = min(self.due_at, last.paused_until)
        return last.hold

    def _may_plan_anew(self, state: State, now: float, lease: Lease) -> bool:
        """Spaces out the plans for jobs with no hold, since a long queue often gets a new first job."""
        if len(state.queue) > _LONG_QUEUE and lease.id != self._newly_planned:
            if now < (due_at := self._newly_planned_at + self._plan_seconds * _NEW_PLAN_PAUSE_PER_WORK):
                self.due_at = min(self.due_at, due_at)
                return False
            self._newly_planned, self._newly_planned_at = lease.id, now
        return True

    def _search_in_background(
        self, state: State, admission: Admission, lease: Lease, job: _JobRecord
    ) -> Placement | PendingSearch | Retry:
        def search() -> tuple[Placement | Refusal, int]:
            # The search may have had to wait for its turn, and so a newer state may be out by now.
            newest = max(state, self._ledger.state, key=lambda each: each.capacity_version)
            return _decide(self._ledger.admission(newest), lease), newest.queue_version

        self._slow_jobs[lease.id] = job.user
        wait = _MAX_WAIT_AFTER_CONFLICT if job.had_conflict else MAX_WAIT
        found = self._placements.result(lease.id, lease.request, search, wait, insist=job.had_conflict)
        if isinstance(found, PendingSearch):
            return found
        outcome, version = found.result or (_UNDECIDED, state.queue_version)
        job.is_fast, job.had_conflict = found.seconds < FAST_SEARCH, isinstance(outcome, Placement)
        if job.is_fast:
            del self._slow_jobs[lease.id]
        if isinstance(outcome, Placement):
            return admission.confirm(outcome, enqueue_key(lease)) or Retry()
        job.refusal, job.refused_in = outcome, version
        if not job.is_fast:
            # The user's other slow jobs, and one of every other user's, get a search before this one's next.
            slow = Counter(user for each, user in self._slow_jobs.items() if each in state.queue.leases)
            turns = (1 + PAUSE_PER_WORK) * (slow[job.user] - 1) + len(slow) - 1
            job.paused_until = admission.now + found.seconds * turns
        return Retry()


def _version(state: State, hold: Hold | None) -> object:
    """Returns a value that changes when a plan may. One that found nothing depends on the holds too."""
    return state.capacity_version, None if hold else tuple(state.queue.holders)


def _is_still_sure(hold: Hold, lease: Lease, planned_on: State, state: State) -> bool:
    """Tells whether nothing has come in a plan's way while it was being made."""
    old, new = planned_on.cluster, state.cluster
    if old.table is not new.table or planned_on.bookings is not state.bookings:
        return False
    rows = members_by_row(new.table, hold.members).keys()
    for each in state.queue.holders.values():
        before = planned_on.queue.holders.get(each.id)
        is_news = each.id != lease.id and not (before and before.hold is each.hold)
        if is_news and each.hold and not rows.isdisjoint(held_rows(new.table, each.hold)):
            return False
    for row in (row for row in rows if old.nodes[row] is not new.nodes[row]):
        ends = {held.lease.id: held.lease.gone_by for held in old.nodes[row].allocations}
        staying = (held.lease for held in new.nodes[row].allocations if held.lease.live)
        if any(each.gone_by > max(hold.starts_by or 0, ends.get(each.id, 0)) for each in staying):
            return False
    return True


def _is_small(summary: RequestSummary | Refusal) -> bool:
    if isinstance(summary, Refusal) or summary.request.total:
        return False
    return sum(need.group.members for need in summary.ways[0]) <= SMALL_JOB


def _decide(admission: Admission, lease: Lease) -> Placement | Refusal:
    return admission.decide(lease.request, enqueue_key(lease), explained=False)
