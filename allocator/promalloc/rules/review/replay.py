"""Compares what past requests got with what they would get under other rules."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.lease import Lease, Member, released
from promalloc.model.periods import Period
from promalloc.model.policy import Policy
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, describe_amount
from promalloc.model.units import format_duration
from promalloc.rules.review.rulings import Judge, Ruling
from promalloc.scheduler.filters import Filter, filters_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.place import place_on_empty
from promalloc.scheduler.quota.costs import cost_by_model, quota_cost
from promalloc.scheduler.quota.limits import QuotaExcess
from promalloc.scheduler.quota.usage import QuotaUsage

CHANGES = ("denied", "waits", "capped", "preemptible", "moved", "changed")  # the gravest first
_MAX_EXAMPLES = 5
_MAX_CASES_KEPT = 256
_Change = tuple[str, str]  # one of CHANGES, and the detail


@dataclass
class RequestChange:
    """The past requests that would fare differently in one way."""

    change: str
    detail: str
    count: int = 0
    users: Counter[str] = field(default_factory=Counter)
    leases: list[str] = field(default_factory=list)  # the latest few


class _Placing(NamedTuple):
    """How the search for one kind of request differs under the new rules."""

    refusal: Refusal | None  # if it fitted before, and never would now
    is_ranked_otherwise: bool
    new_filters: Sequence[Filter]  # those that keep out something that the old rules let it have


class Replay:
    """Takes the past leases in the order of their grants, and sums up the changes."""

    def __init__(self, old: Judge, new: Judge) -> None:
        self.examined = self.affected = 0
        self._old, self._new = old, new
        self._changes: dict[_Change, RequestChange] = {}
        self._placings: dict[Hashable, _Placing] = {}
        self._quotas_differ = old.policy.quotas != new.policy.quotas
        self._old_quotas, self._new_quotas = _QuotaReplay(old.policy), _QuotaReplay(new.policy)

    def needs_leases_from(self, since: float) -> float:
        """Returns the start of the periods whose earlier leases also count against a quota of GPU-hours."""
        quotas = (*self._old.policy.quotas, *self._new.policy.quotas) if self._quotas_differ else ()
        return min((each.per.start(since) for each in quotas if each.per), default=since)

    def add_earlier(self, lease: Lease) -> None:
        """Counts a lease against the quotas, without judging it."""
        for quotas in (self._old_quotas, self._new_quotas) if lease.members else ():
            quotas.advance(lease.granted_at)
            quotas.count(lease)

    def changes(self) -> list[RequestChange]:
        return sorted(self._changes.values(), key=lambda each: (CHANGES.index(each.change), -each.count))

    def add(self, asked: Request, lease: Lease) -> None:
        asked = replace(asked, reservation=None)  # which is long over
        found = list(self._differences(asked, lease))
        self.examined, self.affected = self.examined + 1, self.affected + bool(found)
        for key in found:
            change = self._changes.setdefault(key, RequestChange(*key))
            change.count += 1
            change.users[asked.user] += 1
            change.leases = [lease.id, *change.leases[: _MAX_EXAMPLES - 1]]

    def _differences(self, asked: Request, lease: Lease) -> Iterator[_Change]:
        before, after = self._old.ruling(asked), self._new.ruling(asked)
        if after.denial:
            yield from [] if before.denial else [("denied", after.denial.detail)]
            return
        if not before.denial:
            placing = self._placing(asked, before, after)
            if placing.refusal:
                yield "denied", placing.refusal.detail
                return
            yield from _changed_terms(before.terms, after.terms, lease)
            yield from self._moves(placing, lease.members_ever)
        if lease.members and self._quotas_differ:
            yield from self._waits(lease, replace(after.terms, reservation=lease.request.reservation))

    def _placing(self, asked: Request, before: Ruling, after: Ruling) -> _Placing:
        if (found := self._placings.get(case := (before.case, after.case))) is None:
            if len(self._placings) > _MAX_CASES_KEPT:
                self._placings.clear()
            found = self._placings[case] = self._compare(asked, before, after)
        return found

    def _compare(self, asked: Request, before: Ruling, after: Ruling) -> _Placing:
        now = self._new.now
        same_nodes = self._old.policy.nodes == self._new.policy.nodes
        if (
            same_nodes
            and before.cluster.allowances == after.cluster.allowances
            and _placed_alike(before, after)
        ):
            return _Placing(None, False, ())
        was, would_be = (place_on_empty(each.cluster, asked, each.jobs, now) for each in (before, after))
        if isinstance(was, Refusal) or isinstance(would_be, Refusal):
            return _Placing(
                would_be if isinstance(would_be, Refusal) and not isinstance(was, Refusal) else None,
                False,
                (),
            )
        old, new = (
            [each for each in filters_for(one.cluster, one.jobs[0].workers[0], now) if not each.waiting_helps]
            for one in (before, after)
        )
        fresh = [
            each for each in new if not each.keeps.all() and not any(_same(each, other) for other in old)
        ]
        return _Placing(None, was != would_be and _ranking(before) != _ranking(after), fresh)

    def _moves(self, placing: _Placing, members: Sequence[Member]) -> Iterator[_Change]:
        table = self._new.cluster.table
        workers = [each for each in members if each.role == "worker" and each.node in table.row_of]
        # The filters are those of the first group.
        workers = [each for each in workers if each.group == workers[0].group] if placing.new_filters else []
        for filter_ in placing.new_filters:
            places = (
                table.slots_of(each) if filter_.on_gpus else table.row_of[each.node] for each in workers
            )
            if not all(filter_.keeps[each].all() for each in places):
                yield "moved", f"It could not run where it did: {filter_.summary()}."
                return
        if placing.is_ranked_otherwise:
            yield "moved", "The new preferences, strategy or `same` choose other nodes."

    def _waits(self, lease: Lease, terms: Request) -> Iterator[_Change]:
        """Reports a new quota that the lease would have met, and otherwise counts it against them."""
        renewed = replace(lease, request=terms)
        # What the old quotas would have stopped too, such as a lease from before them, is no change.
        known = {(each.owner, each.limit) for each in self._old_quotas.excesses(lease)}
        self._old_quotas.count(lease)
        excess = next(
            (each for each in self._new_quotas.excesses(renewed) if (each.owner, each.limit) not in known),
            None,
        )
        if excess is None:
            self._new_quotas.count(renewed)
            return
        quota = excess.limit.describe(excess.limit.amount)
        used_up = f"The {excess.owner[0]}'s quota of {quota} would have been used up"
        if excess.limit.gpu_model and not terms.gpu_model:
            yield "moved", f"{used_up}, so it would have got another model, or waited for one."
        else:
            yield "waits", f"{used_up}."


class _QuotaReplay:
    """Follows one policy's quotas through the past leases."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._usage = policy, QuotaUsage()
        self._running: list[tuple[float, str, Lease]] = []  # a heap, by end

    def advance(self, now: float) -> None:
        while self._running and self._running[0][0] <= now:
            end, _, running = heappop(self._running)
            self._begin_day(end)
            self._usage.follow(running, released(running, end, stopped=True), end)
        self._begin_day(now)

    def excesses(self, lease: Lease) -> list[QuotaExcess]:
        """Returns the limits that the lease would have exceeded at its grant."""
        self.advance(now := lease.granted_at)
        cost, models = quota_cost(lease.members_ever), cost_by_model(lease.members_ever)
        return self._usage.excesses(
            self._policy.quotas, lease.request, cost, models, lambda *_: NO_RESOURCES, now
        )

    def count(self, lease: Lease) -> None:
        """Counts the lease from its grant to its end."""
        if self._policy.quotas:
            running = replace(lease, members=lease.members_ever, ended_at=None)
            self._usage.follow(None, running, lease.granted_at)
            heappush(self._running, (lease.ended_at or inf, lease.id, running))

    def _begin_day(self, now: float) -> None:
        if self._policy.limits_gpu_hours and self._usage.spending.as_of < Period.DAY.start(now):
            self._usage.set_spending(self._usage.spending_at(now))


