"""Estimates when waiting jobs will start. It promises nothing, and no decision depends on it.

It counts only GPUs. Each is expected to be free at some time, and each job in turn takes the earliest.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from math import ceil, inf
from statistics import median
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.node_table import Positions
from promalloc.cluster.timeline import leaves_after
from promalloc.model.booking import Reservation
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.model.selectors import Mask, Numbers
from promalloc.model.units import MILLI
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.filters import feasible_for
from promalloc.scheduler.job import WorkerGroup
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.holds import leases_of
from promalloc.scheduler.queue.pending import FRONT, NEW_REQUEST, SortKey
from promalloc.scheduler.queue.preemption import leaves_by
from promalloc.scheduler.queue.summary import RequestSummary, summarize
from promalloc.scheduler.quota.costs import QuotaOwner, owners_of, quota_cost, user_of

_MAX_JOBS_PLACED = 100  # the starts of the others follow from the GPU time that is ahead of them
_MAX_WAYS, _MAX_SKIPS, _SCENARIOS = 3, 4, 5
_USABLE = [state.value for state in (GpuState.FREE, GpuState.LEASED, GpuState.SHARED, GpuState.SETTLING)]


class PastRun(NamedTuple):
    request: Request
    seconds: float


class RunTimes:
    """Tells how long a job is likely to run, from how long jobs like it ran."""

    def __init__(self, runs: Iterable[PastRun] = ()) -> None:
        self._seconds: dict[object, list[float]] = defaultdict(list)
        for run in sorted(runs, key=lambda each: each.seconds):
            for kind in _kinds(run.request):
                self._seconds[kind].append(run.seconds)

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def expected(self, request: Request, age: float = 0, quantile: float = 0.5) -> float:
        """Returns the whole length of a job that has run for `age`, or infinity if nothing is known."""
        if request.max_runtime and request.max_runtime > age:
            return request.max_runtime
        for seconds in filter(None, map(self._seconds.get, _kinds(request))):
            if (longer := bisect_right(seconds, age)) < len(seconds):
                return seconds[longer + int(quantile * (len(seconds) - longer))]
        return 2 * age if self._seconds else inf


def _kinds(request: Request) -> Iterator[object]:
    """Yields what a job shares with others, from the closest likeness to none."""
    user = user_of(request)
    if request.job:
        yield user, request.job
    yield from ((user, _gpus_of(request)), user, None)


def _gpus_of(request: Request) -> float:
    if request.total:
        return request.total.gpus / MILLI
    return sum((each.gpus or 0) * each.workers for each in request.groups or [request]) / MILLI


class _Step(NamedTuple):
    """What one job is expected to take, and when."""

    start: float
    ends: tuple[float, float]  # by itself, and if it is preempted
    slots: Positions
    quotas: list[tuple[QuotaOwner, Positions]]


class _Board(NamedTuple):
    """When each GPU is expected to be free."""

    gpus: NDArray[np.float64]  # two rows: if no lease is preempted, and if every one that may be is
    quotas: dict[
        QuotaOwner, Numbers
    ]  # the same for each GPU of a quota; only those that jobs have taken from

    def copy(self) -> "_Board":
        return _Board(self.gpus.copy(), {})


class Forecast:
    """The expected start of every waiting job in one state. Any thread may read it.

    Of many running jobs, some will end early although each is likely to run long. So where their ends are not
    known, several scenarios are drawn, and the median start is taken.
    """

    def __init__(self, admission: Admission, allocations: AllocationIndex, run_times: RunTimes) -> None:
        is_guessed = run_times and any(
            each.live and not each.request.max_runtime for each in allocations.leases.values()
        )
        count = _SCENARIOS if is_guessed else 1
        self._scenarios = [
            _Scenario(admission, allocations, run_times, (at + 0.5) / count) for at in range(count)
        ]

    def start_of(self, lease: Lease) -> float | None:
        return _middle(each.starts.get(lease.id) for each in self._scenarios)

    def start_for(self, request: Request) -> float | None:
        """Returns when a request that does not fit now would start, if it joined the queue."""
        return _middle(each.start_for(request) for each in self._scenarios)


def _middle(starts: Iterable[float | None]) -> float | None:
    return start if (start := median(each or inf for each in starts)) < inf else None


class _Scenario:
    """One way in which the running leases may end. `draw`, from 0 to 1, says which."""

    def __init__(
        self, admission: Admission, allocations: AllocationIndex, run_times: RunTimes, draw: float
    ) -> None:
        self._draw = draw
        self.starts: dict[str, float] = {}  # a job whose start cannot be told is left out
        self._admission, self._allocations, self._run_times = admission, allocations, run_times
        cluster, queue = admission.cluster, admission.queue
        self._cluster, self._table, self._now = cluster, cluster.table, admission.now
        self._grid = self._table.layout.grid(np.arange(len(self._table)))
        self._first_end = np.full(len(self._table), inf)  # of any lease on each node
        self._board, self._booked = self._after_running_leases(), self._bookings()
        self._steps: list[tuple[SortKey, _Step]] = []
        self._tail: list[tuple[SortKey, float]] = []

        board, promised = (
            self._board.copy(),
            [each for each in admission.holders if each.hold and each.hold.is_promise],
        )
        others = (each for each in queue.after(self._table, FRONT) if each[1] not in promised)
        for key, lease in chain(((FRONT, each) for each in promised), islice(others, _MAX_JOBS_PLACED)):
            if step := self._step(board, lease.request):
                self._take(board, step)
                self._steps.append((key, step))
                self.starts[lease.id] = step.start
        self._extend(others, int(np.count_nonzero(self._board.gpus[0] < inf)))

    def start_for(self, request: Request) -> float | None:
        key = self._admission.queue.rank(self._table, request), NEW_REQUEST
        if behind := bisect_right(self._tail, key, key=lambda each: each[0]):
            return start if (start := self._tail[behind - 1][1]) < inf else None
        board = self._board.copy()
        for _, step in (each for each in self._steps if each[0] < key):
            self._take(board, step)
        found = self._step(board, request)
        return found and found.start

    def _after_running_leases(self) -> _Board:
        cluster, now = self._cluster, self._now
        is_usable = np.isin(cluster.gpu_state, _USABLE) & cluster.ready(now)[self._table.row_of_slot]
        gpus = np.tile(np.where(is_usable, now, inf), (2, 1))
        gpus[:, cluster.gpu_state == GpuState.SETTLING] += cluster.handover / 2
        for row, node in enumerate(cluster.nodes):
            checkpoint()
            ends = {held.lease.id: self._ends_of(held.lease) for held in node.allocations if held.lease.live}
            self._first_end[row] = min((end for end, _ in ends.values()), default=inf)
            for slot, gpu in enumerate(node.gpus if ends else (), self._table.slots(row).start):
                for end, preempted in filter(None, (ends.get(held.lease.id) for held in gpu.allocations)):
                    gpus[0, slot], gpus[1, slot] = max(gpus[0, slot], end), max(gpus[1, slot], preempted)
        return _Board(gpus, {})

    def _ends_of(self, lease: Lease) -> tuple[float, float]:
        quantile = (self._draw + crc32(lease.id.encode()) / 2**32) % 1
        soonest = leaves_by(lease, self._cluster, self._now, lease.request.preemptible)
        end = lease.granted_at + self._run_times.expected(
            lease.request, self._now - lease.granted_at, quantile
        )
        end = soonest if lease.notice else end
        return end, min(end, soonest)

    def _bookings(self) -> NDArray[np.float64]:
        """Returns the slots, starts and ends of the times at which GPUs are booked or outside their hours."""
        table, timeline, spans = self._table, self._cluster.timeline, []
        for each in timeline.bookings.values():
            if isinstance(each, Reservation):
                spans += [(slot, each.start, each.end) for slot in timeline.slots_of[each.id]]
            elif (row := table.row_of.get(each.node)) is not None:
                spans += [(slot, each.start, each.end) for slot in np.r_[table.slots(row)]]
        for hours, rows in table.rows_by_hours.items():
            first = hours.window(self._now)
            gaps = [(-inf, first.opens_at)]
            gaps += (
                [(first.closes_at, hours.window(first.closes_at).opens_at)] if first.closes_at < inf else []
            )
            spans += [(slot, *gap) for row in rows for slot in np.r_[table.slots(row)] for gap in gaps]
        return np.array(spans, dtype=np.float64).reshape(-1, 3).T

    def _step(self, board: _Board, asked: Request) -> _Step | None:
        checkpoint()
        if not isinstance(summary := summarize(self._table, asked), RequestSummary):
            return None
        request, settings = summary.resolved, self._table.policy.queue
        lasts = leaves_after(request, settings, request.preemptible)
        quota_free_at, quotas = self._quota_for(board, request, ceil(summary.least.gpus / MILLI))
        quota_free_at = max(quota_free_at, self._gpu_hours_at(summary))
        free_at = self._free_for(board, request, lasts, quota_free_at)
        ways = (way for way in summary.ways if way[0].group.least_gpus <= self._table.most_gpus)
        found = (self._earliest(free_at, [need.group for need in way]) for way in islice(ways, _MAX_WAYS))
        start, slots = min(found, key=lambda each: each[0], default=(inf, np.arange(0)))
        if (start := max(start, quota_free_at)) == inf:
            return None
        end = start + self._run_times.expected(request) * min(1, (request.gpus or MILLI) / MILLI)
        return _Step(start, (end, min(end, start + lasts)), slots, quotas)

    def _gpu_hours_at(self, summary: RequestSummary) -> float:
        """Returns when the job's quotas of GPU-hours let it start."""
        if not self._table.policy.limits_gpu_hours:
            return self._now
        models = self._admission.awaited_model(summary, None)
        excesses = self._admission.excesses(summary.resolved, summary.least, models, None)
        return max((each.resets_at or self._now for each in excesses), default=self._now)

    def _free_for(self, board: _Board, request: Request, lasts: float, not_before: float) -> Numbers:
        """Returns when the job could have each GPU. It skips the bookings that it would run into."""
        free_at: Numbers = board.gpus[int(not request.preemptible)].clip(min=not_before)
        if own := self._cluster.timeline.bookings.get(request.reservation or ""):
            return free_at.clip(min=own.start)
        slots, starts, ends = self._booked[0].astype(np.intp), self._booked[1], self._booked[2]
        for _ in range(_MAX_SKIPS):
            if not (meets := (free_at[slots] < ends) & (free_at[slots] + lasts > starts)).any():
                break
            np.maximum.at(free_at, slots[meets], ends[meets])
        return free_at

    def _earliest(self, free_at: Numbers, groups: list[WorkerGroup]) -> tuple[float, Positions]:
        """Returns when all the groups have their GPUs, and which those are."""
        free_at, start, taken, next_end = free_at.copy(), self._now, [np.arange(0)], inf
        for group in groups:
            nodes, gpus = feasible_for(self._cluster, group, self._now, ignore_usage=True)
            next_end = min(next_end, self._first_end[nodes].min(initial=inf))
            if group.least_gpus:
                at, slots = self._earliest_gpus(np.where(gpus, free_at, inf), nodes, group)
                start, free_at[slots] = max(start, at), inf
                taken.append(slots)
        # The job does not fit now. So if its GPUs are free, it waits for something else that a lease holds.
        return start if start > self._now else float(next_end), np.concatenate(taken)

    def _earliest_gpus(self, free_at: Numbers, nodes: Mask, group: WorkerGroup) -> tuple[float, Positions]:
        (slots, own), count = self._grid, group.least_gpus
        slots, times = slots[:, nodes], np.where(own[:, nodes], free_at[slots[:, nodes]], inf)
        order = times.argsort(axis=0, kind="stable")
        # Each level says when one more worker fits on each node.
        levels = np.take_along_axis(times, order, 0)[
            count - 1 :: count if group.request.colocate else len(times)
        ]
        if levels.size < (
            workers := min(group.members, ceil(_gpus_of(group.request) / count) or group.members)
        ):
            return inf, np.arange(0)
        level, column = np.unravel_index(levels.argsort(axis=None, kind="stable")[:workers], levels.shape)
        chosen = slots[order[level[:, None] * count + np.arange(count), column[:, None]], column[:, None]]
        return float(levels[level[-1], column[-1]]), chosen.ravel()

    def _quota_for(
        self, board: _Board, request: Request, gpus: int
    ) -> tuple[float, list[tuple[QuotaOwner, Positions]]]:
        """Returns when the job's quotas have room for its GPUs, and which of their GPUs it takes."""
        start, taken = self._now, []
        for owner in owners_of(request) if gpus and not request.reservation else ():
            if (
                limit := self._admission.quota_usage.gpu_limit(self._table.policy.quotas, owner, request)
            ) < inf:
                free_at = self._quota(board, owner, min(int(limit // MILLI), len(self._table.gpus)))
                chosen = free_at.argsort()[:gpus]
                start = max(start, float(free_at[chosen].max(initial=-inf)))
                taken.append((owner, chosen))
        return start, taken

    def _quota(self, board: _Board, owner: QuotaOwner, limit: int) -> Numbers:
        if owner not in self._board.quotas:
            leases = [each for each in leases_of(self._allocations, owner) if not each.request.reservation]
            counts = [round(quota_cost(each.members).gpus / MILLI) for each in leases]
            ends = np.repeat([self._ends_of(each)[0] for each in leases], np.array(counts, dtype=np.intp))
            self._board.quotas[owner] = np.sort(np.r_[np.full(limit, self._now), ends])[len(ends) :]
        if owner not in board.quotas:
            board.quotas[owner] = self._board.quotas[owner].copy()
        return board.quotas[owner]

    def _take(self, board: _Board, step: _Step) -> None:
        board.gpus[0, step.slots], board.gpus[1, step.slots] = step.ends
        for owner, chosen in step.quotas:
            self._quota(board, owner, 0)[chosen] = step.ends[0]

    def _extend(self, rest: Iterable[tuple[SortKey, Lease]], gpus: int) -> None:
        """Gives each further job the time that the cluster needs for the GPU time ahead of it."""
        start = median([step.start for _, step in self._steps[-9:]] or [inf])
        for key, lease in rest:
            checkpoint()
            if start < inf:
                self.starts[lease.id] = start
                start += _gpus_of(lease.request) and _gpus_of(lease.request) * self._run_times.expected(
                    lease.request
                ) / max(1, gpus)
            self._tail.append((key, start))
