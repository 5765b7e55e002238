"""Places reservations on what is sure to be free at their time, and notices when one has to move."""

from collections.abc import Iterable
from dataclasses import replace as replace_field
from math import inf

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.allocations import AllocationIndex
from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.state import ClusterState
from promalloc.cluster.timeline import leaves_after, members_by_row, rises
from promalloc.model.booking import Reservation, reservations_in
from promalloc.model.lease import Lease, Member
from promalloc.model.node import NodeState
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources, describe_amount
from promalloc.model.units import MILLI, format_duration
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import Proposal, place, recheck
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.holds import held_quota, leases_of
from promalloc.scheduler.queue.preemption import leaves_by
from promalloc.scheduler.queue.what_if import beside_holds, free_after
from promalloc.scheduler.quota.costs import (
    QuotaOwner,
    describe_owner,
    lease_cost,
    owners_of,
    reservation_cost,
    reserved_by_model,
    reserved_gpu_time,
)

UNUSED_FOR = 1800.0  # after which a reservation that has begun is given up
_FIRST_LOOK = 64  # nodes
_WATCH_FOREIGN_USE_FOR = 1800.0  # before the start; earlier, a hand-started job may well end in time
_BROKEN = (GpuState.FAULTY, GpuState.UNKNOWN, GpuState.UNAVAILABLE, GpuState.SPLIT, GpuState.DRAINED)


def place_reservation(admission: Admission, wanted: Reservation) -> Placement | Refusal:
    """Returns where a new reservation can be, or where an existing one can move to."""
    cluster, now = admission.cluster, admission.now
    request = replace(wanted.request, max_runtime=wanted.duration)
    rows = [row for row in np.flatnonzero(cluster.ready(now)).tolist() if _leaving(admission, wanted, row)]
    count = _FIRST_LOOK
    while True:
        is_last = count >= len(rows)
        outcome = place(
            _at_its_time(admission, wanted, rows[:count]), request, now, is_last, admission.packing
        )
        if isinstance(outcome, Placement):
            return replace_field(outcome, request=wanted.request)
        if is_last:
            break
        count *= 4
    if outcome.code != "busy":
        return outcome
    why = outcome.detail.removeprefix("Not now: ")
    detail = (
        f"Not at that time: {why} A running lease counts as gone only if it is sure to have left by then."
    )
    return replace(outcome, detail=detail, retry_after=None)


def confirm_reservation(
    admission: Admission, wanted: Reservation, placement: Placement
) -> Reservation | None:
    """Returns the reservation with a placement from an earlier state, unless that no longer fits."""
    if not isinstance(placement, Proposal) or placement.table is not admission.cluster.table:
        return None
    rows = {each.row for each in placement.result.assignments}
    confirmed = recheck(_at_its_time(admission, wanted, rows), placement, admission.now)
    return replace(wanted, members=confirmed.members, problem=None) if confirmed else None


def too_far_ahead(admission: Admission, wanted: Reservation) -> Refusal | None:
    limit = admission.policy.reservations.max_ahead
    if wanted.by_admin or wanted.start <= admission.now + limit:
        return None
    return Refusal("denied", f"A reservation may begin at most {format_duration(limit)} from now.")


def over_limit(admission: Admission, allocations: AllocationIndex, placed: Reservation) -> Refusal | None:
    """Refuses a reservation that is beyond a quota, or beyond what users may reserve together."""
    reservations = reservations_in(admission.cluster.timeline.bookings)
    others = [each for each in reservations if each.overlaps(placed.start, placed.end)]
    cost = reservation_cost(placed.members)
    return _over_quota(admission, allocations, placed, others) or (
        None
        if placed.by_admin
        else _over_share(admission, cost, [each for each in others if not each.by_admin])
    )


def problem_of(reservation: Reservation, cluster: ClusterState, states: np.ndarray, now: float) -> str | None:
    """Says why a reservation cannot be kept where it is. `states` has each node's state."""
    checkpoint()
    for member in reservation.members:
        if (row := cluster.table.row_of.get(member.node)) is None:
            return f"{member.node} is no longer in the cluster"
        planned = cluster.timeline.maintenance.get(member.node, ())
        if any(each.overlaps(reservation.start, reservation.end) for each in planned):
            return f"{member.node} has maintenance in that time"
        if (state := NodeState(states[row])) is not NodeState.READY and not any(
            each.has_begun for each in planned
        ):
            return f"{member.node} is {state}"
        if problem := _gpu_problem(reservation, member, cluster, row, now):
            return problem
    return None


