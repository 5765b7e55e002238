"""Checks what each team and user holds against their quotas. Names are compared without regard to case."""

from collections.abc import Callable, Iterable
from copy import copy
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from typing import NamedTuple

from promalloc.model.lease import Lease, Member
from promalloc.model.policy import Quota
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


def user_of(request: Request) -> QuotaOwner:
    return "user", request.user.casefold()


def team_of(request: Request) -> QuotaOwner:
    """Returns the team whose quota a request counts against. Requests with no team form one unnamed team."""
    return "team", (request.team or "").casefold()


def leaves_memory_uncounted(quotas: tuple[Quota, ...], request: Request) -> bool:
    """Tells whether the request comes under a quota, but under none that limits RAM."""
    limits = _limits(quotas, team_of(request)) | _limits(quotas, user_of(request)) if quotas else {}
    return bool(limits) and "memory" not in limits


class QuotaUsage:
    """What each team and user holds. `version` rises with every change."""

    def __init__(self) -> None:
        self.version = 0
        self._held: dict[QuotaOwner, Resources] = {}
        self._limits: tuple[tuple[Quota, ...], Callable[[QuotaOwner], dict[str, int]]] = (
            (),
            partial(_limits, ()),
        )

    def copy(self) -> "QuotaUsage":
        """Returns an independent copy."""
        other = copy(self)
        other._held = self._held.copy()
        return other

    def follow(self, before: Lease | None, after: Lease) -> None:
        """Updates the totals for a lease that has changed from `before` to `after`."""
        if before and before.live and after.live and before.members is after.members:
            return
        old = quota_cost(before.members) if before and before.live else NO_RESOURCES
        new = quota_cost(after.members) if after.live else NO_RESOURCES
        if old == new:
            return
        self.version += 1
        for owner in (user_of(after.request), team_of(after.request)):
            held = self._held.get(owner, NO_RESOURCES)
            held = self._held[owner] = held + new - old
            if held == NO_RESOURCES:
                del self._held[owner]

    def dominant_share(self, quotas: tuple[Quota, ...], team: QuotaOwner, cluster: Resources) -> float:
        """Returns the largest fraction of any limit that the team holds.

        The limit of a team with no quota is the whole cluster.
        """
        if (held := self._held.get(team)) is None:
            return 0
        limits = self._limits_of(quotas, team) or cluster.amounts()
        return max((getattr(held, name) / limit for name, limit in limits.items() if limit), default=0)

    def allows(self, quotas: tuple[Quota, ...], request: Request, wanted: Resources) -> bool:
        return not quotas or not self._excesses(quotas, request, wanted)

    def refusal(self, quotas: tuple[Quota, ...], request: Request, wanted: Resources) -> Refusal | None:
        """Returns the refusal for a request that would exceed a quota, or None.

        The code is `denied` if the request alone exceeds the quota, since waiting would not help.
        """
        if not quotas or not (excesses := self._excesses(quotas, request, wanted)):
            return None
        kind, name, held, need, limit = max(excesses, key=lambda each: each.need > each.limit)
        owner = getattr(request, kind)
        who = f"{kind} {quoted(owner)}" if owner else "the team of all who have no team"
        quota = f"{who} has a quota of {describe_amount(name, limit)}"
        if need > limit:
            return Refusal(
                "denied", f"This asks for {describe_amount(name, need)}, and {quota}: ask for less."
            )
        holds, more = describe_amount(name, held), describe_amount(name, need)
        detail = f"Not now: {quota}, holds {holds}, and this asks for {more} more."
        return Refusal("over_quota", detail, retry_after=RETRY_AFTER)

    def crowds_out(
        self, quotas: tuple[Quota, ...], request: Request, wanted: Resources, other: Request, kept: Resources
    ) -> bool:
        """Tells whether granting `wanted` would leave `other` less than `kept` in a quota that they share."""
        both = Resources(**{name: mine + getattr(kept, name) for name, mine in wanted.amounts().items()})
        shared = {kind for kind, _ in {team_of(request), user_of(request)} & {team_of(other), user_of(other)}}
        return any(each.kind in shared for each in self._excesses(quotas, request, both))

    def _excesses(
        self, quotas: tuple[Quota, ...], request: Request, wanted: Resources
    ) -> list["_QuotaExcess"]:
        excesses = []
        for owner in (team_of(request), user_of(request)):
            for name, limit in self._limits_of(quotas, owner).items():
                held, need = getattr(self._held.get(owner, NO_RESOURCES), name), getattr(wanted, name)
                if need and held + need > limit:
                    excesses.append(_QuotaExcess(owner[0], name, held, need, limit))
        return excesses

    def _limits_of(self, quotas: tuple[Quota, ...], owner: QuotaOwner) -> dict[str, int]:
        known, limits = self._limits  # one attribute, so that threads always see a matching pair
        if quotas is not known:
            limits = lru_cache(maxsize=4096)(partial(_limits, quotas))  # a request can name any user
            self._limits = quotas, limits
        return limits(owner)


class _QuotaExcess(NamedTuple):
    kind: str
    resource: str
    held: int
    need: int
    limit: int


def _limits(quotas: tuple[Quota, ...], owner: QuotaOwner) -> dict[str, int]:
    """Returns an owner's limits. An exact name beats a glob, and a later glob beats an earlier one."""
    kind, name = owner
    patterns = [(quota.pattern.casefold(), quota) for quota in quotas if quota.kind == kind]
    matching = [quota for pattern, quota in patterns if fnmatchcase(name, pattern)]
    matching += [quota for pattern, quota in patterns if pattern == name]
    return {resource: limit for quota in matching for resource, limit in quota.limits.items()}
