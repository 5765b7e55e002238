"""What callers can ask of the allocator."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.lease import Lease, granted, queued, released, renewed, without_member
from promalloc.model.node import DrainTarget
from promalloc.model.request import Request
from promalloc.model.units import format_duration, quoted
from promalloc.scheduler.adoption import Adoption, adopt
from promalloc.scheduler.job import rules_of_lease
from promalloc.scheduler.members import with_meeting_ports
from promalloc.scheduler.outcome import Placement, Refusal
from promalloc.scheduler.queue.admission import Admission
from promalloc.scheduler.queue.summary import summarize
from promalloc.scheduler.resolve import denial
from promalloc.service.errors import ApiError, no_such_lease, no_such_node
from promalloc.service.group_commit import GroupCommit
from promalloc.service.ledger import Ledger
from promalloc.service.queue.scheduler import Dispatcher
from promalloc.service.upkeep.packing_trainer import PackingTrainer
from promalloc.store.errors import StoreError
from promalloc.store.rows import as_json
from promalloc.store.transaction import Idempotency, Transaction

log = logging.getLogger(__name__)
_ID_LETTERS = (b"23456789abcdefghjkmnpqrstvwxyz" * 9)[:256]  # one for each value of a byte


class AllocateResult(NamedTuple):
    """Or queued, and then `blocked_by` says why."""

    lease: Lease
    repeated: bool = False
    search_exhausted: bool = False
    blocked_by: Refusal | None = None


class Allocator:
    def __init__(self, ledger: Ledger, dispatcher: Dispatcher, learner: PackingTrainer) -> None:
        self._ledger = ledger
        self._dispatcher = dispatcher
        self._learner = learner
        self._together = GroupCommit(ledger, _log_new)

    def dry_run(self, request: Request) -> Placement | Refusal:
        self._dispatcher.serve_the_front()
        with self._ledger.lock:
            return self._ledger.admission().decide(request)

    def allocate(
        self, request: Request, key: str | None = None, wait: bool = False
    ) -> AllocateResult | Refusal:
        def decide(admission: Admission) -> Placement | Refusal:
            self._learner.note(request)
            return admission.decide(request)

        self._dispatcher.serve_the_front()
        outcome = self._grant(decide, request, _keyed(key, request), wait)
        if isinstance(outcome, AllocateResult) and outcome.blocked_by:
            with suppress(StoreError):  # it is queued all the same
                self._dispatcher.serve_the_front()
        return outcome

    def adopt(self, adoption: Adoption, key: str | None = None) -> AllocateResult | Refusal:
        def decide(admission: Admission) -> Placement | Refusal:
            for name in adoption.nodes:
                if name not in admission.cluster.table.row_of:
                    raise no_such_node(name)
            return admission.within_quota(adopt(admission.cluster, adoption, admission.now))

        return self._grant(decide, adoption.request, _keyed(key, adoption))

    def renew(self, lease_id: str, ttl: float | None = None) -> Lease:
        with self._ledger.write() as transaction:
            lease, now = self._find(transaction, lease_id), self._ledger.clock()
            if not lease.live:
                why = f" ({lease.end_reason})" if lease.end_reason else ""
                raise ApiError("lease_ended", f"Lease {lease.id} is {lease.state}{why}: ask for a new one.")
            if now >= lease.runs_until and self._ledger.clock_in_doubt:  # a denial would end the job
                detail = "The allocator has just started, and its clock may be wrong: renew in a minute."
                raise ApiError("telemetry_stale", detail)
            if now >= lease.runs_until:
                limit = format_duration(lease.request.max_runtime or 0)
                raise ApiError(
                    "denied", f"Lease {lease.id} has had its max_runtime of {limit}: ask for a new one."
                )
            if ttl:
                self._check_ttl(lease, ttl)
            lease = renewed(lease, now, ttl)
            transaction.change(lease)
        return lease

    def release(self, lease_id: str, stopped: bool = False) -> Lease:
        with self._ledger.write() as transaction:
            before = lease = self._find(transaction, lease_id)
            if lease.live:
                lease = released(lease, self._ledger.clock(), stopped)
            elif stopped and lease.members:
                lease = replace(lease, stopped=True)
            if lease != before:
                transaction.change(lease)
        if before.live:
            log.info("%s %s", lease.state.title(), lease.id)
        return lease

    def release_member(self, lease_id: str, member_id: str, stopped: bool = False) -> Lease:
        with self._ledger.write() as transaction:
            before = self._find(transaction, lease_id)
            if member_id not in [member.id for member in before.members_ever]:
                detail = f"Lease {before.id} has no member {quoted(member_id)}: see /leases/{before.id}."
                raise ApiError("not_found", detail)
            lease = without_member(before, member_id, self._ledger.clock(), stopped)
            lease = replace(lease, members=with_meeting_ports(self._ledger.cluster, lease.members))
            if not (leader := lease.members[0]).ports:
                detail = (
                    f"{leader.id} would lead, and its node has no free port: give that member back first."
                )
                raise ApiError("busy", detail)
            if lease != before:
                transaction.change(lease)
        if lease != before:
            log.info("Released %s of %s", member_id, lease.id)
        return lease

    def set_drain(self, node: str, reason: str | None, gpu: str | None = None) -> None:
        """A reason, even an empty one, drains the node or its GPU of this index or UUID. None lifts it."""
        with self._ledger.write() as transaction:
            table = self._ledger.table
            if node not in table.row_of:
                raise no_such_node(node)
            subject = DrainTarget("node", node)
            if gpu is not None:
                cards = [each for each in table.specs[table.row_of[node]].gpus if not each.parent]
                named = [
                    each.uuid for each in cards if gpu.casefold() in (str(each.index), each.uuid.casefold())
                ]
                if len(named) != 1:
                    raise ApiError(
                        "not_found", f"Node {quoted(node)} has no one GPU {quoted(gpu)}: give its UUID."
                    )
                subject = DrainTarget("gpu", named[0])
            transaction.set_drain(subject, reason)
        log.info("The %s %r is %s", *subject, "back in service" if reason is None else "drained")

    def _grant(
        self,
        decide: Callable[[Admission], Placement | Refusal],
        asked: Request,
        idempotency: Idempotency | None,
        wait: bool = False,
    ) -> AllocateResult | Refusal:
        def step(transaction: Transaction) -> AllocateResult | Refusal:
            if idempotency and (earlier := transaction.lease_with_key(asked.user, idempotency.key)):
                lease, digest = earlier
                if digest != idempotency.digest:
                    detail = "This Idempotency-Key was used for a different request: use a new key."
                    raise ApiError("idempotency_mismatch", detail)
                return AllocateResult(lease, repeated=True)
            admission = self._ledger.admission()
            outcome = decide(admission)
            if isinstance(outcome, Placement):
                lease = granted(_new_id(), outcome.request, outcome.members, admission.now)
                new = AllocateResult(lease, search_exhausted=outcome.search_exhausted)
            elif wait and outcome.code in ("busy", "over_quota"):
                new = AllocateResult(self._queued(asked, admission), blocked_by=outcome)
            else:
                return outcome
            transaction.add(new.lease, idempotency)
            return new

        return self._together.write(step)

    def _queued(self, asked: Request, admission: Admission) -> Lease:
        line, table = self._ledger.line, admission.cluster.table
        limits = table.policy.queue
        for waiting, most, whose in (
            (len(line), limits.max_length, ""),
            (line.count_of(asked), limits.max_per_user, f" for user {quoted(asked.user)}"),
        ):
            if waiting >= most:
                detail = (
                    f"It does not fit now, and the queue takes at most {most} jobs{whose}: ask again later."
                )
                raise ApiError("queue_full", detail)
        outline = summarize(table, asked)
        assert not isinstance(outline, Refusal)
        return queued(_new_id(), outline.request, line.next_since(admission.now), admission.now)

    def _find(self, transaction: Transaction, lease_id: str) -> Lease:
        lease = self._ledger.lease(lease_id) or transaction.lease(lease_id)
        if lease is None:
            raise no_such_lease(lease_id)
        return lease

    def _check_ttl(self, lease: Lease, ttl: float) -> None:
        """A new ttl on renewal is no way round a rule that denies long ones."""
        rules, request = self._ledger.table.policy.rules, replace(lease.request, ttl=ttl)
        about_ttl = [rule for rule in rules if rule.deny and any(each.field == "ttl" for each in rule.when)]
        for rule in rules_of_lease(about_ttl, replace(lease, request=request)):
            raise ApiError("denied", denial(rule, request).detail)


def _log_new(lease: Lease) -> None:
    if lease.queued:
        log.info("Queued %s for %r", lease.id, lease.request.user)
    else:
        log.info("Granted %s to %r, led by %r", lease.id, lease.request.user, lease.members[0].node)


def _keyed(key: str | None, asked: Request | Adoption) -> Idempotency | None:
    return Idempotency(key, hashlib.sha256(as_json(asked).encode()).hexdigest()) if key else None


def _new_id() -> str:
    return secrets.token_bytes(10).translate(_ID_LETTERS).decode()
