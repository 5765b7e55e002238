"""Finds the nodes and GPUs that are closed to a job, with the words that explain each closure.

They are closed by the timeline, by their owners, by being kept for other jobs, or by a quota on their model.
"""

from collections.abc import Callable, Hashable, Iterator
from math import inf
from typing import NamedTuple

import numpy as np

from promalloc.cluster.kept_gpus import is_for
from promalloc.cluster.node_table import Counts
from promalloc.cluster.state import Allowance, ClusterState
from promalloc.cluster.timeline import host_amounts, leaves_after, members_by_row
from promalloc.model.booking import Reservation
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources, describe_amount
from promalloc.model.selectors import Mask
from promalloc.model.units import counted, rough_duration
from promalloc.scheduler.job import WorkerGroup
from promalloc.scheduler.quota.costs import MIN_COUNTED_SHARE


class Closure(NamedTuple):
    """One reason why some nodes or GPUs are closed to a job. filters.py makes a filter of it."""

    reason: str
    keeps: Mask
    summary: str
    why: Callable[[int], str]  # for one row
    waiting_helps: bool = True
    on_gpus: bool = False
    when_empty: Mask | None = None  # `keeps` with nothing running, if it would then still close some


def closures(cluster: ClusterState, group: WorkerGroup, now: float) -> Iterator[Closure]:
    """Yields the closures for one group of a job's members."""
    timeline, request = cluster.timeline, group.request
    yield from _by_model_quotas(cluster, group)
    if isinstance(own := timeline.bookings.get(request.reservation or ""), Reservation):
        yield from _outside_reservation(cluster, own, now)  # its max_runtime was cut to fit the rest
    elif not timeline.is_empty:
        until = timeline.must_last_until(request, now, cluster.handover)
        yield from _by_owners(cluster, request)
        yield from _by_hours(cluster, request, now, until)
        yield from _by_bookings(cluster, now, until)
        yield from _by_kept_gpus(cluster, group)


def closure_key(cluster: ClusterState, request: Request) -> Hashable:
    """Returns a key that is equal for requests to which the timeline closes the same things."""
    if cluster.timeline.is_empty:
        return None
    who = (request.user, request.team) if cluster.table.rows_by_owner else None
    lasts = leaves_after(request, cluster.table.policy.queue, request.preemptible)
    may_have = tuple(is_for(kept, request) for kept in cluster.table.rows_by_kept_gpus)
    return lasts, request.preemptible, request.reservation, who, may_have


def gpus_of_one_model(group: WorkerGroup) -> int:
    """Returns the least that a group counts for against the quota on any model that it gets."""
    request = group.request
    one = max(request.gpus or 0, MIN_COUNTED_SHARE) if request.gpu_count else 0
    if request.mix_models:
        return one
    return (
        request.total.gpus
        if request.total and request.total.gpus and not group.is_head
        else one * group.members
    )


def unreserved_amounts(cluster: ClusterState, request: Request, now: float) -> tuple[Counts, Counts]:
    """Returns each node's cores and RAM that are free, and that no reservation needs in the job's time."""
    timeline = cluster.timeline
    if not timeline.reservations:
        return cluster.cpus, cluster.memory
    until = timeline.must_last_until(request, now, 0 if request.reservation else cluster.handover)
    cpus, memory = timeline.reserved_on_hosts(until)
    cpus = (cluster.cpus - (cpus - cluster.cpus_in_reservations).clip(min=0)).clip(min=0)
    memory = (cluster.memory - (memory - cluster.memory_in_reservations).clip(min=0)).clip(min=0)
    for row, kept in _kept_for(cluster, request):
        cpus[row] = min(cluster.cpus[row], cpus[row] + kept.cpus)
        memory[row] = min(cluster.memory[row], memory[row] + kept.memory)
    # The sums above do not count on running jobs leaving before a reservation. A promise may have.
    for row, members in members_by_row(cluster.table, timeline.promised).items():
        kept = host_amounts(members)
        cpus[row] = max(cpus[row], min(cluster.cpus[row], kept.cpus))
        memory[row] = max(memory[row], min(cluster.memory[row], kept.memory))
    return cpus, memory


def _kept_for(cluster: ClusterState, request: Request) -> Iterator[tuple[int, Resources]]:
    """Yields, by row, the cores and RAM of the job's own reservation that no other job is using."""
    if isinstance(own := cluster.timeline.bookings.get(request.reservation or ""), Reservation):
        for row, members in members_by_row(cluster.table, own.members).items():
            held = (each for each in cluster.nodes[row].allocations if each.lease.live)
            in_use = [each.member for each in held if each.lease.request.reservation == own.id]
            used = Resources(
                cpus=sum(each.cpus for each in in_use), memory=sum(each.memory for each in in_use)
            )
            yield row, (host_amounts(members) - used).at_least(NO_RESOURCES)


def _outside_reservation(cluster: ClusterState, own: Reservation, now: float) -> Iterator[Closure]:
    table, outside = cluster.table, f"not part of reservation {own.id}"
    nodes, gpus = ~table.everywhere, np.zeros(len(table.gpus), np.bool_)
    nodes[list(members_by_row(table, own.members))], gpus[cluster.timeline.slots_of[own.id]] = True, True
    yield Closure("not_reserved", nodes, outside, lambda _: f"it is {outside}", waiting_helps=False)
    yield Closure(
        "not_reserved", gpus, f"GPUs that are {outside}", lambda _: f"the others are {outside}", False, True
    )
    if now < own.start:
        begins = f"reservation {own.id} begins in {rough_duration(own.start - now)}"
        yield Closure("reserved", ~table.everywhere, begins, lambda _: begins)


