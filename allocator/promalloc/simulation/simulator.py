"""Runs the queue's own passes on simulated nodes. Jobs end on time, and leave when they are told to."""

from collections.abc import Callable, Hashable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.hardware import GpuSpec, NodeSpec
from promalloc.model.lease import Hold, Lease, nodes_of, queued, released
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.periods import DAY, Period
from promalloc.model.policy import Policy
from promalloc.model.request import Request
from promalloc.model.snapshot import GpuSample, NodeSample
from promalloc.model.units import GIB, MILLI
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.packing.training import Demand
from promalloc.scheduler.place import place
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.forecast import Forecast, PastRun, RunTimes
from promalloc.scheduler.queue.hold_planner import HoldInputs, plan_hold
from promalloc.scheduler.queue.pending import NEW_REQUEST, enqueue_key
from promalloc.scheduler.queue.preemption import notices_for_timeline
from promalloc.scheduler.queue.summary import RequestSummary, summarize
from promalloc.service.queue.estimates import RUNS_KEPT
from promalloc.service.queue.scheduling_pass import SchedulingPass
from promalloc.service.state import State
from promalloc.simulation.trace import Stretch, TraceJob
from promalloc.store.transaction import Changes

EPOCH = 1_704_067_200.0  # a trace that counts from 0 begins on this Monday, at midnight in UTC
_CORES_PER_GPU, _RAM_PER_GPU, _GPU_MEMORY = 16, 128 * GIB, 80 * GIB
_GIVE_UP_AFTER = 15 * 86400  # with nothing running or coming, a job that has not started by then never will
_MAX_VAIN_STARTS = 100


class Fleet(NamedTuple):
    nodes: int
    gpus_per_node: int = 8


class Simulation:
    """One replay. It also stands in for the allocator's write, so that a pass can change its leases."""

    def __init__(
        self,
        jobs: Sequence[TraceJob],
        fleet: Fleet,
        policy: Policy,
        restart_cost: float,
        estimating: bool = False,
    ) -> None:
        self.runs: list[Stretch] = []
        self.refused: dict[int, str] = {}  # why each of these jobs never ran to its end
        self.cut_short: set[int] = set()  # by their max_runtime
        self.estimates: dict[int, float | None] = {}  # the start that each job was told when it had to wait
        self.after_commit: list[Callable[[], object]] = []
        self._empty = _empty_cluster(fleet, policy)
        self.state = State.empty().with_telemetry(self._empty, is_complete=True)
        self._jobs, self._restart_cost, self._estimating = jobs, restart_cost, estimating
        self._offset = EPOCH if min(job.submit for job in jobs) < EPOCH / 2 else 0
        self._now = -inf
        self._left = [job.duration for job in jobs]
        self._vain_starts: dict[int, int] = {}  # for each preempted job, its starts in a row with no progress
        self._job_of: dict[str, int] = {}
        self._ends: list[tuple[float, str]] = []  # a heap; a notice adds an earlier entry for its lease
        self._past_runs: list[PastRun] = []
        self._demand, self._searches = Demand(), _DirectSearches()

    def run(self, on_progress: Callable[[int], None] = lambda _: None) -> None:
        """Replays every job. `on_progress` gets the number of jobs that have just been dealt with."""
        coming = sorted(range(len(self._jobs)), key=lambda job: (self._jobs[job].submit, job), reverse=True)
        due_at, last_event = inf, -inf
        give_up_after = _GIVE_UP_AFTER + (366 * DAY if self.state.policy.limits_gpu_hours else 0)
        while coming or self._job_of:
            next_submit = self._offset + self._jobs[coming[-1]].submit if coming else inf
            next_event = min(next_submit, self._ends[0][0] if self._ends else inf)
            if next_event == inf and due_at > last_event + give_up_after:
                break
            self._now = max(self._now, min(next_event, due_at))
            last_event = self._now if next_event <= self._now else last_event
            if (
                self.state.policy.limits_gpu_hours
                and self.state.quota_usage.spending.as_of < Period.DAY.start(self._now)
            ):
                self.state = self.state.with_spending(self.state.quota_usage.spending_at(self._now))
            before, arrived = len(self._job_of) + len(coming), []
            while self._ends and self._ends[0][0] <= self._now:
                self._end(heappop(self._ends)[1])
            while coming and self._offset + self._jobs[coming[-1]].submit <= self._now:
                arrived.append(self._submit(coming.pop(), self.state.queue.next_since(self._now)))
            due_at = self._schedule()
            self._note_estimates(arrived)
            on_progress(before - len(self._job_of) - len(coming))
        self.refused |= dict.fromkeys(self._job_of.values(), "it could never start")
        self.runs.sort()

    def change(self, *leases: Lease) -> None:
        for lease in leases:
            before = self.state.lease(lease.id)
            if (
                lease.live
                and lease.members
                and (before is None or before.queued or before.notice != lease.notice)
            ):
                finish = lease.granted_at + self._left[self._job_of[lease.id]]
                heappush(self._ends, (min(finish, lease.runs_until), lease.id))
        self.state = self.state.with_changes(Changes(list(leases), {}), self._now)

    def _submit(self, job: int, since: float) -> str:
        request, name = self._jobs[job].request, f"{job:07}.{len(self.runs)}"
        summary = self._searches.summary_of(self.state, request)
        if refusal := self._searches.lasting_refusal(self._admission(), self._empty, request):
            self.refused[job] = refusal.detail
        elif isinstance(summary, RequestSummary):
            self._job_of[name] = job
            self._demand.note(request)
            self.change(replace(queued(name, summary.request, since, self._now), expires_at=inf))
        return name

    def _end(self, name: str) -> None:
        if (job := self._job_of.pop(name, None)) is None:
            return
        lease, now = self.state.allocations.leases[name], self._now
        nodes = nodes_of(lease.members)
        self.runs.append(Stretch(job, lease.granted_at - self._offset, now - self._offset, nodes))
        is_finished = now >= lease.granted_at + self._left[job]
        self.change(released(lease, now, stopped=True))
        self.state = self.state.without_settled({name})
        if lease.notice and not is_finished and now >= lease.notice.preempt_at:
            self._resume(job, lease)
            return
        self._past_runs.append(PastRun(lease.request, now - lease.granted_at))
        if not is_finished:
            self.cut_short.add(job)

    def _resume(self, job: int, lease: Lease) -> None:
        progress = max(0, self._now - lease.granted_at - self._restart_cost * (job in self._vain_starts))
        self._left[job] += self._restart_cost * (job not in self._vain_starts) - progress
        self._vain_starts[job] = 0 if progress else self._vain_starts.get(job, 0) + 1
        if self._vain_starts[job] < _MAX_VAIN_STARTS:
            self._submit(job, lease.asked_at)
        else:
            self.refused[job] = "it was always preempted before it had made up for its restart cost"

    def _schedule(self) -> float:
        """Runs passes until nothing more can happen now, and returns when the next one is due."""
        if self._demand.is_due():
            self._searches.packing = self._demand.refit(self.state.cluster, self._now)
        due_at = -inf
        while due_at <= self._now:
            told, due_at = notices_for_timeline(self.state.cluster, self._now)
            if told:
                self.change(*told)
            if self.state.queue:
                due_at = min(due_at, self._run_pass())
        self.after_commit.clear()
        return min(due_at, notices_for_timeline(self.state.cluster, self._now)[1])

    def _run_pass(self) -> float:
        current = SchedulingPass(self.state, self._searches)
        state, admission = self.state, self._admission()
        while not current.is_done and current.due_at > self._now:
            if self.state is not state:
                state, admission = self.state, self._admission()
            current.step(self, admission)
        return current.due_at

    def _note_estimates(self, arrived: list[str]) -> None:
        if self._estimating and (waiting := [each for each in arrived if each in self.state.queue.leases]):
            run_times = RunTimes(self._past_runs[-RUNS_KEPT:])
            forecast = Forecast(self._admission(), self.state.allocations, run_times)
            for name in waiting:
                start = forecast.start_of(self.state.queue.leases[name])
                self.estimates[self._job_of[name]] = start and start - self._offset

    def _admission(self) -> Admission:
        state = self.state
        return Admission(state.cluster, state.quota_usage, state.queue, self._now, self._searches.packing)


