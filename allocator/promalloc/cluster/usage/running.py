"""Tells from telemetry whether a lease's processes are running. None means unknown."""

from promalloc.cluster.attribution import (
    ROOT,
    began_after_grant,
    belongs_to_another,
    gpu_uses,
    host_uses,
    is_holder,
    may_be_holder,
)
from promalloc.cluster.gpu_states import GpuState, job_memory, pairs
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import GpuGrant, Lease, Member
from promalloc.model.node import NodeState
from promalloc.model.snapshot import NodeSample, UntaggedUse
from promalloc.model.units import MILLI

IDLE_CPUS = MILLI // 10
QUIET_NODE_CPUS = MILLI // 2


def fresh_sample(member: Member, cluster: ClusterState, now: float) -> tuple[int, NodeSample] | None:
    """Returns the member's row and its node's sample, or None if the node has no fresh one."""
    for row in sorted(cluster.table.rows_holding(member)):
        status = cluster.statuses[row]
        if status.sample and status.state is NodeState.READY and now <= status.fresh_until:
            return row, status.sample
    return None


def is_attributed(lease: Lease, cluster: ClusterState) -> bool:
    """Tells whether telemetry shows any process that is surely the lease's."""
    return any(
        _has_processes(lease, member, sample)
        for member in lease.members
        for row in cluster.table.rows_holding(member)
        if (sample := cluster.statuses[row].sample)
    )


def is_running(lease: Lease, member: Member, cluster: ClusterState, now: float) -> bool | None:
    """Tells whether a member's job may still be running."""
    found = fresh_sample(member, cluster, now)
    if found is None:
        return None
    row, sample = found
    if _has_processes(lease, member, sample):
        return True
    # A lease's user need not be a login name, so another login's process may be its job.
    on_gpus = uses_its_gpus(lease, member, cluster, row, sample, if_other_login=True)
    return any_of([on_gpus, _has_started_work(lease, sample), has_untagged_work(lease, sample)])


def has_untagged_work(lease: Lease, sample: NodeSample) -> bool | None:
    """Tells whether the lease's user keeps a CPU busy with processes that may be the lease's job.

    Processes that hold a GPU do not count: the GPU tells whose they are.
    """
    if host_uses(lease, sample):
        return False  # its job can be told apart
    candidates = _untagged(lease, sample)
    if ROOT in sample.untagged and _has_started_work(lease, sample):
        candidates.append(sample.untagged[ROOT])  # the user's process may be waiting for a container
    if sum((use.cpus or 0) - use.gpu_job_cpus for use in candidates) >= IDLE_CPUS:
        return True
    if not sample.all_uses_listed:
        return None
    if ROOT in sample.untagged:
        return False  # the exporter sees every user's processes
    seen = sum(use.cpus or 0 for use in sample.uses) + sum(use.cpus or 0 for use in sample.untagged.values())
    return False if sample.cpus_used - seen < QUIET_NODE_CPUS else None


def _has_started_work(lease: Lease, sample: NodeSample) -> bool:
    """Tells whether the lease's user has started an untagged process since the grant."""
    return any(began_after_grant(lease, use.newest_work_age, sample) for use in _untagged(lease, sample))


def _untagged(lease: Lease, sample: NodeSample) -> list[UntaggedUse]:
    """Returns the untagged use that may be the lease's, but for root's, which always has some."""
    return [
        use
        for user, use in sample.untagged.items()
        if (is_holder if user == ROOT else may_be_holder)(lease, user)
    ]


def uses_its_gpus(
    lease: Lease,
    member: Member,
    cluster: ClusterState,
    row: int,
    sample: NodeSample,
    if_other_login: bool | None,
) -> bool | None:
    """Tells whether the member's GPUs are in use. `if_other_login` is the answer for another user's use."""
    if any(gpu_uses(lease, grant, sample) for grant in member.gpus):
        return True
    if sample.taken_at <= lease.granted_at:
        return None
    return any_of([_is_in_use(lease, grant, cluster, row, sample, if_other_login) for grant in member.gpus])


def any_of(answers: list[bool | None]) -> bool | None:
    """Returns the logical OR of answers that may be unknown."""
    return True if True in answers else None if None in answers else False


def _has_processes(lease: Lease, member: Member, sample: NodeSample) -> bool:
    return bool(host_uses(lease, sample) or any(gpu_uses(lease, grant, sample) for grant in member.gpus))


def _is_in_use(
    lease: Lease,
    grant: GpuGrant,
    cluster: ClusterState,
    row: int,
    sample: NodeSample,
    if_other_login: bool | None,
) -> bool | None:
    """Tells whether the GPU shows use that came after the grant and that no other lease accounts for."""
    reading = sample.gpus.get(grant.uuid)
    if reading is None:
        return False if sample.all_gpus_listed else None
    free_gpu = cluster.free_gpu(row, grant.uuid)
    credited = {use for other, held in pairs(free_gpu.allocations) for use in gpu_uses(other, held, sample)}
    answers: list[bool | None] = []
    for use in (use for use in reading.uses if use not in credited):
        is_new = not grant.beside_foreign_use or began_after_grant(lease, use.oldest_age, sample)
        if not belongs_to_another(lease, use):
            answers.append(True if is_new else None)
        elif is_new:
            answers.append(None if use.lease else if_other_login)
    if grant.share == MILLI and (reading.processes or 0) > sum(use.processes for use in reading.uses):
        return True
    if reading.used is None:
        # A withdrawn node's exporter stops reading its GPUs once they have no job.
        is_empty = free_gpu.state is GpuState.FAULTY or reading.processes == 0 or sample.withdrawn is not None
        return any_of([*answers, False if is_empty else None])
    config = cluster.table.configs[row]
    gpu = next(gpu for gpu in config.spec.gpus if gpu.uuid == grant.uuid)
    unlisted = job_memory(gpu, reading) - sum(use.memory or 0 for use in reading.uses)
    others = (
        held
        for other, held in pairs(free_gpu.allocations)
        if other.id != lease.id and not gpu_uses(other, held, sample)
    )
    unexplained = unlisted - sum(held.vram for held in others) - grant.foreign_at_grant
    return any_of([*answers, unexplained >= config.idle_below])
