"""Runs the cases of `promalloc rules test`. Each has the scheduler decide one request on a stated fleet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.booking import Maintenance
from promalloc.model.hardware import NodeSpec
from promalloc.model.lease import granted, nodes_of
from promalloc.model.node import NodeState, NodeStatus
from promalloc.model.periods import Period
from promalloc.model.policy import Policy
from promalloc.model.request import Request
from promalloc.model.resources import describe_amount
from promalloc.model.selectors import Selector, ValueKind
from promalloc.model.snapshot import GpuSample, NodeSample, Signal
from promalloc.model.units import MILLI, format_duration, quoted
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.hold_planner import HoldInputs, Reach, plan_hold
from promalloc.scheduler.queue.pending import NEW_REQUEST
from promalloc.scheduler.queue.preemption import yields_to
from promalloc.scheduler.queue.summary import RequestSummary, summarize
from promalloc.scheduler.quota.costs import QuotaOwner, owners_of
from promalloc.scheduler.quota.usage import Spending
from promalloc.service.state import State
from promalloc.store.transaction import Changes

RESULTS = ("granted", "preempts", "busy", "over_quota", "denied", "never_fits")


class StatedNode(NamedTuple):
    spec: NodeSpec
    temperature: float
    signals: Mapping[str, float]


class PastHours(NamedTuple):
    """GPU-hours that were granted earlier in the present period."""

    holder: Request
    gpu_model: str
    gpu_hours: float


class Case(NamedTuple):
    name: str
    line: int
    now: float
    request: Request
    expected: Mapping[str, Any]
    running: Sequence[Request] = ()
    used: Sequence[PastHours] = ()
    maintenance: Sequence[Maintenance] = ()


def failures_of(case: Case, fleet: Sequence[StatedNode], policy: Policy) -> list[str]:
    """Returns each way in which the request does not get what it must."""
    state = _starting_state(case, fleet, policy)
    for number, request in enumerate(case.running, start=1):
        if isinstance(placed := _admission(state, case).decide(request), Refusal):
            return [f"running job {number} is itself refused ({placed.code}): {placed.detail}"]
        lease = granted(f"running-{number}", placed.request, placed.members, case.now)
        state = state.with_changes(Changes([lease], {}), case.now)
    outcome = _admission(state, case).decide(case.request)
    result = (
        "granted"
        if isinstance(outcome, Placement)
        else "preempts"
        if _preempts(state, case, outcome)
        else outcome.code
    )
    if result != (wanted := case.expected.get("result", "granted")):
        return [f"expected {wanted}, but got {result}: {_described(outcome)}"]
    if isinstance(outcome, Refusal):
        return list(_refusal_failures(case.expected, outcome))
    return list(_placement_failures(case.expected, outcome))


def _starting_state(case: Case, fleet: Sequence[StatedNode], policy: Policy) -> State:
    fleet, statuses = sorted(fleet, key=lambda each: each.spec.name), []
    for spec, temperature, _ in fleet:
        readings = {gpu.uuid: GpuSample(True, 0, 0, 0, temperature) for gpu in spec.gpus}
        sample = NodeSample(case.now, 0, 0, readings, load=0, disk_free=spec.disk)
        statuses.append(NodeStatus(NodeState.READY, sample=sample, fresh_until=inf))
    signals = {
        name: Signal(
            {each.spec.name: each.signals[name] for each in fleet if name in each.signals},
            default=query.missing,
        )
        for name, query in policy.signals.items()
    }
    cluster = ClusterState(
        NodeTable([each.spec for each in fleet], policy), statuses, signals, AllocationIndex(), {}
    )
    spent: dict[tuple[QuotaOwner, Period], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for holder, gpu_model, hours in case.used:
        for key in ((owner, per) for owner in owners_of(holder) for per in Period):
            spent[key][gpu_model] += hours * 3600 * MILLI
    state = (
        State.empty().with_telemetry(cluster, is_complete=True).with_spending(Spending(case.now, dict(spent)))
    )
    return state.with_changes(Changes([], {}, case.maintenance), case.now)


def _admission(state: State, case: Case) -> Admission:
    return Admission(state.cluster, state.quota_usage, state.queue, case.now)


def _preempts(state: State, case: Case, refusal: Refusal) -> bool:
    """Tells whether the request, if it waited, would have running jobs told to make room for it."""
    summary = summarize(state.cluster.table, case.request)
    if refusal.code != "busy" or not isinstance(summary, RequestSummary):
        return False
    allowances = _admission(state, case).allowances(summary.resolved, NEW_REQUEST)
    hold = plan_hold(
        state.cluster, HoldInputs(summary.request, reach=Reach.NEAR, allowances=allowances), case.now
    )
    blockers = (state.allocations.leases[name].request for name in hold.blockers) if hold else ()
    return any(yields_to(each, summary.resolved) for each in blockers)


def _described(outcome: Placement | Refusal) -> str:
    if isinstance(outcome, Refusal):
        return outcome.detail
    return f"it runs on {', '.join(nodes_of(outcome.members))}"


def _refusal_failures(expected: Mapping[str, Any], refusal: Refusal) -> Iterator[str]:
    rules = {refusal.rule, *(each.rule for each in refusal.reasons)}
    for name in (each for each in expected.get("rule", ()) if each not in rules):
        yield f"expected rule {name} to refuse it, but got: {refusal.detail}"
    if expected.get("message", "").casefold() not in refusal.detail.casefold():
        yield f"expected {quoted(expected['message'])} in the message, but got: {refusal.detail}"


def _placement_failures(expected: Mapping[str, Any], placement: Placement) -> Iterator[str]:
    members, request = placement.members, placement.request
    for key, kind, found in (
        ("nodes", ValueKind.TEXT, [member.node for member in members]),
        (
            "gpu_model",
            ValueKind.MODEL,
            [gpu.model for member in members for gpu in member.gpus] or ["no GPU"],
        ),
    ):
        test = Selector(kind, expected.get(key, ()))
        if others := sorted({each for each in found if not test.accepts(each)}):
            yield f"expected {key} {test.describe()}, but got {', '.join(others)}"
    for name in (each for each in expected.get("rule", ()) if each not in placement.rules):
        yield f"expected rule {name} to apply, but got these: {', '.join(placement.rules) or 'none'}"
    if expected.get("max_runtime", limit := request.max_runtime or inf) != limit:
        wanted, got = (
            format_duration(each) if each < inf else "none" for each in (expected["max_runtime"], limit)
        )
        yield f"expected max_runtime {wanted}, but got {got}"
    if expected.get("preemptible", request.preemptible) != request.preemptible:
        yield f"expected it to be {'not ' * request.preemptible}preemptible"
    if expected.get("priority", request.shared_priority) != request.shared_priority:
        yield f"expected priority {expected['priority']:g}, but got {request.shared_priority}"
    worker = next(member for member in members if member.role == "worker")
    for key in ("cpus", "memory"):
        if expected.get(key, amount := getattr(worker, key)) != amount:
            yield f"expected {describe_amount(key, expected[key])}, but got {describe_amount(key, amount)}"
