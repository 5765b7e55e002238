"""Decides whether a running lease may have a longer max_runtime."""

from math import inf

from msgspec.structs import replace

from promalloc.cluster.attributes import is_fixed
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Lease, Member
from promalloc.model.policy import Condition
from promalloc.model.units import format_duration
from promalloc.scheduler.job import rules_of_lease
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.resolve import denial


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
    longer = replace(lease, request=replace(lease.request, max_runtime=max_runtime))
    return _broken_rule(admission.cluster, lease, longer) or _delayed_job(admission, lease, longer) or longer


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


def _delayed_job(admission: Admission, lease: Lease, longer: Lease) -> Refusal | None:
    """Refuses to move a lease's end past the start of a waiting job that counts on that end."""
    holder = admission.holder
    if not (holder and holder.hold and (starts_by := holder.hold.starts_by)):
        return None
    shares_a_node = {each.node for each in holder.hold.members} & {each.node for each in lease.members}
    if not (shares_a_node and lease.runs_until <= starts_by < longer.runs_until):
        return None
    limit = format_duration(int(starts_by - lease.granted_at))
    detail = (
        f"The waiting lease {holder.id} is to start on its node, so its max_runtime can be {limit} at most."
    )
    return Refusal("busy", detail)
