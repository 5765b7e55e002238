"""What callers can ask of the allocator."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.core.adoption import Adoption, adopt
from promalloc.core.fleet import Fleet
from promalloc.core.lease import Lease, granted, released, renewed, without_member
from promalloc.core.members import with_meeting_ports
from promalloc.core.node import Drained
from promalloc.core.outcome import Placement, Refusal
from promalloc.core.place import place
from promalloc.core.request import Request
from promalloc.core.terms import terms_for
from promalloc.core.units import format_duration, quoted
from promalloc.service.declined import Declined, no_such_lease, no_such_node
from promalloc.service.learner import Learner
from promalloc.service.ledger import Ledger
from promalloc.store.rows import as_json
from promalloc.store.transaction import Idempotency, Transaction

log = logging.getLogger(__name__)
_ID_ALPHABET = "23456789abcdefghjkmnpqrstvwxyz"


class Granted(NamedTuple):
    lease: Lease
    repeated: bool = False
    search_exhausted: bool = False


class Allocator:
    def __init__(self, ledger: Ledger, learner: Learner) -> None:
        self._ledger = ledger
        self._learner = learner

    def dry_run(self, request: Request) -> Placement | Refusal:
        with self._ledger.lock:
            return place(self._ledger.fleet, request, self._ledger.clock())

    def allocate(self, request: Request, key: str | None = None) -> Granted | Refusal:
        def decide(fleet: Fleet, now: float) -> Placement | Refusal:
            self._learner.note(request)
            return place(fleet, request, now)

        return self._grant(decide, request.user, _keyed(key, request))

    def adopt(self, adoption: Adoption, key: str | None = None) -> Granted | Refusal:
        def decide(fleet: Fleet, now: float) -> Placement | Refusal:
            for name in adoption.nodes:
                if name not in fleet.catalog.row_of:
                    raise no_such_node(name)
            return adopt(fleet, adoption, now)

        return self._grant(decide, adoption.request.user, _keyed(key, adoption))

    def renew(self, lease_id: str, ttl: float | None = None) -> Lease:
        with self._ledger.write() as transaction:
            lease, now = self._find(transaction, lease_id), self._ledger.clock()
            if not lease.live:
                why = f" ({lease.end_reason})" if lease.end_reason else ""
                raise Declined("lease_ended", f"Lease {lease.id} is {lease.state}{why}: ask for a new one.")
            if now >= lease.runs_until:
                limit = format_duration(lease.request.max_runtime or 0)
                raise Declined(
                    "denied", f"Lease {lease.id} has had its max_runtime of {limit}: ask for a new one."
                )
            if ttl:
                self._check_ttl(replace(lease.request, ttl=ttl))
            lease = renewed(lease, now, ttl)
            transaction.change(lease)
        return lease

    def release(self, lease_id: str, stopped: bool = False) -> Lease:
        with self._ledger.write() as transaction:
            before = lease = self._find(transaction, lease_id)
            if lease.live:
                lease = released(lease, self._ledger.clock(), stopped)
            elif stopped:
                lease = replace(lease, stopped=True)
            if lease != before:
                transaction.change(lease)
        if before.live:
            log.info("Released %s", lease.id)
        return lease

    def release_member(self, lease_id: str, member_id: str, stopped: bool = False) -> Lease:
        with self._ledger.write() as transaction:
            before = self._find(transaction, lease_id)
            if member_id not in [member.id for member in before.members_ever]:
                detail = f"Lease {before.id} has no member {quoted(member_id)}: see /leases/{before.id}."
                raise Declined("not_found", detail)
            lease = without_member(before, member_id, self._ledger.clock(), stopped)
            lease = replace(lease, members=with_meeting_ports(self._ledger.fleet, lease.members))
            if not (leader := lease.members[0]).ports:
                detail = (
                    f"{leader.id} would lead, and its node has no free port: give that member back first."
                )
                raise Declined("busy", detail)
            if lease != before:
                transaction.change(lease)
        if lease != before:
            log.info("Released %s of %s", member_id, lease.id)
        return lease

    def set_drain(self, node: str, reason: str | None, gpu: str | None = None) -> None:
        """A reason, even an empty one, drains the node or its card of this index or UUID. None lifts it."""
        with self._ledger.write() as transaction:
            catalog = self._ledger.fleet.catalog
            if node not in catalog.row_of:
                raise no_such_node(node)
            subject = Drained("node", node)
            if gpu is not None:
                cards = [each for each in catalog.specs[catalog.row_of[node]].gpus if not each.parent]
                named = [
                    each.uuid for each in cards if gpu.casefold() in (str(each.index), each.uuid.casefold())
                ]
                if len(named) != 1:
                    raise Declined(
                        "not_found", f"Node {quoted(node)} has no one card {quoted(gpu)}: give its UUID."
                    )
                subject = Drained("gpu", named[0])
            transaction.set_drain(subject, reason)
        log.info("The %s %r is %s", *subject, "back in service" if reason is None else "drained")

    def _grant(
        self,
        decide: Callable[[Fleet, float], Placement | Refusal],
        user: str,
        idempotency: Idempotency | None,
    ) -> Granted | Refusal:
        """The one function that commits a grant."""
        with self._ledger.write() as transaction:
            if idempotency and (earlier := transaction.lease_with_key(user, idempotency.key)):
                lease, digest = earlier
                if digest != idempotency.digest:
                    detail = "This Idempotency-Key was used for a different request: use a new key."
                    raise Declined("idempotency_mismatch", detail)
                return Granted(lease, repeated=True)
            now = self._ledger.clock()
            outcome = decide(self._ledger.fleet, now)
            if isinstance(outcome, Refusal):
                return outcome
            lease = granted(_new_id(), outcome.request, outcome.members, now)
            transaction.add(lease, idempotency)
        log.info("Granted %s to %r, led by %r", lease.id, user, lease.members[0].node)
        return Granted(lease, search_exhausted=outcome.search_exhausted)

    def _find(self, transaction: Transaction, lease_id: str) -> Lease:
        lease = self._ledger.holdings.leases.get(lease_id) or transaction.lease(lease_id)
        if lease is None:
            raise no_such_lease(lease_id)
        return lease

    def _check_ttl(self, request: Request) -> None:
        """A new ttl on renewal is no way round a rule that denies long ones."""
        policy = self._ledger.fleet.catalog.policy
        about_ttl = tuple(rule for rule in policy.rules if any(each.field == "ttl" for each in rule.when))
        terms = terms_for(replace(policy, rules=about_ttl), request)
        if isinstance(terms, Refusal) and terms.code == "denied":
            raise Declined("denied", terms.detail)


def _keyed(key: str | None, asked: Request | Adoption) -> Idempotency | None:
    return Idempotency(key, hashlib.sha256(as_json(asked).encode()).hexdigest()) if key else None


def _new_id() -> str:
    number = secrets.randbits(64)
    return "".join(_ID_ALPHABET[number // 30**digit % 30] for digit in range(10))
