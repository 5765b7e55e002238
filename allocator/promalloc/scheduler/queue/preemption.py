"""Says who yields to whom, by when a running lease is sure to have gone, and who is due a notice."""

from collections.abc import Iterator, Mapping
from math import inf

import numpy as np

from promalloc.cluster.allocations import Allocation
from promalloc.cluster.state import ClusterState
from promalloc.cluster.timeline import host_amounts, members_by_row
from promalloc.model.booking import Maintenance, Reservation
from promalloc.model.lease import Lease, LeaseState, gpu_share_of, noticed
from promalloc.model.request import MAX_GRACE, Request
from promalloc.model.resources import Resources
from promalloc.model.units import MILLI
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.queue.what_if import free_after

_VICTIM_COST = 2 * MILLI  # added to its GPUs, so that one larger victim is taken before several small ones


def yields_to(running: Request, waiting: Request) -> bool:
    """Tells whether a job gives way to another. This is a strict order, so no two jobs evict each other."""
    if not running.preemptible or running.reservation:
        return False
    return not waiting.preemptible or waiting.shared_priority > running.shared_priority


def is_overdue(lease: Lease, cluster: ClusterState, now: float) -> bool:
    """Tells whether a live lease has stayed beyond its max_runtime or its notice, and its grace."""
    return now > lease.gone_by + cluster.handover


def leaves_by(lease: Lease, cluster: ClusterState, now: float, yields: bool) -> float:
    """Returns the soonest time by which a running lease can be counted on to have gone, or infinity.

    `yields` says that it may be preempted. An orphaned lease has no holder who would hear of that.
    """
    if is_overdue(lease, cluster, now):
        return inf
    if not yields or lease.state is LeaseState.ORPHANED:
        return lease.gone_by
    return min(lease.gone_by, max(now, protected_until(lease, cluster)) + (lease.request.grace or 0))


def protected_until(lease: Lease, cluster: ClusterState) -> float:
    return lease.granted_at + cluster.table.policy.queue.min_runtime


def victim_cost(lease: Lease) -> int:
    return _VICTIM_COST + gpu_share_of(lease.members)


def notice_due_at(lease: Lease, cluster: ClusterState, needed_at: float) -> float:
    """Returns when a lease must be told to leave, to have gone by `needed_at`. Infinity means never."""
    if not (lease.live and lease.request.preemptible) or lease.notice or lease.gone_by <= needed_at:
        return inf
    return max(protected_until(lease, cluster), needed_at - (lease.request.grace or 0))


def notices_for_hold(
    holder: Lease, leases: Mapping[str, Lease], cluster: ClusterState, now: float
) -> tuple[list[Lease], float]:
    """Returns the leases in a hold's way that must be told to leave now, with their notices.

    It also returns when the next notice is due. Nobody is told unless the waiting job is then sure to fit.
    """
    hold, told, next_at = holder.hold, [], inf
    if hold and hold.is_promise and hold.starts_by:
        for lease in filter(None, map(leases.get, hold.blockers)):
            if yields_to(lease.request, holder.request):
                if now >= (due_at := notice_due_at(lease, cluster, hold.starts_by)):
                    told.append(noticed(lease, now, f"the waiting lease {holder.id} needs its room"))
                else:
                    next_at = min(next_at, due_at)
    return told, next_at


def notices_for_timeline(cluster: ClusterState, now: float) -> tuple[list[Lease], float]:
    """Does the same for reservations, maintenance, the nodes' hours, and owners who start work by hand."""
    timeline, table = cluster.timeline, cluster.table
    if timeline.is_empty:
        return [], inf
    needed_at = np.minimum(timeline.maintenance_at, timeline.hours_end_at(now))
    for row, reservations in timeline.reservations.items():
        needed_at[row] = min(needed_at[row], reservations[0].start)
    needed_at[table.is_owned & (table.count(cluster.in_foreign_use) > 0)] = now
    look_at = needed_at - cluster.handover - MAX_GRACE
    told, next_at = {}, float(look_at[look_at > now].min(initial=inf))
    for row in np.flatnonzero(look_at <= now).tolist():
        for lease, leave_by, reason in _must_leave(cluster, row, now):
            if now >= (due_at := notice_due_at(lease, cluster, leave_by)):
                told[lease.id] = noticed(lease, now, reason)
            else:
                next_at = min(next_at, due_at)
    return list(told.values()), next_at


def _must_leave(cluster: ClusterState, row: int, now: float) -> Iterator[tuple[Lease, float, str]]:
    """Yields the preemptible leases on a node that something is going to need, with its time and why."""
    checkpoint()
    node = cluster.table.specs[row].name
    guests = [
        each for each in cluster.nodes[row].allocations if each.lease.live and each.lease.request.preemptible
    ]
    for guest in guests:
        if _disturbs_owner(cluster, row, guest):
            yield guest.lease, now, f"someone has started work by hand on its GPU, and {node} has an owner"
        at, booking = cluster.timeline.needed_at(guest.member, now, guest.lease.request.reservation)
        if isinstance(booking, Reservation):
            yield guest.lease, at - cluster.handover, f"reservation {booking.id} needs its GPU"
        elif at < inf:
            what = (
                "goes into maintenance" if isinstance(booking, Maintenance) else "is outside its hours soon"
            )
            yield guest.lease, at - cluster.handover, f"{node} {what}"
    for reservation in cluster.timeline.reservations.get(row, ()) if guests else ():
        if (leave_by := reservation.start - cluster.handover) - MAX_GRACE <= now:
            for lease in _crowding(cluster, row, reservation, [each.lease for each in guests]):
                yield lease, leave_by, f"reservation {reservation.id} needs its cores or RAM"


def _disturbs_owner(cluster: ClusterState, row: int, guest: Allocation) -> bool:
    sample = cluster.statuses[row].sample
    if not (cluster.table.is_owned[row] and sample and sample.taken_at > guest.lease.granted_at):
        return False
    gpus = (each for each in guest.member.gpus if not each.beside_foreign_use)
    return any(cluster.free_gpu(row, each.uuid).in_foreign_use for each in gpus)


def _crowding(cluster: ClusterState, row: int, reservation: Reservation, guests: list[Lease]) -> list[Lease]:
    """Returns the cheapest guests that must leave a node, so that a reservation has its cores and RAM."""
    timeline, start = cluster.timeline, reservation.start
    sharing = [each for each in timeline.reservations[row] if each.start <= start < each.end]
    need = host_amounts(one for each in sharing for one in members_by_row(cluster.table, each.members)[row])
    slots = {slot for each in sharing for slot in timeline.slots_of[each.id]}
    leaving = {
        held.lease.id
        for held in cluster.nodes[row].allocations
        if held.lease.gone_by <= start
        or held.lease.request.reservation
        or (held.lease.request.preemptible and not slots.isdisjoint(cluster.table.slots_of(held.member)))
    }
    victims = []
    for lease in sorted((each for each in guests if each.id not in leaving), key=victim_cost):
        later = free_after(cluster, row, leaving)
        if Resources(cpus=later.cpus, memory=later.memory).covers(need):
            break
        after = free_after(cluster, row, leaving | {lease.id})
        if later.cpus < min(need.cpus, after.cpus) or later.memory < min(need.memory, after.memory):
            leaving.add(lease.id)
            victims.append(lease)
    return victims