def last_use(reservation: Reservation, cluster: ClusterState, now: float) -> float:
    """Returns when a reservation last had a job, as far as that is known. Its user's own work counts too."""
    moments = [reservation.start, reservation.used_until]
    for row, members in members_by_row(cluster.table, reservation.members).items():
        leases = (held.lease for held in cluster.nodes[row].allocations)
        moments += [each.ended_at or now for each in leases if each.request.reservation == reservation.id]
        uuids = (gpu.uuid for member in members for gpu in member.gpus)
        moments += [now for uuid in uuids if _is_used_by_its_user(reservation, cluster, row, uuid)]
    return max(moments)


def _leaving(admission: Admission, wanted: Reservation, row: int) -> set[str]:
    cluster, now = admission.cluster, admission.now
    leases = (held.lease for held in cluster.nodes[row].allocations)
    return {each.id for each in leases if _makes_way(each, wanted, cluster, now, cluster.handover)}


def _makes_way(
    lease: Lease, reservation: Reservation, cluster: ClusterState, now: float, margin: float
) -> bool:
    gone_by = leaves_by(lease, cluster, now, lease.request.preemptible) if lease.live else now
    return lease.request.reservation == reservation.id or gone_by + margin <= reservation.start


def _at_its_time(admission: Admission, wanted: Reservation, rows: Iterable[int]) -> ClusterState:
    """Returns the cluster as the reservation will find it, if only the leases on these rows have left."""
    cluster = admission.cluster
    later = cluster.with_free(
        {row: free_after(cluster, row, _leaving(admission, wanted, row)) for row in rows}
    )
    holds = [each.hold for each in admission.holders if each.hold and _may_run_into(admission, each, wanted)]
    timeline = cluster.timeline.during(max(wanted.start, admission.now), wanted.end, without=wanted.id)
    # What is held now may have ended by then, so only a quota that is too small closes a model.
    allowances = admission.allowances(replace(wanted.request, preemptible=False), None)
    later = later.with_allowances(tuple(each._replace(left=each.at_most) for each in allowances))
    return beside_holds(later, holds, range(len(cluster.table))).with_timeline(timeline)


def _may_run_into(admission: Admission, holder: Lease, wanted: Reservation) -> bool:
    hold, lasts = holder.hold, leaves_after(holder.request, admission.policy.queue, yields=False)
    starts_by = hold.starts_by if hold and hold.is_promise and hold.starts_by else inf
    return starts_by + lasts + 2 * admission.cluster.handover > wanted.start


def _most_at_once(
    reservations: Iterable[Reservation], start: float, gpu_model: str | None = None
) -> Resources:
    spans = (
        (max(each.start, start), each.end, reservation_cost(each.members, gpu_model)) for each in reservations
    )
    return sum((by for _, by in rises(spans)), NO_RESOURCES)


def _over_quota(
    admission: Admission, allocations: AllocationIndex, placed: Reservation, others: list[Reservation]
) -> Refusal | None:
    def ending(owner: QuotaOwner, gpu_model: str | None) -> Resources:
        own = (each for each in leases_of(allocations, owner) if not each.request.preemptible)
        gone = (each for each in own if each.gone_by <= placed.start)
        return sum((lease_cost(each.request, each.members, gpu_model) for each in gone), NO_RESOURCES)

    def kept(owner: QuotaOwner, gpu_model: str | None) -> Resources:
        waiting = (each for each in admission.holders if owner in owners_of(each.request))
        holds = (each.hold for each in waiting if each.hold and _may_run_into(admission, each, placed))
        own = (each for each in others if owner in owners_of(each.request))
        reserved = _most_at_once(own, placed.start, gpu_model)
        return sum((held_quota(each, gpu_model) for each in holds), reserved) - ending(owner, gpu_model)

    quotas, request = admission.policy.quotas, replace(placed.request, preemptible=False)
    cost, models = reservation_cost(placed.members), reserved_by_model(placed.members)
    for excess in admission.quota_usage.excesses(quotas, request, cost, models, kept, admission.now):
        limit = excess.limit._replace(borrow=False)
        if limit.per and not excess.is_lasting:
            continue  # `_over_budget` judges it by the reservation's own periods
        gone = getattr(ending(excess.owner, limit.gpu_model), limit.resource, 0)
        then = excess._replace(limit=limit, held=excess.held - gone, kept=excess.kept + gone)
        refusal = then.refusal(request, "other reservations or waiting jobs")
        return replace(
            refusal, detail=refusal.detail.replace("Not now", "Not at that time"), retry_after=None
        )
    return _over_budget(admission, placed, request)


