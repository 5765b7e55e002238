"""Tracks what each team and user holds and has used, and checks it against their quotas.

Names are compared without regard to case.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from math import inf
from typing import NamedTuple

from promalloc.model.lease import Lease, Member
from promalloc.model.policy import QueueSettings, Quota
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources, describe_amount
from promalloc.model.units import MILLI, quoted
from promalloc.scheduler.outcome import Refusal

QuotaOwner = tuple[str, str]  # "team" or "user", and the name
RETRY_AFTER = 15.0
# Even a tiny share keeps others from having that GPU whole, so a quota counts it as at least this.
MIN_COUNTED_SHARE = MILLI // 10


def quota_cost(members: Iterable[Member]) -> Resources:
    """Returns what these members count for against a quota."""
    gpus = cpus = memory = 0
    for member in members:
        for gpu in member.gpus:
            gpus += max(gpu.share, MIN_COUNTED_SHARE)
        cpus += member.cpus
        memory += member.memory
    return Resources(gpus, cpus, memory)


def reservation_cost(members: Sequence[Member]) -> Resources:
    """Returns what a reservation counts for. Even a share keeps its whole GPU for the reservation's jobs."""
    gpus, cost = {gpu.uuid for member in members for gpu in member.gpus}, quota_cost(members)
    return Resources(MILLI * len(gpus), cost.cpus, cost.memory)


def counted_cost(request: Request, cost: Resources) -> Resources:
    """Leaves out the GPUs of a job in a reservation, since the reservation itself counts them."""
    return Resources(0, cost.cpus, cost.memory) if request.reservation else cost


def user_of(request: Request) -> QuotaOwner:
    return "user", request.user.casefold()


def team_of(request: Request) -> QuotaOwner:
    """Returns the team whose quota a request counts against. Requests with no team form one unnamed team."""
    return "team", (request.team or "").casefold()


def owners_of(request: Request) -> tuple[QuotaOwner, QuotaOwner]:
    return user_of(request), team_of(request)


def leaves_memory_uncounted(quotas: tuple[Quota, ...], request: Request) -> bool:
    """Tells whether the request comes under a quota, but under none that limits RAM."""
    limits = _limits(quotas, team_of(request)) | _limits(quotas, user_of(request)) if quotas else {}
    return bool(limits) and "memory" not in limits


class _Limit(NamedTuple):
    amount: int
    borrow: bool  # preemptible leases do not count against it


class QuotaExcess(NamedTuple):
    """One limit that a request would exceed."""

    owner: QuotaOwner
    resource: str
    held: int
    kept: int  # for reservations and waiting jobs
    need: int
    limit: int
    borrow: bool

    @property
    def shortfall(self) -> int:
        return self.held + self.kept + self.need - self.limit

    def refusal(self, request: Request, kept_for: str) -> Refusal:
        """Returns the refusal. It is `denied` if the request alone is too much, as waiting cannot help."""
        kind, name = self.owner[0], getattr(request, self.owner[0])
        who = f"{kind} {quoted(name)}" if name else "the team of all who have no team"
        limit, held, kept, need = (
            describe_amount(self.resource, each) for each in (self.limit, self.held, self.kept, self.need)
        )
        borrow = " A preemptible job may go past that quota." if self.borrow else ""
        if self.need > self.limit:
            detail = f"This asks for {need}, and {who} has a quota of {limit}: ask for less.{borrow}"
            return Refusal("denied", detail)
        taken = f"holds {held}, keeps {kept} for {kept_for}" if self.kept else f"holds {held}"
        detail = f"Not now: {who} has a quota of {limit}, {taken}, and this asks for {need} more.{borrow}"
        return Refusal("over_quota", detail, retry_after=RETRY_AFTER)


class _Holding(NamedTuple):
    """What one team or user holds."""

    total: Resources = NO_RESOURCES
    counted: Resources = NO_RESOURCES  # against a quota
    preemptible: Resources = NO_RESOURCES  # the part of `counted` that a quota with `borrow` leaves out
    in_reservations: Resources = NO_RESOURCES  # the part of `counted` that jobs in reservations hold
    past_gpus: float = 0  # the mean of `total.gpus` until `as_of`, in which older times weigh less
    as_of: float = -inf

    def past_at(self, now: float, half_life: float) -> float:
        weight: float = 0.5 ** (max(0, now - self.as_of) / half_life) if half_life else 0
        return self.past_gpus * weight + self.total.gpus * (1 - weight)


_NOTHING_HELD = _Holding()


