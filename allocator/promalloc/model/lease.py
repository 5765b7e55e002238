"""Defines leases and their life cycle. They are stored as JSON, so field names are part of the format.

    queued --its turn, and it fits--> active
    queued --release--> cancelled
    queued --deadline--> expired
    active --deadline, processes seen or unknown--> orphaned --renew--> active
    active | orphaned --deadline, nothing seen--> expired
    active | orphaned --idle or unused for longer than a rule allows--> expired
    active | orphaned --release, or the last member given back--> released

A lease that is preempted stays active with a notice, and then ends in one of these ways.
A lease holds its resources from the commit of its grant until it ends, whatever telemetry shows.
"""

from collections.abc import Iterable
from enum import StrEnum
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from promalloc.model.request import DEFAULT_TTL, Request
from promalloc.model.resources import NO_RESOURCES, Resources

PREEMPTED = "preempted"  # an `end_reason` that programs may test for


class LeaseState(StrEnum):
    QUEUED = "queued"
    ACTIVE = "active"
    ORPHANED = "orphaned"
    RELEASED = "released"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


class GpuGrant(Struct, frozen=True, omit_defaults=True, gc=False):
    """One GPU, or a share of one, that was granted to a member."""

    uuid: str
    index: int | None  # None once its node no longer lists it
    model: str
    share: int  # thousandths
    vram: int
    parent: str | None = None
    foreign_at_grant: int = 0  # bytes in foreign use at the grant, which are never put down to this lease
    beside_foreign_use: bool = False  # a job with no lease was on the GPU at the grant
    # The processes that the lease's own user already had on it, and their memory.
    earlier_processes: int = 0
    earlier_memory: int = 0


class Member(Struct, frozen=True, omit_defaults=True):
    """One worker, or the head, of a granted job, with the resources that it has on its node."""

    id: str
    role: str
    rank: int | None
    node: str
    address: str
    cpus: int = 0  # thousandths
    memory: int = 0
    gpus: tuple[GpuGrant, ...] = ()
    ports: tuple[int, ...] = ()
    foreign_cpus_at_grant: int = 0
    foreign_memory_at_grant: int = 0
    group: str | None = None
    booted_at: float | None = None  # its node's boot time at the grant
    lost: bool = False  # its node has rebooted since
    by_uuid: bool = False  # its GPUs' indices may not be CUDA's, so a job must name them by UUID


class Returned(Struct, frozen=True, omit_defaults=True):
    """A member that was released before the rest of its lease."""

    member: Member
    ended_at: float
    stopped: bool = False


class Hold(Struct, frozen=True, omit_defaults=True):
    """The room and the quota that are kept for a waiting job while the leases in its way end."""

    members: tuple[Member, ...]  # none if it keeps only a quota
    since: float  # when it began, or when the last lease in its way ended
    starts_by: float | None = None  # when the leases in its way that have a known end will have gone
    is_bounded: bool = False  # all of them have one
    blockers: tuple[str, ...] = ()  # their ids
    quota: Resources = NO_RESOURCES
    quota_owner: tuple[str, str] | None = None  # the team or user, if it keeps only a quota
    quota_model: str | None = None  # the GPU model on whose quota it waits, if it does

    @property
    def is_promise(self) -> bool:
        """Tells whether the job has been told that it starts by `starts_by`."""
        return self.is_bounded and bool(self.members)


class Notice(Struct, frozen=True):
    """Tells a preemptible lease to leave."""

    preempt_at: float  # by when its job must have stopped
    reason: str


class ReclaimWarning(Struct, frozen=True, omit_defaults=True):
    """Says that a rule's `reclaim_unused` will take a lease back, unless its GPUs get some load."""

    rule: str
    since: float  # they have had none since then
    reclaim_at: float  # at the earliest
    trial: bool = False  # the rule only reports
    is_due: bool = False  # in a trial: it would have been taken back by now