def _over_budget(admission: Admission, placed: Reservation, request: Request) -> Refusal | None:
    """Refuses a new reservation that would exceed a quota of GPU-hours.

    This is checked at the booking, since the reservation's jobs start whatever has been spent by then.
    """
    bookings, now = admission.cluster.timeline.bookings, admission.now
    if placed.id in bookings:
        return None
    found = admission.quota_usage.standings(admission.policy.quotas, request, lambda *_: NO_RESOURCES, now)
    for standing in found:
        limit, start = standing.limit, placed.start
        if not limit.per:
            continue
        own = [each for each in reservations_in(bookings) if standing.owner in owners_of(each.request)]
        while start < placed.end:
            first, start = max(now, limit.per.start(start)), limit.per.end(start)
            need = reserved_gpu_time([placed], first, start, limit.gpu_model)
            taken = reserved_gpu_time(own, first, start, limit.gpu_model) + (
                standing.held if first == now else 0
            )
            if need and taken + need > limit.amount:
                who = describe_owner(standing.owner, request)
                quota = f"{who} has a quota of {limit.describe(limit.amount)} a {limit.per}"
                use = f"this needs {limit.describe(need)} in {limit.per.name_at(first)}"
                if need > limit.amount:
                    return Refusal("denied", f"Too much: {quota}, and {use}. Ask for less.")
                return Refusal(
                    "over_quota",
                    f"Not at that time: {quota}, has used or reserved {limit.describe(taken)}, and {use}.",
                )
    return None


def _over_share(admission: Admission, cost: Resources, others: list[Reservation]) -> Refusal | None:
    table, share = admission.cluster.table, admission.policy.reservations.max_share
    if not share:
        return Refusal("denied", "Only an admin may make a reservation here.")
    one_node = Resources(table.most_gpus * MILLI, int(table.cpus.max()), int(table.memory.max()))
    reserved = _most_at_once(others, 0)
    for name, need in cost.amounts().items():
        limit = max(getattr(one_node, name), int(share * getattr(table.installed, name)))
        if (taken := getattr(reserved, name)) + need > limit:
            most, has = (describe_amount(name, each, exact=False) for each in (limit, taken))
            if need > limit:
                return Refusal("denied", f"Users may reserve {most} in all: ask for less, or ask an admin.")
            return Refusal(
                "over_quota", f"Users may reserve {most} in all, and at that time have reserved {has}."
            )
    return None


def _gpu_problem(
    reservation: Reservation, member: Member, cluster: ClusterState, row: int, now: float
) -> str | None:
    is_near = now >= reservation.start - _WATCH_FOREIGN_USE_FOR
    for gpu in member.gpus:
        free_gpu, name = cluster.free_gpu(row, gpu.uuid), f"GPU {gpu.index} of {member.node}"
        if free_gpu.state in _BROKEN or gpu.uuid in cluster.gpu_drains:
            return f"{name} is {free_gpu.state if free_gpu.state in _BROKEN else GpuState.DRAINED}"
        if not is_near:
            continue
        if free_gpu.state is GpuState.FOREIGN and not _is_used_by_its_user(
            reservation, cluster, row, gpu.uuid
        ):
            return f"{name} has a job that was started by hand"
        for lease in (each.lease for each in free_gpu.allocations if each.lease.live and gpu.share == MILLI):
            if not _makes_way(lease, reservation, cluster, now, -cluster.handover):
                return f"lease {lease.id} is not leaving {name} in time"
    return None


def _is_used_by_its_user(reservation: Reservation, cluster: ClusterState, row: int, uuid: str) -> bool:
    user = reservation.request.user.casefold()
    return any(not use.lease and use.user.casefold() == user for use in cluster.reading(row, uuid).uses)