class QuotaUsage:
    """What each team and user holds, and has held. `version` rises with every change."""

    def __init__(self) -> None:
        self.version = 0
        # The number of running preemptible leases of each priority. It is replaced, and never changed.
        self._preemptible: Counter[int] = Counter()
        self._held: dict[QuotaOwner, _Holding] = {}
        self._now, self._half_life = -inf, QueueSettings().half_life
        self._limits: tuple[tuple[Quota, ...], Callable[[QuotaOwner], dict[str, _Limit]]] = (
            (),
            partial(_limits, ()),
        )

    def copy(self) -> "QuotaUsage":
        """Returns an independent copy."""
        other = copy(self)
        other._held = self._held.copy()
        return other

    def advance(self, now: float, half_life: float) -> None:
        """Lets past use fade until now. That may reorder the queue, so call it only before a new pass."""
        self._now, self._half_life = now, half_life
        self.version += 1

    def past_gpus(self, now: float) -> dict[QuotaOwner, float]:
        return {owner: each.past_at(now, self._half_life) for owner, each in self._held.items()}

    def set_past_gpus(self, past: Mapping[QuotaOwner, float], now: float) -> None:
        """Replaces everyone's past use. Whoever holds nothing and has used next to nothing is forgotten."""
        holding = {owner for owner, each in self._held.items() if each.total != NO_RESOURCES}
        self._held = {
            owner: self._held.get(owner, _NOTHING_HELD)._replace(past_gpus=past.get(owner, 0), as_of=now)
            for owner in holding.union(owner for owner, gpus in past.items() if gpus > 1e-6)
        }
        self.version += 1

    def follow(self, before: Lease | None, after: Lease, now: float) -> None:
        """Updates the totals for a lease that has changed from `before` to `after`."""
        if before and before.live and after.live and _counts_alike(before, after):
            return
        for lease, sign in ((before, -1), (after, 1)):
            if lease and lease.live and lease.members:
                self._add(lease.request, quota_cost(lease.members) * sign, now)
                if lease.request.preemptible:
                    self._preemptible = self._preemptible + Counter({lease.request.shared_priority: sign})

    def may_preempt(self, request: Request) -> bool:
        """Tells whether any running lease would yield to this request."""
        lowest = min(self._preemptible, default=inf)
        return lowest < (request.shared_priority if request.preemptible else inf)

    def counted_in_reservations(self, owner: QuotaOwner) -> Resources:
        return self._held.get(owner, _NOTHING_HELD).in_reservations

    def gpu_limit(self, quotas: tuple[Quota, ...], owner: QuotaOwner, request: Request) -> float:
        limit = self._limits_of(quotas, owner).get("gpus")
        return inf if limit is None or (limit.borrow and request.preemptible) else limit.amount

    def share(self, quotas: tuple[Quota, ...], owner: QuotaOwner, cluster: Resources) -> float:
        """Returns the largest fraction of any limit that is held. Past GPU time adds to the GPUs.

        A team's limit is its quota, if it has one. Every other limit is the whole cluster.
        """
        if (holding := self._held.get(owner)) is None:
            return 0
        quota = self._limits_of(quotas, owner) if owner[0] == "team" else {}
        limits = {name: each.amount for name, each in quota.items()} or cluster.amounts()
        past = {"gpus": holding.past_at(self._now, self._half_life)}
        used = ((getattr(holding.total, name) + past.get(name, 0), limit) for name, limit in limits.items())
        return max((amount / limit for amount, limit in used if limit), default=0)

    def excesses(
        self,
        quotas: tuple[Quota, ...],
        request: Request,
        wanted: Resources,
        kept: Callable[[QuotaOwner], Resources],
    ) -> list[QuotaExcess]:
        """Returns the limits that the request would exceed beside what is held and `kept`, a user's first."""
        found, wanted = [], counted_cost(request, wanted)
        for owner in owners_of(request):
            if not (limits := self._limits_of(quotas, owner)):
                continue
            holding, aside = self._held.get(owner, _NOTHING_HELD), kept(owner)
            for name, (limit, borrow) in limits.items():
                held = getattr(holding.counted, name) - borrow * getattr(holding.preemptible, name)
                need = 0 if borrow and request.preemptible else getattr(wanted, name)
                if need and held + getattr(aside, name) + need > limit:
                    found.append(QuotaExcess(owner, name, held, getattr(aside, name), need, limit, borrow))
        return found

    def _add(self, request: Request, cost: Resources, now: float) -> None:
        self.version += 1
        counted = counted_cost(request, cost)
        for owner in owners_of(request):
            old = self._held.get(owner, _NOTHING_HELD)
            preemptible = old.preemptible + counted if request.preemptible else old.preemptible
            past = old.past_at(now, self._half_life)
            reserved = old.in_reservations + counted if request.reservation else old.in_reservations
            self._held[owner] = _Holding(
                old.total + cost, old.counted + counted, preemptible, reserved, past, now
            )

    def _limits_of(self, quotas: tuple[Quota, ...], owner: QuotaOwner) -> dict[str, _Limit]:
        known, limits = self._limits  # one attribute, so that threads always see a matching pair
        if quotas is not known:
            limits = lru_cache(maxsize=4096)(partial(_limits, quotas))  # a request can name any user
            self._limits = quotas, limits
        return limits(owner)


def _counts_alike(one: Lease, other: Lease) -> bool:
    return (
        one.members is other.members
        and one.request.preemptible == other.request.preemptible
        and one.request.reservation == other.request.reservation
    )


def _limits(quotas: tuple[Quota, ...], owner: QuotaOwner) -> dict[str, _Limit]:
    """Returns an owner's limits. An exact name beats a glob, and a later glob beats an earlier one."""
    kind, name = owner
    patterns = [(quota.pattern.casefold(), quota) for quota in quotas if quota.kind == kind]
    matching = [quota for pattern, quota in patterns if fnmatchcase(name, pattern)]
    matching += [quota for pattern, quota in patterns if pattern == name]
    return {name: _Limit(limit, quota.borrow) for quota in matching for name, limit in quota.limits.items()}
