"""What callers can ask of the allocator: to grant, renew and release leases, and to drain nodes."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.lease import (
    EndCause,
    Lease,
    Waiting,
    granted,
    queued,
    released,
    renewed,
    with_outcome,
    without_member,
)
from promalloc.model.node import DrainTarget
from promalloc.model.policy import Policy
from promalloc.model.request import ANONYMOUS, Request
from promalloc.model.units import format_duration, quoted
from promalloc.scheduler.adoption import Adoption, adopt
from promalloc.scheduler.job import rules_of_lease
from promalloc.scheduler.members import with_meeting_ports
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.place import is_quick
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.extension import extended
from promalloc.scheduler.queue.summary import summarize
from promalloc.scheduler.resolve import denial
from promalloc.service.errors import ApiError, no_such_lease, no_such_node
from promalloc.service.ids import new_id
from promalloc.service.ledger import Ledger
from promalloc.service.queue.scheduler import QueueScheduler
from promalloc.service.searches import SLOW_SEARCH, SMALL_JOB, Lane, SearchLimiter, Timed, lane_for, timed
from promalloc.service.upkeep.packing_trainer import PackingTrainer
from promalloc.service.upkeep.usage_recorder import UsageRecorder
from promalloc.service.writer import Write
from promalloc.store.errors import StoreError
from promalloc.store.rows import as_json
from promalloc.store.transaction import Idempotency

log = logging.getLogger(__name__)
_MAX_SEARCHES = 3  # for one request
_KEPT_CHANGING = Refusal(
    "busy",
    "Not now: each time that room was found for it, another job took some of it first. Ask again, or wait "
    "in the queue.",
    retry_after=1,
)


class AllocateResult(NamedTuple):
    """A granted lease, or a queued one with the refusal that blocks it."""

    lease: Lease
    repeated: bool = False  # an earlier call with the same Idempotency-Key made it
    search_exhausted: bool = False
    blocked_by: Refusal | None = None


class _Call(NamedTuple):
    """One call that may make a lease."""

    request: Request
    idempotency: Idempotency | None
    actor: str
    since: float | None = None  # when it counts as having been queued, if not now


class Allocator:
    def __init__(
        self,
        ledger: Ledger,
        scheduler: QueueScheduler,
        searches: SearchLimiter,
        trainer: PackingTrainer,
        usage_recorder: UsageRecorder,
    ) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self._searches = searches
        self._trainer = trainer
        self._usage_recorder = usage_recorder

    def dry_run(self, request: Request) -> Placement | Refusal:
        """Decides a request on the published state, and changes nothing."""
        with self._search(request) as found:
            return found.result

    def allocate(
        self,
        request: Request,
        key: str | None = None,
        wait: bool = False,
        resumes: str | None = None,
        actor: str | None = None,
    ) -> AllocateResult | Refusal:
        """Grants a request or refuses it. With `wait`, one that would fit later is queued instead.

        The writer itself searches only for requests that are surely quick. Any other search, and the
        explanation of every refusal, runs in the caller's thread. `resumes` names a preempted lease, whose
        age the request takes in the queue. `actor` is the caller, if that is not the request's user.
        """
        call = _Call(request, _keyed(key, request), actor or request.user, self._age_kept(request, resumes))

        def first_try(admission: Admission) -> Placement | Refusal | None:
            self._trainer.note(request)
            return admission.decide(request, explained=False) if is_quick(request) else None

        outcome = self._grant(call, first_try) or self._search_and_grant(call)
        if wait and isinstance(outcome, Refusal) and outcome.code in ("busy", "over_quota"):
            return self._enqueue(call, outcome)
        return self._unless_granted_meanwhile(call, outcome)

    def adopt(
        self, adoption: Adoption, key: str | None = None, actor: str | None = None
    ) -> AllocateResult | Refusal:
        """Makes a lease of the GPUs that a user is already using."""
        user = adoption.request.user
        call = _Call(adoption.request, _keyed(key, adoption), actor or user)

        def decide(admission: Admission) -> Placement | Refusal:
            for name in adoption.nodes:
                if name not in admission.cluster.table.row_of:
                    raise no_such_node(name)
            return admission.within_quota(adopt(admission.cluster, adoption, admission.now))

        def try_out() -> Placement | Refusal:
            return decide(self._ledger.admission(self._ledger.state))

        if repeated := self._grant(call, lambda _: None):
            return repeated
        # A refusal can mean a look at every node, so it is found without the writer.
        with self._searches.search(user, try_out, Lane.QUICK) as (outcome, _):
            result = outcome if isinstance(outcome, Refusal) else self._grant(call, decide) or _KEPT_CHANGING
        return self._unless_granted_meanwhile(call, result)

    def renew(
        self,
        lease_id: str,
        ttl: float | None = None,
        max_runtime: float | None = None,
        actor: str = ANONYMOUS,
    ) -> Lease:
        """Moves a lease's deadline. It may also replace its ttl, and raise its max_runtime."""

        def change(write: Write, lease: Lease) -> Lease:
            now = self._ledger.clock()
            if not lease.live:
                why = f" ({lease.end_reason})" if lease.end_reason else ""
                raise ApiError("lease_ended", f"Lease {lease.id} is {lease.state}{why}: ask for a new one.")
            if now >= lease.runs_until and self._ledger.clock_in_doubt:  # a denial would end the job
                detail = "The allocator has just started, and its clock may be wrong: renew in a minute."
                raise ApiError("telemetry_stale", detail)
            if lease.notice and now >= lease.notice.preempt_at:
                raise ApiError(
                    "denied", f"Lease {lease.id} was preempted, as {lease.notice.reason}: release it."
                )
            if now >= lease.runs_until:
                limit = format_duration(lease.request.max_runtime or 0)
                detail = f"Lease {lease.id} has reached its max_runtime of {limit}: ask for a new one."
                raise ApiError("denied", detail)
            if ttl:
                _check_ttl(write.state.policy, lease, ttl)
            if max_runtime:
                longer = extended(self._ledger.admission(write.state), lease, max_runtime)
                if isinstance(longer, Refusal):
                    raise ApiError(longer.code, longer.detail)
                lease = longer
            return renewed(lease, now, ttl)

        return self._update(lease_id, change, actor)

    def release(
        self,
        lease_id: str,
        stopped: bool = False,
        exit_code: int | None = None,
        cause: EndCause | None = None,
        actor: str = ANONYMOUS,
        reason: str | None = None,
        if_queued: bool = False,
    ) -> Lease:
        """Ends a lease. `stopped` says that its job has ended too, so that its GPUs need not settle."""

        def change(write: Write, lease: Lease) -> Lease:
            if if_queued and lease.live and not lease.queued:
                raise ApiError("busy", f"Lease {lease.id} has started meanwhile, so it was not cancelled.")
            lease = with_outcome(lease, exit_code, cause) if lease.members else lease
            if not lease.live:
                return replace(lease, stopped=True) if stopped and lease.members else lease
            lease = replace(lease, end_reason=lease.end_reason or _release_reason(lease, actor, reason))
            lease = released(self._usage_recorder.with_summary(lease), self._ledger.clock(), stopped)
            write.after_commit.append(partial(log.info, "%s %s", lease.state.title(), lease.id))
            return lease

        return self._update(lease_id, change, actor)

    def release_member(
        self, lease_id: str, member_id: str, stopped: bool = False, actor: str = ANONYMOUS
    ) -> Lease:
        def change(write: Write, before: Lease) -> Lease:
            if member_id not in [member.id for member in before.members_ever]:
                detail = f"Lease {before.id} has no member {quoted(member_id)}: see /leases/{before.id}."
                raise ApiError("not_found", detail)
            lease = without_member(before, member_id, self._ledger.clock(), stopped)
            lease = replace(lease, members=with_meeting_ports(write.state.cluster, lease.members))
            if not (leader := lease.members[0]).ports:
                detail = (
                    f"{leader.id} would lead, and its node has no free port: give that member back first."
                )
                raise ApiError("busy", detail)
            if lease != before:
                write.after_commit.append(partial(log.info, "Released %s of %s", member_id, lease.id))
            return lease

        return self._update(lease_id, change, actor)

    def set_drain(
        self, node: str, reason: str | None, gpu: str | None = None, actor: str = ANONYMOUS
    ) -> None:
        """Drains a node, or its GPU with this index or UUID. A reason of None puts it back in service."""

        def command(write: Write) -> DrainTarget:
            table = write.state.cluster.table
            if node not in table.row_of:
                raise no_such_node(node)
            target = DrainTarget("node", node)
            if gpu is not None:
                uuids = [
                    each.uuid
                    for each in table.specs[table.row_of[node]].gpus
                    if not each.parent and gpu.casefold() in (str(each.index), each.uuid.casefold())
                ]
                if len(uuids) != 1:
                    detail = f"{quoted(gpu)} does not name exactly one GPU of {quoted(node)}: give its UUID."
                    raise ApiError("not_found", detail)
                target = DrainTarget("gpu", uuids[0])
            write.set_drain(target, reason, node, actor)
            return target

        target = self._ledger.write(command)
        log.info("The %s %r is %s", *target, "back in service" if reason is None else "drained")

    def _age_kept(self, request: Request, resumes: str | None) -> float | None:
        """Returns when a preempted lease of the same user was first asked for, and None for any other."""
        if resumes is None:
            return None
        ledger = self._ledger
        earlier = ledger.state.lease(resumes) or ledger.read(partial(ledger.store.lease, resumes))
        return (
            earlier.asked_at if earlier and earlier.notice and earlier.request.user == request.user else None
        )

    def _search(self, request: Request) -> AbstractContextManager[Timed[Placement | Refusal]]:
        """Decides a request in its user's turn, on the state that is published by then."""

        def decide() -> Placement | Refusal:
            return self._ledger.admission(self._ledger.state).decide(request)

        return self._searches.search(request.user, decide, lane_for(request))

    def _unless_granted_meanwhile(
        self, call: _Call, outcome: AllocateResult | Refusal
    ) -> AllocateResult | Refusal:
        """Looks the key up again after a refusal, which an earlier try of the same call may have caused."""
        if call.idempotency and isinstance(outcome, Refusal):
            return (
                self._ledger.write(lambda write: _earlier_result(write, call), call.request.user) or outcome
            )
        return outcome

    def _search_and_grant(self, call: _Call) -> AllocateResult | Refusal:
        """Searches on the published state, and has the writer confirm that the placement still fits."""
        request = call.request
        for _ in range(_MAX_SEARCHES):
            with self._search(request) as (outcome, seconds):
                if isinstance(outcome, Refusal):
                    return outcome
                if result := self._grant(call, partial(self._confirm, request, outcome, seconds)):
                    return result
        return _KEPT_CHANGING

    def _confirm(
        self, request: Request, placement: Placement, seconds: float, admission: Admission
    ) -> Placement | Refusal | None:
        """Checks a placement from an earlier state. If it is gone, a small and fast search is repeated."""
        if confirmed := admission.confirm(placement):
            return confirmed
        if (
            seconds > SLOW_SEARCH
            or len(placement.members) > SMALL_JOB
            or self._searches.is_slow(request.user)
        ):
            return None
        outcome, seconds = timed(lambda: admission.decide(request, explained=False))
        self._searches.note_time(request.user, seconds)
        return outcome

    def _grant(
        self, call: _Call, decide: Callable[[Admission], Placement | Refusal | None]
    ) -> AllocateResult | None:
        """Has the writer make a lease if `decide` gives it a placement. Waiting jobs are served first."""

        def command(write: Write) -> AllocateResult | None:
            if repeated := _earlier_result(write, call):
                return repeated
            admission = self._ledger.admission(write.state)
            placement = decide(admission)
            if not isinstance(placement, Placement):
                return None
            lease = granted(new_id(), placement.request, placement.members, admission.now)
            lease = replace(lease, waiting=Waiting(call.since)) if call.since else lease
            write.add(lease, call.idempotency, call.request, call.actor)
            return AllocateResult(lease, search_exhausted=placement.search_exhausted)

        result = self._scheduler.after_queue_head(command, call.request.user)
        if result and not result.repeated:
            lease = result.lease
            log.info("Granted %s to %r, led by %r", lease.id, lease.request.user, lease.members[0].node)
        return result

    def _enqueue(self, call: _Call, blocked_by: Refusal) -> AllocateResult | Refusal:
        request = call.request

        def command(write: Write) -> AllocateResult | Refusal:
            if repeated := _earlier_result(write, call):
                return repeated
            state, now = write.state, self._ledger.clock()
            limits = state.policy.queue
            for waiting, limit, whose in (
                (len(state.queue), limits.max_length, ""),
                (state.queue.count_of(request), limits.max_per_user, f" for user {quoted(request.user)}"),
            ):
                if waiting >= limit:
                    detail = f"It does not fit now, and the queue takes at most {limit} jobs{whose}"
                    raise ApiError("queue_full", f"{detail}: ask again later.")
            summary = summarize(state.cluster.table, request)
            if isinstance(summary, Refusal):
                return summary  # the rules have changed since the search
            lease = queued(new_id(), summary.request, call.since or state.queue.next_since(now), now)
            write.add(lease, call.idempotency, call.request, call.actor)
            write.after_commit.append(partial(log.info, "Queued %s for %r", lease.id, request.user))
            return AllocateResult(lease, blocked_by=blocked_by)

        result = self._ledger.write(command, request.user)
        with suppress(StoreError):  # it is queued all the same; this lets the reply show its hold
            self._scheduler.after_queue_head(lambda _: None, request.user)
        return result

    def _update(self, lease_id: str, change: Callable[[Write, Lease], Lease], actor: str) -> Lease:
        """Has the writer store a lease as `change` returns it, ahead of any search."""

        def command(write: Write) -> Lease:
            before = write.state.lease(lease_id) or write.transaction.lease(lease_id)
            if before is None:
                raise no_such_lease(lease_id)
            if (lease := change(write, before)) != before:
                write.change(lease, actor=actor)
            return lease

        known = self._ledger.state.lease(lease_id)
        return self._ledger.write(command, known.request.user if known else "", urgent=True)


