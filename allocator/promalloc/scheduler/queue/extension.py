"""Decides whether a running lease may have a longer max_runtime."""

from collections.abc import Iterator
from math import inf

from msgspec.structs import replace

from promalloc.cluster.attributes import is_fixed
from promalloc.cluster.kept_gpus import is_for, kept_positions
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Lease, Member
from promalloc.model.policy import Condition
from promalloc.model.resources import Resources
from promalloc.model.units import format_duration
from promalloc.scheduler.job import rules_of_lease
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.pending import NEW_REQUEST
from promalloc.scheduler.queue.preemption import leaves_by, yields_to
from promalloc.scheduler.queue.what_if import held_rows
from promalloc.scheduler.quota.costs import cost_by_model, quota_cost
from promalloc.scheduler.resolve import denial, with_queue_terms


def extended(admission: Admission, lease: Lease, max_runtime: float) -> Lease | Refusal:
    """Returns the lease with this max_runtime, unless a new request could not have had it there."""
    before = lease.request.max_runtime
    if max_runtime == before:
        return lease
    if lease.queued:
        return Refusal("busy", f"Lease {lease.id} is still queued: raise its max_runtime once it is active.")
    if max_runtime < (before or inf):
        limit = f"is {format_duration(before)}" if before else "has no limit"
        return Refusal("denied", f"A max_runtime can only be raised, and that of lease {lease.id} {limit}.")
    if lease.notice:
        return Refusal("denied", f"Lease {lease.id} is being preempted, so it can have no more time.")
    longer = replace(lease, request=replace(lease.request, max_runtime=max_runtime))
    longer = replace(
        longer, request=with_queue_terms(longer.request, rules_of_lease(admission.policy.rules, longer))
    )
    refusal = _broken_rule(admission.cluster, lease, longer) or _on_kept_gpus(
        admission.cluster, lease, longer
    )
    return refusal or _out_of_gpu_hours(admission, longer) or _in_the_way(admission, lease, longer) or longer


def _on_kept_gpus(cluster: ClusterState, lease: Lease, longer: Lease) -> Refusal | None:
    """Refuses to let a job grow out of the jobs for which its GPUs are kept, unless others can be kept."""
    for row in cluster.rows_of(lease):
        kept, node = cluster.table.configs[row].kept_gpus, cluster.nodes[row]
        if kept and not is_for(kept, longer.request):
            own = {
                at
                for at, gpu in enumerate(node.gpus)
                if any(each.lease.id == lease.id for each in gpu.allocations)
            }
            if len(kept_positions(kept, node.gpus, taken=own)) < len(node.kept_gpus):
                name = cluster.table.specs[row].name
                return Refusal(
                    "busy", f"Its GPUs on {name} are kept for shorter jobs, and no others are free there."
                )
    return None


def _out_of_gpu_hours(admission: Admission, longer: Lease) -> Refusal | None:
    members = longer.members
    excesses = admission.excesses(longer.request, quota_cost(members), cost_by_model(members), None)
    return next((each.refusal(longer.request, "") for each in excesses if each.limit.per), None)


def _broken_rule(cluster: ClusterState, lease: Lease, longer: Lease) -> Refusal | None:
    rules = cluster.table.policy.rules
    earlier = list(rules_of_lease(rules, lease))
    for rule in rules_of_lease(rules, longer):
        if rule.deny:
            return denial(rule, longer.request)
        if rule.max_runtime and rule.max_runtime < (longer.request.max_runtime or inf):
            limit = format_duration(rule.max_runtime)
            return Refusal("denied", f"Rule {rule.name} allows a max_runtime of at most {limit}.")
        for condition in () if rule in earlier else rule.require:
            if is_fixed(condition.field) and not all(
                _passes(cluster, each, condition) for each in lease.members
            ):
                needs = f"{condition.field} must be {condition.selector.describe()}"
                detail = (
                    f"For a job that long {needs} (rule {rule.name}), which is not so where this one runs."
                )
                return Refusal("denied", detail)
    return None


