"""Tracks what each team and user holds and has used, and checks it against their quotas."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import lru_cache, partial
from math import inf
from operator import add
from typing import NamedTuple

from promalloc.model.lease import Lease
from promalloc.model.periods import Period
from promalloc.model.policy import QueueSettings, Quota
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources
from promalloc.model.selectors import names_model
from promalloc.scheduler.quota.costs import (
    ByModel,
    QuotaOwner,
    cost_by_model,
    counted_cost,
    of_models,
    owners_of,
    quota_cost,
)
from promalloc.scheduler.quota.limits import Limit, QuotaExcess, limits_of

Kept = Callable[[QuotaOwner, str | None], Resources]  # what is kept of an owner's quota on a model, or on all


class Spending(NamedTuple):
    """Records how much GPU time each user and team had used up by `as_of`, per quota period and model."""

    as_of: float = 0
    amounts: Mapping[tuple[QuotaOwner, Period], Mapping[str, float]] = {}  # thousandths of GPUs times seconds


class _ModelHolding(NamedTuple):
    """What one team or user holds of one GPU model."""

    counted: int = 0
    preemptible: int = 0
    granted: int = 0  # as the usage report counts it
    # The GPU time since `Spending.as_of` is this, plus `granted` times the seconds since then.
    time_offset: float = 0


_NO_GPUS = _ModelHolding()


class _Holding(NamedTuple):
    """What one team or user holds."""

    total: Resources = NO_RESOURCES
    counted: Resources = NO_RESOURCES  # against a quota
    preemptible: Resources = NO_RESOURCES  # the part of `counted` that a quota with `borrow` leaves out
    in_reservations: Resources = NO_RESOURCES  # the part of `counted` that jobs in reservations hold
    past_gpus: float = 0  # the mean of `total.gpus` until `as_of`, in which older times weigh less
    as_of: float = -inf
    by_model: Mapping[str, _ModelHolding] = {}

    def past_at(self, now: float, half_life: float) -> float:
        weight: float = 0.5 ** (max(0, now - self.as_of) / half_life) if half_life else 0
        return self.past_gpus * weight + self.total.gpus * (1 - weight)

    def against(self, limit: Limit) -> int:
        """Returns how much of this counts against a limit on what is held at once."""
        if limit.gpu_model:
            amounts = {
                name: each.counted - limit.borrow * each.preemptible for name, each in self.by_model.items()
            }
            return of_models(amounts, limit.gpu_model)
        amount: int = getattr(self.counted, limit.resource) - limit.borrow * getattr(
            self.preemptible, limit.resource
        )
        return amount


_NOTHING_HELD = _Holding()


class QuotaUsage:
    """What each team and user holds, and has held. `version` rises with every change."""

    def __init__(self) -> None:
        self.version = 0
        self.spending = Spending()
        # The number of running preemptible leases of each priority. It is replaced, and never changed.
        self._preemptible: Counter[int] = Counter()
        self._held: dict[QuotaOwner, _Holding] = {}
        self._now, self._half_life = -inf, QueueSettings().half_life
        self._limits: tuple[tuple[Quota, ...], Callable[[QuotaOwner], tuple[Limit, ...]]] = (
            (),
            partial(limits_of, ()),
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

    def held_gpus(self) -> dict[QuotaOwner, float]:
        return {owner: each.total.gpus for owner, each in self._held.items()}

    def past_gpus(self, now: float) -> dict[QuotaOwner, float]:
        return {owner: each.past_at(now, self._half_life) for owner, each in self._held.items()}

    def set_past_gpus(self, past: Mapping[QuotaOwner, float], now: float) -> None:
        """Replaces everyone's past use. Whoever holds nothing and has used next to nothing is forgotten."""
        holding = {owner for owner, each in self._held.items() if each.total != NO_RESOURCES or each.by_model}
        self._held = {
            owner: self._held.get(owner, _NOTHING_HELD)._replace(past_gpus=past.get(owner, 0), as_of=now)
            for owner in holding.union(owner for owner, gpus in past.items() if gpus > 1e-6)
        }
        self.version += 1

    def spending_at(self, now: float) -> Spending:
        """Returns the spending with all that the leases have added to it until now."""
        owners = self._held.keys() | {owner for owner, _ in self.spending.amounts}
        return Spending(
            now, {(owner, per): self._spent(owner, per, now) for owner in owners for per in Period}
        )

    def set_spending(self, spending: Spending) -> None:
        """Replaces the GPU time that has been spent. From its moment on, the leases add to it."""
        self.spending = spending
        for owner, holding in self._held.items():
            in_use = ((name, each) for name, each in holding.by_model.items() if each.granted)
            by_model = {name: each._replace(time_offset=0) for name, each in in_use}
            self._held[owner] = holding._replace(by_model=by_model)
        self.version += 1

    def follow(self, before: Lease | None, after: Lease, now: float) -> None:
        """Updates the totals for a lease that has changed from `before` to `after`."""
        if before and before.live and after.live and _counts_alike(before, after):
            return
        for lease, sign in ((before, -1), (after, 1)):
            if lease and lease.live and lease.members:
                self._add(lease, sign, now)
                if lease.request.preemptible:
                    self._preemptible = self._preemptible + Counter({lease.request.shared_priority: sign})

    def may_preempt(self, request: Request) -> bool:
        """Tells whether any running lease would yield to this request."""
        lowest = min(self._preemptible, default=inf)
        return lowest < (request.shared_priority if request.preemptible else inf)

    def counted_in_reservations(self, owner: QuotaOwner) -> Resources:
        return self._held.get(owner, _NOTHING_HELD).in_reservations

    def gpu_limit(self, quotas: tuple[Quota, ...], owner: QuotaOwner, request: Request) -> float:
        """Returns how many GPUs of any model the owner may hold with this request."""
        binding = (each for each in self._limits_of(quotas, owner) if each.binds(request))
        return next((each.amount for each in binding if each.resource == "gpus" and not each.gpu_model), inf)

    def share(self, quotas: tuple[Quota, ...], owner: QuotaOwner, cluster: Resources) -> float:
        """Returns the largest fraction of any limit that is held. Past GPU time adds to the GPUs.

        A team's limit is its quota, if it has one. Every other limit is the whole cluster.
        """
        if (holding := self._held.get(owner)) is None:
            return 0
        quota = self._limits_of(quotas, owner) if owner[0] == "team" else ()
        general = {each.resource: each.amount for each in quota if not (each.gpu_model or each.per)}
        limits: Mapping[str, float] = general or cluster.amounts()
        past = {"gpus": holding.past_at(self._now, self._half_life)}
        used = ((getattr(holding.total, name) + past.get(name, 0), limit) for name, limit in limits.items())
        return max((amount / limit for amount, limit in used if limit), default=0)

    def standings(
        self, quotas: tuple[Quota, ...], request: Request, kept: Kept, now: float
    ) -> Iterator[QuotaExcess]:
        """Yields the current use of each quota limit that applies to the request, the user's first.

        The request itself is not counted.
        """
        for owner in owners_of(request):
            for limit in self._limits_of(quotas, owner):
                if not limit.binds(request):
                    continue
                if limit.per:
                    by_model = self._spent(owner, limit.per, now).items()
                    spent = sum(
                        each
                        for name, each in by_model
                        if not limit.gpu_model or names_model(limit.gpu_model, name)
                    )
                    yield QuotaExcess(owner, limit, spent, 0, 0, limit.per.end(now))
                else:
                    held = self._held.get(owner, _NOTHING_HELD).against(limit)
                    yield QuotaExcess(
                        owner, limit, held, getattr(kept(owner, limit.gpu_model), limit.resource), 0
                    )

    def excesses(
        self,
        quotas: tuple[Quota, ...],
        request: Request,
        wanted: Resources,
        models: ByModel,
        kept: Kept,
        now: float,
    ) -> list[QuotaExcess]:
        """Returns the limits that the request would exceed beside what is held and `kept`.

        `models` has those of the wanted GPUs whose model is known.
        """
        found, wanted = [], counted_cost(request, wanted)
        for each in self.standings(quotas, request, kept, now):
            limit = each.limit
            need = getattr(wanted, "gpus" if limit.per else limit.resource)
            if need and limit.gpu_model:
                need = of_models(models, limit.gpu_model)
            # A job may start while any GPU time is left, since nobody knows how much it will take.
            if need and (excess := each._replace(need=1 if limit.per else need)).shortfall > 0:
                found.append(excess)
        return found

    def _spent(self, owner: QuotaOwner, per: Period, now: float) -> dict[str, float]:
        """Returns the GPU time that an owner has been granted in the present period, by model."""
        as_of, held = self.spending.as_of, self._held.get(owner, _NOTHING_HELD).by_model
        if (start := per.start(now)) > as_of:
            return {name: each.granted * (now - start) for name, each in held.items()}
        spent = dict(self.spending.amounts.get((owner, per), {}))
        for name, each in held.items():
            spent[name] = spent.get(name, 0) + each.time_offset + each.granted * (now - as_of)
        return spent

    def _add(self, lease: Lease, sign: int, now: float) -> None:
        self.version += 1
        request, cost = lease.request, quota_cost(lease.members) * sign
        counted, models = counted_cost(request, cost), self._model_changes(lease, sign, now)
        for owner in owners_of(request):
            old = self._held.get(owner, _NOTHING_HELD)
            preemptible = old.preemptible + counted if request.preemptible else old.preemptible
            past = old.past_at(now, self._half_life)
            reserved = old.in_reservations + counted if request.reservation else old.in_reservations
            by_model = dict(old.by_model)
            for name, change in models.items():
                by_model[name] = _ModelHolding._make(map(add, by_model.get(name, _NO_GPUS), change))
            self._held[owner] = _Holding(
                old.total + cost, old.counted + counted, preemptible, reserved, past, now, by_model
            )

    def _model_changes(self, lease: Lease, sign: int, now: float) -> dict[str, _ModelHolding]:
        request, changes = lease.request, {}
        counted_shares = {} if request.reservation else cost_by_model(lease.members)
        for name, share in cost_by_model(lease.members, least_share=0).items():
            counted, granted = sign * counted_shares.get(name, 0), sign * share
            offset = -granted * (now - self.spending.as_of)
            changes[name] = _ModelHolding(counted, counted * request.preemptible, granted, offset)
        return changes

    def _limits_of(self, quotas: tuple[Quota, ...], owner: QuotaOwner) -> tuple[Limit, ...]:
        known, limits = self._limits  # one attribute, so that threads always see a matching pair
        if quotas is not known:
            limits = lru_cache(maxsize=4096)(partial(limits_of, quotas))  # a request can name any user
            self._limits = quotas, limits
        return limits(owner)


def _counts_alike(one: Lease, other: Lease) -> bool:
    return (
        one.members is other.members
        and one.request.preemptible == other.request.preemptible
        and one.request.reservation == other.request.reservation
    )
