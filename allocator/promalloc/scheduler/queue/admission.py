"""Wraps `place` with the quotas, the holds and the reservations. New and waiting requests both come here."""

from collections.abc import Container, Sequence
from dataclasses import replace as replace_field
from functools import partial
from math import floor

from msgspec.structs import replace

from promalloc.cluster.memo import Memo, lazy
from promalloc.cluster.state import Allowance, ClusterState
from promalloc.cluster.timeline import Timeline, leaves_after, rises
from promalloc.model.booking import Reservation, reservations_in
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.model.resources import NO_RESOURCES, Resources
from promalloc.model.units import counted, format_duration, quoted
from promalloc.scheduler.outcome import Placement, Reason, Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.place import STILL_READING, Proposal, place, recheck
from promalloc.scheduler.queue.holds import held_quota, lapses_at
from promalloc.scheduler.queue.model_quotas import allowance_of, awaited_model
from promalloc.scheduler.queue.pending import NEW_REQUEST, EnqueueKey, PendingQueue
from promalloc.scheduler.queue.preemption import yields_to
from promalloc.scheduler.queue.summary import RequestSummary, summarize
from promalloc.scheduler.queue.what_if import beside_holds, held_rows
from promalloc.scheduler.quota.costs import (
    ByModel,
    QuotaOwner,
    cost_by_model,
    owners_of,
    quota_cost,
    reservation_cost,
    user_of,
)
from promalloc.scheduler.quota.limits import QuotaExcess
from promalloc.scheduler.quota.usage import QuotaUsage

_reserved_quota = Memo[list[tuple[float, Resources]]]()
_MAX_OWNERS_KEPT = 4096