class Waiting(Struct, frozen=True, omit_defaults=True):
    """A lease's record of its time in the queue."""

    since: float  # when it was queued, or when the preempted lease that it resumes was
    hold: Hold | None = None
    held_for: float = 0  # the seconds that it waited in vain, in the holds that lapsed


class UsageSummary(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a lease used over its life, as far as the scrapes showed it. None means that none did."""

    peak_memory: int | None = None
    peak_vram: int | None = None
    mean_load: float | None = None  # of its whole GPUs
    load_readings: int = 0


class EndCause(StrEnum):
    """Why a holder's job ended, if it did not exit by itself."""

    TIME_LIMIT = "time_limit"
    CANCELLED = "cancelled"
    NODE_LOST = "node_lost"
    LAUNCH_FAILED = "launch_failed"


_END_REASONS = {
    EndCause.TIME_LIMIT: "its job reached its max_runtime",
    EndCause.CANCELLED: "its job was cancelled",
    EndCause.NODE_LOST: "its job was lost with a node, or with the link to one",
    EndCause.LAUNCH_FAILED: "its job could not be started",
}


class Lease(Struct, frozen=True):
    """A job's claim on resources, from when it is queued or granted until it ends."""

    id: str
    state: LeaseState
    request: Request  # with the rules' defaults and caps applied
    members: tuple[Member, ...]  # the first is the leader; empty unless it was granted
    granted_at: float  # until it is granted, when it was queued
    expires_at: float
    ended_at: float | None = None
    stopped: bool = False  # its holder said that the job had ended by `ended_at`
    returned: tuple[Returned, ...] = ()
    idle_since: float | None = None
    idle_seen_at: float | None = None  # a recent sample that still showed it idle
    end_reason: str | None = None
    waiting: Waiting | None = None  # if it ever was queued
    exit_code: int | None = None  # of its job, as its holder reported it
    usage_summary: UsageSummary = UsageSummary()
    notice: Notice | None = None
    outlasted_hold: bool = False  # a hold lapsed while it waited for this lease
    warning: ReclaimWarning | None = None

    @property
    def live(self) -> bool:
        return self.ended_at is None

    @property
    def queued(self) -> bool:
        return self.state is LeaseState.QUEUED

    @property
    def hold(self) -> Hold | None:
        return self.waiting.hold if self.waiting else None

    @property
    def members_ever(self) -> tuple[Member, ...]:
        """Returns the current members and those that were released early."""
        return (*self.members, *(each.member for each in self.returned))

    @property
    def workers(self) -> int:
        """Returns how many workers it was granted or, while it is queued, the fewest that it asks for."""
        granted = sum(member.role == "worker" for member in self.members_ever)
        return granted or sum(group.workers for group in self.request.groups) or self.request.workers

    @property
    def time_limit_at(self) -> float:
        """Returns when its max_runtime ends, or infinity if it has none or is queued."""
        return self.granted_at + (self.request.max_runtime or inf) if self.members else inf

    @property
    def runs_until(self) -> float:
        """Returns when its max_runtime or its notice ends, whichever is first."""
        return min(self.time_limit_at, self.notice.preempt_at) if self.notice else self.time_limit_at

    @property
    def gone_by(self) -> float:
        """Returns when its job must have stopped. Unlike `runs_until`, this includes its grace."""
        limit = self.granted_at + (self.request.max_runtime or inf) + (self.request.grace or 0)
        return min(limit, self.notice.preempt_at) if self.notice else limit

    @property
    def asked_at(self) -> float:
        return self.waiting.since if self.waiting else self.granted_at


def gpu_share_of(members: Iterable[Member]) -> int:
    """Returns the thousandths of GPUs that the members have together."""
    return sum(gpu.share for member in members for gpu in member.gpus)


def nodes_of(members: Iterable[Member]) -> tuple[str, ...]:
    """Returns the names of the members' nodes, each once, in the members' order."""
    return tuple(dict.fromkeys(member.node for member in members))


def queued(lease_id: str, request: Request, since: float, now: float) -> Lease:
    """Returns a new lease that waits in the queue."""
    return renewed(Lease(lease_id, LeaseState.QUEUED, request, (), since, now, waiting=Waiting(since)), now)


def with_hold(lease: Lease, hold: Hold | None) -> Lease:
    assert lease.waiting
    return replace(lease, waiting=replace(lease.waiting, hold=hold))


def started(lease: Lease, request: Request, members: tuple[Member, ...], now: float) -> Lease:
    """Returns the queued lease as an active one with these members."""
    return replace(granted(lease.id, request, members, now), waiting=with_hold(lease, None).waiting)


def granted(lease_id: str, request: Request, members: tuple[Member, ...], now: float) -> Lease:
    """Returns a new active lease. Unless it adopts a running job, it starts out idle."""
    idle = None if request.adopted else now
    lease = Lease(lease_id, LeaseState.ACTIVE, request, members, now, now, idle_since=idle, idle_seen_at=idle)
    return renewed(lease, now)


def renewed(lease: Lease, now: float, ttl: float | None = None) -> Lease:
    """Returns the lease with its deadline one `ttl` from now, but not beyond its max_runtime."""
    if lease.queued:  # it will be placed as it was asked for, so `ttl` sets only this deadline
        return replace(lease, expires_at=now + (ttl or lease.request.ttl or DEFAULT_TTL))
    request = replace(lease.request, ttl=ttl) if ttl else lease.request
    expires_at = min(now + (request.ttl or DEFAULT_TTL), lease.runs_until)
    expires_at = max(expires_at, lease.expires_at) if lease.notice else expires_at
    return replace(lease, state=LeaseState.ACTIVE, request=request, expires_at=expires_at)


def noticed(lease: Lease, now: float, reason: str) -> Lease:
    """Returns the lease with a notice to leave. It needs no renewal in its grace.

    Its deadline never moves back, since a holder who has not yet heard of the notice still counts on that.
    """
    lease = replace(lease, notice=Notice(now + (lease.request.grace or 0), reason))
    expires_at = max(lease.expires_at, lease.runs_until)
    return replace(lease, expires_at=expires_at) if lease.state is LeaseState.ACTIVE else lease


def released(lease: Lease, now: float, stopped: bool) -> Lease:
    """Returns the lease as ended by its holder. `stopped` says that its job is known to have exited."""
    state = LeaseState.CANCELLED if lease.queued else LeaseState.RELEASED
    reason = PREEMPTED if lease.notice else lease.end_reason
    return replace(lease, state=state, ended_at=now, stopped=stopped, end_reason=reason)


def with_outcome(lease: Lease, exit_code: int | None, cause: EndCause | None) -> Lease:
    """Records how the holder says that the job ended. What was recorded first stays."""
    return replace(
        lease,
        exit_code=exit_code if lease.exit_code is None else lease.exit_code,
        end_reason=lease.end_reason or (_END_REASONS[cause] if cause else None),
    )


def without_member(lease: Lease, member_id: str, now: float, stopped: bool) -> Lease:
    """Returns the lease with one member released. Releasing the last one releases the lease.

    Repeating this changes nothing, except that it can record that the member has stopped.
    """
    member = next((each for each in lease.members if each.id == member_id), None)
    if member is None:
        news = (
            replace(each, stopped=True) if stopped and each.member.id == member_id else each
            for each in lease.returned
        )
        return replace(lease, returned=tuple(news))
    if not lease.live:
        return replace(lease, stopped=True) if stopped and len(lease.members) == 1 else lease
    if len(lease.members) == 1:
        return released(lease, now, stopped)
    kept = tuple(each for each in lease.members if each is not member)
    return replace(lease, members=kept, returned=(*lease.returned, Returned(member, now, stopped)))


def expired(lease: Lease, now: float, reason: str | None = None) -> Lease:
    return replace(
        lease, state=LeaseState.EXPIRED, ended_at=now, end_reason=PREEMPTED if lease.notice else reason
    )


def orphaned(lease: Lease) -> Lease:
    return replace(lease, state=LeaseState.ORPHANED)