class _DirectSearches:
    """Makes each search at once, where the allocator would make the slow ones in the background."""

    def __init__(self) -> None:
        self.packing: PackingModel | None = None
        self._summaries: dict[Request, RequestSummary | Refusal] = {}
        self._lasting_refusals: dict[Request, Refusal | None] = {}
        self._plans: dict[Hashable, Hold | None] = {}
        self._planned_for: object = None

    def follow(self, state: State) -> None:
        pass  # the nodes and the rules never change

    def has_summary(self, lease: Lease) -> bool:
        return True

    def summary(self, state: State, lease: Lease) -> RequestSummary | Refusal:
        return self.summary_of(state, lease.request)

    def summary_of(self, state: State, request: Request) -> RequestSummary | Refusal:
        if (found := self._summaries.get(request)) is None:
            found = self._summaries[request] = summarize(state.cluster.table, request)
        return found

    def lasting_refusal(self, admission: Admission, empty: ClusterState, request: Request) -> Refusal | None:
        """Returns the refusal for a request that waiting cannot help."""
        if request not in self._lasting_refusals:
            outcome = place(empty, request, admission.now)
            outcome = admission.within_quota(outcome, NEW_REQUEST)
            is_lasting = isinstance(outcome, Refusal) and outcome.code not in ("busy", "over_quota")
            self._lasting_refusals[request] = outcome if isinstance(outcome, Refusal) and is_lasting else None
        return self._lasting_refusals[request]

    def placement(self, state: State, admission: Admission, lease: Lease) -> Placement | Refusal:
        return admission.decide(lease.request, enqueue_key(lease), explained=False)

    def hold(self, state: State, now: float, lease: Lease, inputs: HoldInputs, case: Hashable) -> Hold | None:
        version = state.capacity_version, None if state.cluster.timeline.is_empty else now
        if version != self._planned_for:
            self._plans, self._planned_for = {}, version
        failure = case, *state.queue.holders
        if inputs.before and (known := self._plans.get(lease.id)):
            return known
        if not inputs.before and failure in self._plans:
            return None
        hold = plan_hold(state.cluster, inputs, now, self.packing)
        self._plans[lease.id if hold else failure] = hold
        return hold


def _empty_cluster(fleet: Fleet, policy: Policy) -> ClusterState:
    specs, statuses, gpus = [], [], fleet.gpus_per_node
    for number in range(1, fleet.nodes + 1):
        name = f"node-{number:0{len(str(fleet.nodes))}}"
        own = tuple(GpuSpec(f"{name}-{at}", at, "GPU", _GPU_MEMORY, _GPU_MEMORY) for at in range(gpus))
        specs.append(NodeSpec(name, cpus=gpus * _CORES_PER_GPU * MILLI, memory=gpus * _RAM_PER_GPU, gpus=own))
        readings = {gpu.uuid: GpuSample(True, 0, 0, 0, 30) for gpu in own}
        sample = NodeSample(0, 0, 0, readings, load=0, disk_free=2**50)
        statuses.append(NodeStatus(NodeState.READY, sample=sample, fresh_until=inf, interval=0.1))
    return ClusterState(NodeTable(specs, policy), statuses, {}, AllocationIndex(), {})