class Admission:
    """Decides on requests against one state of the cluster, the quotas and the queue, at one time.

    `key` is always the job's place in the queue. By default it comes after every waiting job of its rank.
    """

    def __init__(
        self,
        cluster: ClusterState,
        quota_usage: QuotaUsage,
        queue: PendingQueue,
        now: float,
        packing: PackingModel | None = None,
    ) -> None:
        self.cluster, self.now, self.packing = cluster, now, packing
        self.quota_usage, self.queue, self.policy = quota_usage, queue, cluster.table.policy
        self._beside: dict[tuple[str, ...], ClusterState] = {}

    @lazy
    def holders(self) -> list[Lease]:
        """Returns the waiting leases whose hold on nodes is in force."""
        return [each for each in self.queue.holders.values() if self.has_hold(each)]

    @lazy
    def _limits_models(self) -> bool:
        return any(each.gpu_model for each in self.policy.quotas)

    def has_hold(self, lease: Lease) -> bool:
        return self.now < lapses_at(lease, self.policy.queue)

    def decide(
        self, asked: Request, key: EnqueueKey = NEW_REQUEST, explained: bool = True
    ) -> Placement | Refusal:
        """Returns a placement that keeps to the quotas and the holds, or a refusal."""
        fitted = self.within_reservation(asked)
        outcome = fitted if isinstance(fitted, Refusal) else self._for(key)._decide(fitted, key, explained)
        if self.cluster.read_in_part and self.queue and isinstance(outcome, Placement):
            return STILL_READING  # waiting jobs come first, and their order depends on all the nodes
        return outcome

    def confirm(self, placement: Placement, key: EnqueueKey = NEW_REQUEST) -> Placement | None:
        """Checks a placement that `decide` made on an earlier state against this one, without a search.

        Returns it with its members updated from this state. Returns None if `decide` could not choose
        these nodes and GPUs now, or if the node table or the rules have changed.
        """
        cluster = self.cluster
        if not isinstance(placement, Proposal) or placement.table is not cluster.table:
            return None
        request = self.within_reservation(placement.request)
        if (cluster.read_in_part and self.queue) or isinstance(request, Refusal):
            return None
        if isinstance(self.within_quota(placement, key), Refusal):
            return None
        rows = {each.row for each in placement.result.assignments}
        confirmed = recheck(self._for(key)._less(self.in_the_way(request, key), rows), placement, self.now)
        return replace_field(confirmed, request=request) if confirmed and request.reservation else confirmed

    def within_quota(
        self, outcome: Placement | Refusal, key: EnqueueKey = NEW_REQUEST
    ) -> Placement | Refusal:
        """Returns the outcome, or a refusal if it is a placement that would exceed a quota."""
        if isinstance(outcome, Refusal) or not self.policy.quotas:
            return outcome
        members = outcome.members
        return (
            self._quota_refusal(outcome.request, quota_cost(members), cost_by_model(members), key) or outcome
        )

    def excesses(
        self, request: Request, wanted: Resources, models: ByModel, key: EnqueueKey | None
    ) -> list[QuotaExcess]:
        """Returns the quotas that a job would exceed, beside what is kept for reservations and waiting jobs.

        With no `key`, nothing is kept for waiting jobs.
        """
        if not self.policy.quotas:
            return []
        kept = partial(self._kept, request, key)
        return self.quota_usage.excesses(self.policy.quotas, request, wanted, models, kept, self.now)

    def allowances(
        self, request: Request, key: EnqueueKey | None, leaving: Sequence[Lease] = ()
    ) -> tuple[Allowance, ...]:
        """Returns what the quotas on GPU models leave for a job, once the `leaving` leases have ended."""
        if request.reservation or not self._limits_models:
            return ()
        found = self.quota_usage.standings(
            self.policy.quotas, request, partial(self._kept, request, key), self.now
        )
        return tuple(allowance_of(each, leaving) for each in found if each.limit.gpu_model)

    def awaited_model(self, summary: RequestSummary, key: EnqueueKey | None) -> ByModel:
        """Returns the GPUs that a job needs of one model, if quotas close every model that suits it."""
        return awaited_model(self.cluster, summary, self.allowances(summary.resolved, key))

    def in_the_way(self, request: Request, key: EnqueueKey) -> tuple[Lease, ...]:
        """Returns the waiting leases whose held room a job must leave alone. Give the resolved request."""
        return tuple(
            holder
            for holder in self.holders
            if self._is_bound_by(holder, request, key, yields_to(request, holder.request))
        )

    def cluster_beside(self, holders: Sequence[Lease]) -> ClusterState:
        """Returns the cluster less what these leases hold."""
        ids = tuple(each.id for each in holders)
        if ids not in self._beside:
            self._beside[ids] = self._less(holders, range(len(self.cluster.table)))
        return self._beside[ids]

    def within_reservation(self, asked: Request) -> Request | Refusal:
        """Cuts the max_runtime of a job in a reservation to the time that is left of that."""
        if asked.reservation is None:
            return asked
        timeline = self.cluster.timeline
        own = timeline.bookings.get(asked.reservation)
        if not isinstance(own, Reservation) or own.end < self.now + 1:
            name = quoted(asked.reservation)
            return Refusal(
                "denied", f"There is no reservation {name}, or it is over: see `promalloc reservations`."
            )
        if user_of(own.request) != user_of(asked):
            return Refusal("denied", f"Reservation {own.id} is only for {quoted(own.request.user)}.")
        left = floor(own.end - max(self.now, own.start))
        if self.now >= own.start:
            needed_at = min(timeline.needed_at(member, self.now, own.id)[0] for member in own.members)
            left = floor(max(0, min(left, needed_at - self.cluster.handover - (asked.grace or 0) - self.now)))
        if left < 1:
            return Refusal("busy", f"Not now: a node of reservation {own.id} is needed for something else.")
        return replace(asked, max_runtime=min(left, asked.max_runtime or left))

    def _for(self, key: EnqueueKey) -> "Admission":
        """Returns the admission for one job. It differs only if that job's promised start has come."""
        cluster, holder = self.cluster, self.queue.holders.get(key[1])
        hold = holder.hold if holder and cluster.timeline.reservations else None
        if not (hold and hold.is_promise) or abs(self.now - (hold.starts_by or 0)) > cluster.handover:
            return self
        promised = cluster.with_timeline(cluster.timeline.promising(hold.members))
        return Admission(promised, self.quota_usage, self.queue, self.now, self.packing)

    def _decide(self, asked: Request, key: EnqueueKey, explained: bool) -> Placement | Refusal:
        if not (self.policy.quotas or self.queue.holders):
            return place(self.cluster, asked, self.now, explained, self.packing)
        summary = summarize(self.cluster.table, asked)
        if not isinstance(summary, RequestSummary):
            return summary
        if refusal := self._quota_refusal(summary.resolved, summary.least, {}, key):
            # Nobody should wait for a quota, only to learn that the job can never fit.
            anyway = place(self.cluster, asked, self.now, explained, self.packing)
            return anyway if isinstance(anyway, Refusal) and anyway.code == "never_fits" else refusal
        holders, allowances = self.in_the_way(summary.resolved, key), self.allowances(summary.resolved, key)
        outcome = self._beside_holds(asked, holders, explained, allowances)
        if allowances and explained and isinstance(outcome, Refusal):
            return self._blame_model_quota(asked, summary, key, outcome)
        return self.within_quota(outcome, key)

    def _blame_model_quota(
        self, asked: Request, summary: RequestSummary, key: EnqueueKey, refusal: Refusal
    ) -> Refusal:
        """Returns a quota's refusal in place of this one, if a quota on a model is what keeps the job out."""
        unlimited = self._beside_holds(asked, self.in_the_way(summary.resolved, key), True, ())
        if isinstance(unlimited, Refusal) and unlimited.code != "busy":
            return unlimited
        if refusal.code == "never_fits":
            return Refusal("denied", f"The quotas on GPU models allow no job of this size. {refusal.detail}")
        if awaited := self.awaited_model(summary, key):
            return self._quota_refusal(summary.resolved, summary.least, awaited, key) or refusal
        return refusal if isinstance(unlimited, Refusal) else replace(refusal, code="over_quota")

    def _is_bound_by(self, holder: Lease, request: Request, key: EnqueueKey, yields: bool) -> bool:
        """Tells whether a job is barred from the resources that are held for the waiting lease `holder`.

        It is not if it will have left before that lease can start (backfill). Nor is it if it is ahead in
        the queue, unless that lease has been promised its start.
        """
        hold, table = holder.hold, self.cluster.table
        assert hold
        if holder.id == key[1] or (yields and not hold.is_bounded):
            return False
        if self.now + leaves_after(request, self.policy.queue, yields) <= (hold.starts_by or 0):
            return False
        if hold.is_promise:
            return True
        if user_of(request) == user_of(holder.request) and (request.priority or 0) > (
            holder.request.priority or 0
        ):
            return False
        return self.queue.sort_key(table, holder) < (self.queue.rank(table, request), key)

    def _keepers(self, request: Request, key: EnqueueKey, owner: QuotaOwner) -> list[Lease]:
        """Returns the waiting leases for which a job must leave room in this owner's quota."""
        if (own := self.queue.holders.get(key[1])) and own.hold and own.hold.is_promise:
            return []  # its own part of the quota has been kept for it
        holders = [each for each in self.holders if owner in owners_of(each.request)]
        if (waiting := self.queue.quota_holders.get(owner)) and self.has_hold(waiting):
            holders.append(waiting)
        return [each for each in holders if self._is_bound_by(each, request, key, yields=False)]

    def _kept(
        self, request: Request, key: EnqueueKey | None, owner: QuotaOwner, gpu_model: str | None
    ) -> Resources:
        if request.reservation:
            return NO_RESOURCES
        until = self.now + leaves_after(request, self.policy.queue, yields=False)
        reserved = sum(
            (by for at, by in reserved_quota(self.cluster.timeline, owner, gpu_model) if at < until),
            NO_RESOURCES,
        )
        unused = (reserved - self.quota_usage.counted_in_reservations(owner)).at_least(NO_RESOURCES)
        keepers = self._keepers(request, key, owner) if key else ()
        return sum((held_quota(each.hold, gpu_model) for each in keepers if each.hold), unused)

    def _quota_refusal(
        self, request: Request, wanted: Resources, models: ByModel, key: EnqueueKey
    ) -> Refusal | None:
        if not (excesses := self.excesses(request, wanted, models, key)):
            return None
        worst = max(excesses, key=lambda each: (each.is_lasting, each.resets_at or 0))
        keepers = self._keepers(request, key, worst.owner)
        return worst.refusal(request, f"the waiting lease {keepers[0].id}" if keepers else "a reservation")

    def _less(self, holders: Sequence[Lease], rows: Container[int]) -> ClusterState:
        return beside_holds(self.cluster, [each.hold for each in holders if each.hold], rows)

    def _beside_holds(
        self, asked: Request, holders: Sequence[Lease], explained: bool, allowances: tuple[Allowance, ...]
    ) -> Placement | Refusal:
        """Places a request on what is not held. A refusal says so if only a hold is in the way."""
        unheld = place(
            self.cluster.with_allowances(allowances), asked, self.now, explained and not holders, self.packing
        )
        if not holders or (isinstance(unheld, Refusal) and not explained):
            return unheld
        rows = {each.row for each in unheld.result.assignments} if isinstance(unheld, Proposal) else set()
        met = (
            each for each in holders if each.hold and rows & held_rows(self.cluster.table, each.hold).keys()
        )
        if (holder := next(met, None)) is None and isinstance(unheld, Placement):
            return unheld
        outcome = place(
            self.cluster_beside(holders).with_allowances(allowances), asked, self.now, explained, self.packing
        )
        if isinstance(outcome, Placement) or holder is None:
            return outcome
        why = self._describe_hold(holder)
        reason = Reason("held", 0, True, why)
        return replace(
            outcome, detail=f"{outcome.detail} It would fit, but {why}.", reasons=(*outcome.reasons, reason)
        )

    def _describe_hold(self, holder: Lease) -> str:
        assert holder.hold
        nodes = len(held_rows(self.cluster.table, holder.hold))
        why = f"room on {counted(nodes, 'node')} is held for the waiting lease {holder.id}"
        if (left := int((holder.hold.starts_by or 0) - self.now)) < 1:
            return why
        return f"{why}; a job that ends within {format_duration(left)} may go first"


def reserved_quota(
    timeline: Timeline, owner: QuotaOwner, gpu_model: str | None
) -> list[tuple[float, Resources]]:
    """Returns the times at which an owner's reservations take more of its quota than before, and how much."""
    if not timeline.reservations:
        return []
    known = _reserved_quota.results_of(timeline, _MAX_OWNERS_KEPT)
    if (found := known.get((owner, gpu_model))) is None:
        reservations = reservations_in(timeline.bookings)
        own = (each for each in reservations if owner in owners_of(each.request))
        found = known[owner, gpu_model] = rises(
            (each.start, each.end, reservation_cost(each.members, gpu_model)) for each in own
        )
    return found
