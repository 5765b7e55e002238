"""Judges a request by one set of rules alone, as if nothing else were running."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from promalloc.cluster.state import ClusterState
from promalloc.model.request import Request
from promalloc.scheduler.closures import closure_key
from promalloc.scheduler.job import ResolvedJob, jobs_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.pending import PendingQueue
from promalloc.scheduler.queue.summary import summary_of
from promalloc.scheduler.quota.usage import QuotaUsage


class Ruling(NamedTuple):
    """Holds the result of applying the rules to a request, before any search for nodes."""

    cluster: ClusterState  # as the quotas on GPU models leave it
    case: Hashable  # equal for requests that may have the same nodes and GPUs
    denial: Refusal | None = None
    jobs: Sequence[ResolvedJob] = ()
    terms: Request = Request()  # the request with the rules applied


class Judge:
    def __init__(self, cluster: ClusterState, now: float) -> None:
        self.cluster, self.policy, self.now = cluster, cluster.table.policy, now
        self._admission = Admission(cluster, unused := QuotaUsage(), PendingQueue(unused), now)

    def ruling(self, asked: Request) -> Ruling:
        jobs = jobs_for(self.policy, asked, len(self.cluster.table))
        if isinstance(jobs, Refusal):
            return Ruling(self.cluster, jobs.detail, jobs)
        summary = summary_of(asked, jobs)
        request = summary.resolved
        for excess in self._admission.excesses(request, summary.least, {}, None):
            # Without the name, so that all who are over the same quota get the same words.
            limit, whose = excess.limit, excess.owner[0]
            detail = f"It asks for more than the {whose}'s quota of {limit.describe(limit.amount)}."
            return Ruling(self.cluster, detail, Refusal("denied", detail))
        cluster = self.cluster.with_allowances(self._admission.allowances(request, None))
        return Ruling(
            cluster, (summary.shape, closure_key(cluster, request), cluster.allowances), None, jobs, request
        )
