"""Finds the limits that apply to a team or a user, and words the refusal for going beyond one."""

from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import NamedTuple

from promalloc.model.lease import Lease
from promalloc.model.periods import Period
from promalloc.model.policy import Quota
from promalloc.model.request import Request
from promalloc.model.resources import describe_amount
from promalloc.model.units import MILLI, counted
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.quota.costs import (
    NAME_SEPARATOR,
    TEAM_MEMBER,
    QuotaOwner,
    describe_owner,
    lease_cost,
    owners_of,
)

GPU_HOURS = "gpu_hours"
RETRY_AFTER = 15.0


class Limit(NamedTuple):
    resource: str  # a field of Resources, or GPU_HOURS
    amount: float  # in the units of Resources; GPU time is in thousandths of GPUs times seconds
    borrow: bool  # preemptible jobs may go beyond it
    gpu_model: str | None = None
    per: Period | None = None

    def binds(self, request: Request) -> bool:
        return not (self.borrow and request.preemptible)

    def describe(self, amount: float) -> str:
        """Returns an amount of what this limits in words, such as "8 GPUs of the model H100"."""
        if self.per:
            words = counted(round(amount / MILLI / 3600, 3), "GPU-hour")
        else:
            words = describe_amount(self.resource, int(amount))
        return f"{words} of the model {self.gpu_model}" if self.gpu_model else words


class QuotaExcess(NamedTuple):
    """One limit that a request would exceed."""

    owner: QuotaOwner
    limit: Limit
    held: float  # or, of GPU time, used in this period
    kept: int  # for reservations and waiting jobs
    need: int
    resets_at: float | None = None  # for GPU time

    @property
    def shortfall(self) -> float:
        return self.held + self.kept + self.need - self.limit.amount

    @property
    def is_lasting(self) -> bool:
        """Tells whether the request alone is too much, so that waiting cannot help."""
        return not self.limit.amount if self.limit.per else self.need > self.limit.amount

    def freed_by(self, lease: Lease) -> int:
        """Returns how much room the end of a lease makes under this limit. GPU time never comes back."""
        request, limit = lease.request, self.limit
        if limit.per or self.owner not in owners_of(request) or not limit.binds(request):
            return 0
        amount: int = getattr(lease_cost(request, lease.members, limit.gpu_model), limit.resource)
        return amount

    def refusal(self, request: Request, kept_for: str) -> Refusal:
        who, limit = describe_owner(self.owner, request), self.limit
        quota = f"{who} has a quota of {limit.describe(limit.amount)}{f' a {limit.per}' if limit.per else ''}"
        held, kept, need = map(limit._replace(gpu_model=None).describe, (self.held, self.kept, self.need))
        borrow = " A preemptible job may go past that quota." if limit.borrow else ""
        if self.is_lasting:
            asks, advice = ("GPUs", "an admin for more") if limit.per else (need, "for less")
            return Refusal("denied", f"This asks for {asks}, and {quota}: ask {advice}.{borrow}")
        if self.resets_at:
            day = datetime.fromtimestamp(self.resets_at, UTC).date()
            again = f"The next {limit.per} begins on {day}, in UTC."
            return Refusal("over_quota", f"Not now: {quota}, and has used {held}. {again}{borrow}")
        taken = f"holds {held}, keeps {kept} for {kept_for}" if self.kept else f"holds {held}"
        detail = f"Not now: {quota}, {taken}, and this asks for {need} more.{borrow}"
        return Refusal("over_quota", detail, retry_after=RETRY_AFTER)


def limits_of(quotas: tuple[Quota, ...], owner: QuotaOwner) -> tuple[Limit, ...]:
    """Returns an owner's limits. An exact name beats a glob, and a later glob beats an earlier one."""
    kind, name = owner
    names = name.split(NAME_SEPARATOR) if kind == TEAM_MEMBER else [name]

    def patterns(quota: Quota) -> list[str]:
        return [each.casefold() for each in (quota.team, quota.user) if each]

    def exactness(quota: Quota) -> list[bool]:
        return [pattern == each for pattern, each in zip(patterns(quota), names, strict=True)][::-1]

    matching = [
        quota
        for quota in quotas
        if _kind_of(quota) == kind and all(map(name_matches, names, patterns(quota)))
    ]
    found = (limit for quota in sorted(matching, key=exactness) for limit in _limits_in(quota))
    return tuple(
        {(each.resource, (each.gpu_model or "").casefold(), each.per): each for each in found}.values()
    )


def name_matches(name: str, pattern: str) -> bool:
    """Tells whether a name is a quota's own name, or matches its glob. Both must be in lower case."""
    return name == pattern or fnmatchcase(name, pattern)


def leaves_memory_uncounted(quotas: tuple[Quota, ...], request: Request) -> bool:
    """Tells whether the request comes under a quota, but under none that limits RAM."""
    limited = (
        {each.resource for owner in owners_of(request) for each in limits_of(quotas, owner)} if quotas else ()
    )
    return bool(limited) and "memory" not in limited


def _kind_of(quota: Quota) -> str:
    return TEAM_MEMBER if quota.team and quota.user else "team" if quota.team else "user"


def _limits_in(quota: Quota) -> list[Limit]:
    limits = [Limit(name, amount, quota.borrow, quota.gpu_model) for name, amount in quota.limits.items()]
    if quota.gpu_hours is not None:
        limits.append(
            Limit(GPU_HOURS, quota.gpu_hours * 3600 * MILLI, quota.borrow, quota.gpu_model, quota.per)
        )
    return limits