def _earlier_result(write: Write, call: _Call) -> AllocateResult | None:
    """Returns the lease that an earlier call with the same Idempotency-Key made, if there is one."""
    if call.idempotency is None:
        return None
    earlier = write.transaction.lease_with_key(call.request.user, call.idempotency.key)
    if earlier and earlier[1] != call.idempotency.digest:
        detail = "This Idempotency-Key was used for a different request: use a new key."
        raise ApiError("idempotency_mismatch", detail)
    return AllocateResult(earlier[0], repeated=True) if earlier else None


def _release_reason(lease: Lease, actor: str, reason: str | None) -> str | None:
    """Returns the `end_reason` that tells a holder who else ended the lease, and why."""
    if actor in (ANONYMOUS, lease.request.user):
        return reason
    return f"{actor} ended it: {reason}" if reason else f"{actor} ended it"


def _check_ttl(policy: Policy, lease: Lease, ttl: float) -> None:
    """Raises ApiError if a rule denies this ttl, so that a renewal is no way round the rule."""
    request = replace(lease.request, ttl=ttl)
    about_ttl = [
        rule for rule in policy.rules if rule.deny and any(each.field == "ttl" for each in rule.when)
    ]
    for rule in rules_of_lease(about_ttl, replace(lease, request=request)):
        raise ApiError("denied", denial(rule, request).detail)


def _keyed(key: str | None, asked: Request | Adoption) -> Idempotency | None:
    return Idempotency(key, hashlib.sha256(as_json(asked).encode()).hexdigest()) if key else None
