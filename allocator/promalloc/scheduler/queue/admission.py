"""Wraps `place` with the quotas and the hold. New requests and waiting ones both come through here."""

from collections.abc import Container
from math import inf

from msgspec.structs import replace

from promalloc.cluster.memo import lazy
from promalloc.cluster.state import ClusterState
from promalloc.model.lease import Hold, Lease
from promalloc.model.request import Request
from promalloc.model.units import counted, format_duration
from promalloc.scheduler.outcome import Placement, Reason, Refusal
from promalloc.scheduler.packing.model import PackingModel
from promalloc.scheduler.place import STILL_READING, Proposal, place, recheck
from promalloc.scheduler.queue.pending import NEW_REQUEST, EnqueueKey, PendingQueue, SortKey, enqueue_key
from promalloc.scheduler.queue.summary import RequestSummary, summarize
from promalloc.scheduler.queue.what_if import beside_hold
from promalloc.scheduler.quota import RETRY_AFTER, QuotaUsage, quota_cost


def hold_ends(lease: Lease, hold_for: float, now: float) -> float:
    """Returns when the lease will have used up `hold_for`, if it has a hold from now on."""
    used = lease.waiting.held_for if lease.waiting else 0
    return (lease.hold.since if lease.hold else now) + hold_for - used


class Admission:
    """Decides on requests against one state of the cluster, the quotas and the queue, at one time."""

    def __init__(
        self,
        cluster: ClusterState,
        quota_usage: QuotaUsage,
        queue: PendingQueue,
        now: float,
        packing: PackingModel | None = None,
    ) -> None:
        self.cluster, self.now, self.packing = cluster, now, packing
        self._quota_usage, self._queue, self._policy = quota_usage, queue, cluster.table.policy
        holder = queue.holder
        self.holder = holder if holder and now < hold_ends(holder, self._policy.queue.hold_for, now) else None
        self._hold = self.holder.hold if self.holder else None

    def decide(
        self, asked: Request, key: EnqueueKey = NEW_REQUEST, explained: bool = True
    ) -> Placement | Refusal:
        """Returns a placement that keeps to the quotas and the hold, or a refusal.

        `key` is the job's place in the queue. By default it comes after every waiting job of its rank.
        """
        outcome = self._decide(asked, key, explained)
        if self.cluster.read_in_part and self._queue and isinstance(outcome, Placement):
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
        if cluster.read_in_part and self._queue:
            return None
        outcome = self.within_quota(placement)
        if self._hold:
            summary = summarize(cluster.table, placement.asked)
            assert isinstance(summary, RequestSummary)
            if not self.may_use_hold(summary, (self._queue.rank(cluster.table, summary.request), key)):
                outcome = self._beside_held_quota(outcome)
                cluster = self._without_hold({each.row for each in placement.result.assignments})
        return None if isinstance(outcome, Refusal) else recheck(cluster, placement, self.now)

    def _decide(self, asked: Request, key: EnqueueKey, explained: bool) -> Placement | Refusal:
        if not (self._policy.quotas or self._hold):
            return place(self.cluster, asked, self.now, explained, self.packing)
        summary = summarize(self.cluster.table, asked)
        if isinstance(summary, Refusal):
            return summary
        if refusal := self._quota_usage.refusal(self._policy.quotas, asked, summary.least):
            # Nobody should wait for a quota, only to learn that the job can never fit.
            anyway = place(self.cluster, asked, self.now, explained, self.packing)
            return anyway if isinstance(anyway, Refusal) and anyway.code == "never_fits" else refusal
        rank = self._queue.rank(self.cluster.table, summary.request)
        if self.may_use_hold(summary, (rank, key)):
            return self.within_quota(place(self.cluster, asked, self.now, explained, self.packing))
        return self._beside_held_quota(self.within_quota(self._beside_hold(asked, explained)))

    def within_quota(self, outcome: Placement | Refusal) -> Placement | Refusal:
        """Returns the outcome, or a refusal if it is a placement that would exceed a quota."""
        if isinstance(outcome, Refusal) or not self._policy.quotas:
            return outcome
        return (
            self._quota_usage.refusal(self._policy.quotas, outcome.request, quota_cost(outcome.members))
            or outcome
        )

    def may_use_hold(self, summary: RequestSummary, sort_key: SortKey) -> bool:
        """Tells whether a job may use held resources.

        It may if it is not behind the job that has the hold, or if it will end before that job can start
        (backfill).
        """
        if self._hold is None or sort_key <= self._sort_key_of_holder:
            return True
        return self.now + (summary.max_runtime or inf) <= (self._hold.starts_by or -inf)

    @lazy
    def cluster_beside_hold(self) -> ClusterState:
        """Returns the cluster as the jobs behind the holder see it."""
        return self._without_hold(range(len(self.cluster.table)))

    def _without_hold(self, rows: Container[int]) -> ClusterState:
        """Returns the cluster less what is held on these rows."""
        return beside_hold(self.cluster, self._hold, rows) if self._hold else self.cluster

    @lazy
    def _sort_key_of_holder(self) -> SortKey:
        assert self.holder
        return self._queue.rank(self.cluster.table, self.holder.request), enqueue_key(self.holder)

    def _beside_held_quota(self, outcome: Placement | Refusal) -> Placement | Refusal:
        """Refuses a placement that would take quota which the holder needs in order to start."""
        assert self.holder and self._hold
        if isinstance(outcome, Refusal) or not (quotas := self._policy.quotas):
            return outcome
        wanted, kept = quota_cost(outcome.members), self._queue.held_quota
        if not self._quota_usage.crowds_out(quotas, outcome.request, wanted, self.holder.request, kept):
            return outcome
        detail = f"Not now: the rest of its quota is held for the waiting lease {self.holder.id}."
        return Refusal("over_quota", detail, retry_after=RETRY_AFTER)

    def _beside_hold(self, asked: Request, explained: bool) -> Placement | Refusal:
        """Places a request on what is not held. A refusal says so if only the hold is in the way."""
        assert self.holder and self._hold
        ignoring_hold = place(self.cluster, asked, self.now, False, self.packing)
        if isinstance(ignoring_hold, Placement):
            if self._queue.held_nodes.isdisjoint(member.node for member in ignoring_hold.members):
                return ignoring_hold
        elif not explained:
            return ignoring_hold
        outcome = place(self.cluster_beside_hold, asked, self.now, explained, self.packing)
        if isinstance(outcome, Placement) or isinstance(ignoring_hold, Refusal):
            return outcome
        why = _describe_hold(self.holder, self._hold, len(self._queue.held_nodes), self.now)
        reason = Reason("held", 0, True, why)
        return replace(
            outcome, detail=f"{outcome.detail} It would fit, but {why}.", reasons=(*outcome.reasons, reason)
        )


def _describe_hold(holder: Lease, hold: Hold, nodes: int, now: float) -> str:
    why = f"room on {counted(nodes, 'node')} is held for the waiting lease {holder.id}"
    if (left := int((hold.starts_by or 0) - now)) < 1:
        return why
    return f"{why}; a job with a max_runtime under {format_duration(left)} may go first"