def _changed_terms(before: Request, after: Request, lease: Lease) -> Iterator[_Change]:
    if (limit := after.max_runtime) and limit < (before.max_runtime or inf):
        was_longer = lease.members and (lease.ended_at or 0) - lease.granted_at > limit
        yield (
            "capped",
            f"Its max_runtime would be {format_duration(limit)}{', and it ran longer' * bool(was_longer)}.",
        )
    elif limit != before.max_runtime:
        yield "changed", f"Its max_runtime would be {format_duration(limit) if limit else 'unlimited'}."
    if after.preemptible != before.preemptible:
        yield (
            ("preemptible", "It would be preemptible.")
            if after.preemptible
            else ("changed", "It would not be preemptible.")
        )
    for name, amount in after.resources.amounts().items():
        if amount != getattr(before.resources, name):
            yield "changed", f"Each worker would get {describe_amount(name, amount)}."
    if after.shared_priority != before.shared_priority:
        yield "changed", f"Its priority against other users would be {after.shared_priority}."


def _placed_alike(before: Ruling, after: Ruling) -> bool:
    def needs(ruling: Ruling) -> object:
        groups = [group for job in ruling.jobs for group in job.groups]
        required = [[rule.require for rule in group.resolved.rules if rule.require] for group in groups]
        return (
            required,
            [(group.request, group.resolved.spares_memory) for group in groups],
            _ranking(ruling),
        )

    return needs(before) == needs(after)


def _ranking(ruling: Ruling) -> object:
    job = ruling.jobs[0]
    return job.same, [(group.resolved.preferences, group.resolved.strategy) for group in job.groups]


def _same(one: Filter, other: Filter) -> bool:
    return one.on_gpus == other.on_gpus and bool((one.keeps == other.keeps).all())