def _passes(cluster: ClusterState, member: Member, condition: Condition) -> bool:
    if member.role == "head":
        return True
    if (row := cluster.table.row_of.get(member.node)) is None:
        return False
    column = cluster.column(condition.field)
    passes = column.test(condition.selector)
    if not column.per_gpu:
        return bool(passes[row])
    granted, gpus = {gpu.uuid for gpu in member.gpus}, cluster.table.specs[row].gpus
    on_node = zip(gpus, passes[cluster.table.slots(row)], strict=True)
    return all(passed for gpu, passed in on_node if gpu.uuid in granted)


def _in_the_way(admission: Admission, lease: Lease, longer: Lease) -> Refusal | None:
    """Refuses to move a lease's end past the start of anything that counts on that end."""
    needs = [(at, what) for at, what in _counting_on(admission, lease, longer) if at < longer.gone_by]
    if not needs:
        return None
    at, what = min(needs)
    most = max(lease.request.max_runtime or 0, int(at - lease.granted_at - (lease.request.grace or 0)))
    return Refusal("busy", f"{what}, so its max_runtime can be {format_duration(most)} at most.")


def _counting_on(admission: Admission, lease: Lease, longer: Lease) -> Iterator[tuple[float, str]]:
    """Yields each time by which the lease must have gone, and why."""
    cluster, now, request = admission.cluster, admission.now, longer.request
    timeline, rows = cluster.timeline, list(cluster.rows_of(lease))
    # A lease that can be preempted in time is in nobody's way.
    can_leave_by = leaves_by(longer, cluster, now, yields=request.preemptible)
    for holder in admission.holders:
        if not (hold := holder.hold):
            continue
        if yields_to(request, holder.request) and (
            can_leave_by <= (hold.starts_by or 0) or not hold.is_promise
        ):
            continue
        if lease.gone_by <= (hold.starts_by or 0) and held_rows(cluster.table, hold).keys() & rows:
            yield hold.starts_by or 0, f"The waiting lease {holder.id} is to start on its node"
    if own := timeline.bookings.get(request.reservation or ""):
        yield own.end + (request.grace or 0), f"Reservation {own.id} ends then"
    yield from ((at, why) for at, why in _bookings(cluster, lease, now) if at < can_leave_by)
    yield from _counting_on_its_quota(admission, lease, longer)


def _bookings(cluster: ClusterState, lease: Lease, now: float) -> Iterator[tuple[float, str]]:
    timeline, own = cluster.timeline, lease.request.reservation
    for member in lease.members:
        at, booking = timeline.needed_at(member, now, own)
        yield (
            at - cluster.handover,
            f"{member.node} is {'booked' if booking else 'outside its hours'} after that",
        )
    for row in () if own else cluster.rows_of(lease):
        for reservation in timeline.reservations.get(row, ()):
            cpus, memory = timeline.reserved_on_hosts(reservation.start + 1)
            cpus_left = cluster.cpus[row] + cluster.cpus_in_reservations[row]
            memory_left = cluster.memory[row] + cluster.memory_in_reservations[row]
            if reservation.start >= lease.gone_by and (cpus[row] > cpus_left or memory[row] > memory_left):
                yield (
                    reservation.start - cluster.handover,
                    f"Reservation {reservation.id} needs its cores or RAM",
                )


def _counting_on_its_quota(admission: Admission, lease: Lease, longer: Lease) -> Iterator[tuple[float, str]]:
    # Its own resources are already held, so only the least amount of each is asked for.
    cost = quota_cost(lease.members)
    token = Resources(min(1, cost.gpus), min(1, cost.cpus), min(1, cost.memory))
    rest = replace(longer.request, max_runtime=max(1, longer.runs_until - admission.now))
    for excess in admission.excesses(
        rest, token, dict.fromkeys(cost_by_model(lease.members), 1), NEW_REQUEST
    ):
        if excess.kept and excess.shortfall > 1:
            yield lease.gone_by, "Its quota is kept for a reservation or a waiting lease after that"