def _by_model_quotas(cluster: ClusterState, group: WorkerGroup) -> Iterator[Closure]:
    for allowance in cluster.allowances:
        if (need := gpus_of_one_model(group)) > allowance.left:
            yield _model_closure(cluster, allowance, waiting_helps=need <= allowance.at_most)


def _model_closure(cluster: ClusterState, allowance: Allowance, waiting_helps: bool) -> Closure:
    left = describe_amount("gpus", int(allowance.left if waiting_helps else allowance.at_most))
    why = f"the quota on {allowance.gpu_model} {'has room for' if waiting_helps else 'is'} {left}"
    keeps = ~cluster.table.gpus_named(allowance.gpu_model)
    return Closure("model_quota", keeps, why, lambda _: why, waiting_helps, on_gpus=True)


def _by_kept_gpus(cluster: ClusterState, group: WorkerGroup) -> Iterator[Closure]:
    table, counts = cluster.table, np.zeros(len(cluster.table), np.int64)
    for kept, rows in table.rows_by_kept_gpus.items() if group.request.gpu_count else ():
        if not is_for(kept, group.request):
            counts[rows] = kept.count
    if not counts.any():
        return

    def why(row: int) -> str:
        kept = table.configs[row].kept_gpus
        assert kept
        tests = " and ".join(f"{each.field} is {each.selector.describe()}" for each in kept.tests or ())
        return f"it keeps {counted(kept.count, 'GPU')} {f'for jobs whose {tests}' if tests else 'free'}"

    is_open, summary = (counts == 0)[table.row_of_slot], "GPUs that are kept for other jobs"
    has_enough = (counts == 0) | (table.gpu_counts - counts >= group.least_gpus)
    yield Closure(
        "kept", has_enough, "too few GPUs beside those that are kept for other jobs", why, waiting_helps=False
    )
    yield Closure(
        "kept", is_open | ~cluster.is_kept, summary, why, True, True, is_open | ~table.kept_when_empty()
    )


def _by_owners(cluster: ClusterState, request: Request) -> Iterator[Closure]:
    table = cluster.table
    if not table.rows_by_owner:
        return
    is_open = table.open_to(request.user.casefold(), (request.team or "").casefold())
    if not request.preemptible or cluster.timeline.window:
        yield Closure(
            "owned",
            is_open,
            "owned by others, so only for preemptible jobs",
            lambda row: f"it belongs to {table.configs[row].owner}, and others' jobs must be preemptible",
            waiting_helps=False,
        )
    else:
        gpus, summary = is_open[table.row_of_slot] | ~cluster.in_foreign_use, "GPUs that their owner is using"
        yield Closure("owned", gpus, summary, lambda _: "its owner is using the others", on_gpus=True)


def _by_hours(cluster: ClusterState, request: Request, now: float, until: float) -> Iterator[Closure]:
    table, timeline = cluster.table, cluster.timeline
    if not table.rows_by_hours:
        return
    lasts = until - (timeline.window[0] if timeline.window else now + timeline.delay)
    longest, ends = np.full(len(table), inf), timeline.hours_end_at(now)
    for hours, rows in table.rows_by_hours.items():
        longest[rows] = hours.longest(now)

    def too_short(row: int) -> str:
        most = rough_duration(longest[row])
        return f"it is available for {most} at a time, so a job must end in that time or be preemptible"

    def closed(row: int) -> str:
        hours = table.configs[row].hours
        assert hours
        if (opens_at := hours.window(now).opens_at) > now:
            return f"its hours begin in {rough_duration(opens_at - now)}"
        return _due("its hours end", ends[row], cluster, now)

    yield Closure("hours", longest >= lasts, "never available for that long", too_short, waiting_helps=False)
    yield Closure("hours", ends >= until, "not available for all of the job's time", closed)


def _by_bookings(cluster: ClusterState, now: float, until: float) -> Iterator[Closure]:
    timeline = cluster.timeline

    def maintenance(row: int) -> str:
        return _due("its maintenance begins", timeline.maintenance_at[row], cluster, now)

    def reserved(row: int) -> str:
        first = timeline.reservations[row][0]
        return _due(f"reservation {first.id} of {first.request.user} begins", first.start, cluster, now)

    when = "in the job's time" if until < inf else "later, and the job has no max_runtime"
    if timeline.maintenance:
        is_clear = timeline.maintenance_at >= until
        yield Closure("maintenance_due", is_clear, f"maintenance {when}", maintenance)
    if timeline.reservations:
        is_clear = timeline.reserved_at >= until
        yield Closure("reserved", is_clear, f"GPUs that are reserved {when}", reserved, on_gpus=True)


def _due(event: str, at: float, cluster: ClusterState, now: float) -> str:
    """Says when something is due, and which jobs can still run before it."""
    if at <= now:
        return event.replace("begins", "has begun").replace("hours end", "hours have ended")
    text, left = f"{event} in {rough_duration(at - now)}", at - now - cluster.handover
    if cluster.timeline.window or left < 1:
        return text
    or_preemptible = ", or a preemptible one," if left > cluster.table.policy.queue.min_runtime else ""
    return f"{text}; a job that ends within {rough_duration(left)}{or_preemptible} may run first"
