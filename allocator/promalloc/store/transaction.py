"""Reads and writes the database while its write lock is held."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import asdict
from sqlalchemy import Column, Connection, Select, bindparam, delete, func, insert, or_, select, update

from promalloc.model.batches import batches
from promalloc.model.booking import Booking
from promalloc.model.event import Event
from promalloc.model.hardware import NodeSpec
from promalloc.model.lease import Lease
from promalloc.model.node import DrainTarget
from promalloc.model.request import Request
from promalloc.model.token import StoredToken
from promalloc.store import tables
from promalloc.store.errors import HistoryLost
from promalloc.store.rows import (
    LEASES,
    all_columns,
    as_json,
    booking_from,
    changing_columns,
    lease_from,
    token_from,
)
from promalloc.store.write_connection import WriteConnection

_leases = tables.leases.c
_INSERT_LEASE = insert(tables.leases)
_UPDATE_LEASE = update(tables.leases).where(_leases.id == bindparam("lease_id"))
_LEASE_BY_ID = LEASES.where(_leases.id == bindparam("lease_id"))
_LEASE_BY_KEY = LEASES.add_columns(_leases.request_digest).where(
    _leases.user_name == bindparam("user"), _leases.idempotency_key == bindparam("key")
)
_WITH_SERIAL = LEASES.add_columns(_leases.serial)
_CHANGED = _WITH_SERIAL.where(_leases.revision > bindparam("since"))
_CURRENT = _WITH_SERIAL.where(or_(_leases.ended_at.is_(None), _leases.ended_at > bindparam("ended_after")))
_bookings = tables.bookings.c
_CHANGED_BOOKINGS = select(_bookings.id, _bookings.content).where(_bookings.revision > bindparam("since"))
_tokens = tables.tokens.c
_CHANGED_TOKENS = select(_tokens.id, _tokens.content).where(_tokens.revision > bindparam("since"))
_INSERT_EVENT = insert(tables.events)
# An event's id is this plus a revision. Clients may still hold ids that were times in milliseconds.
_FIRST_EVENT_ID = 2**42
_NODES_AT_ONCE = 250
_DRAIN_KEYS: dict[Literal["node", "gpu"], Column[str]] = {
    "node": tables.drains.c.node,
    "gpu": tables.gpu_drains.c.uuid,
}
_CHANGED_DRAINS = {
    kind: select(key, key.table.c.reason).where(key.table.c.revision > bindparam("since"))
    for kind, key in _DRAIN_KEYS.items()
}


class Idempotency(NamedTuple):
    key: str
    digest: str  # of the request that used the key


class Changes(NamedTuple):
    leases: list[Lease]
    drains: dict[DrainTarget, str | None]  # None where a drain was lifted
    bookings: Sequence[Booking] = ()
    tokens: Sequence[StoredToken] = ()


class Transaction:
    def __init__(self, writer: WriteConnection) -> None:
        self._writer = writer
        self.found_revision, self._pruned, self.epoch = writer.begin()
        self.revision: int = self.found_revision
        self.serials: dict[str, int] = {}  # of the leases that it added, or returned as changes

    @property
    def connection(self) -> Connection:
        """The transaction's connection, for the tables that have a module of their own."""
        return self._writer.connection

    def follows(self, epoch: str, revision: int) -> bool:
        """Tells whether `changes_since` can update a reader that last saw this epoch and revision.

        It cannot after a restore or a failover, nor once a change that the reader missed has been pruned.
        """
        return epoch == self.epoch and self._pruned <= revision <= self.found_revision

    def changes_since(self, revision: int) -> Changes:
        if not self.follows(self.epoch, revision):
            raise HistoryLost(f"it no longer has every change since revision {revision}")
        leases = self._leases(_CHANGED, {"since": revision})
        return Changes(
            leases, self._drains_since(revision), self._bookings_since(revision), self._tokens_since(revision)
        )

    def current(self, ended_after: float) -> Changes:
        """Returns all drains, bookings, tokens and live leases, and the leases that ended after this time."""
        self._writer.database.allow_long_pause(self._writer.cursor)
        leases = self._leases(_CURRENT, {"ended_after": ended_after})
        return Changes(leases, self._drains_since(0), self._bookings_since(0), self._tokens_since(0))

    def lease(self, lease_id: str) -> Lease | None:
        rows = self._writer.run(_LEASE_BY_ID, {"lease_id": lease_id})
        return lease_from(rows[0]) if rows else None

    def lease_with_key(self, user: str, key: str) -> tuple[Lease, str] | None:
        """Returns the lease with this Idempotency-Key, and the digest of the request that made it."""
        rows = self._writer.run(_LEASE_BY_KEY, {"user": user, "key": key})
        return (lease_from(rows[0]), rows[0][-1]) if rows else None

    def add(self, lease: Lease, idempotency: Idempotency | None, asked: Request | None = None) -> None:
        revision = self._next_revision()
        key, digest = idempotency or (None, None)
        extra = {"serial": revision, "revision": revision, "idempotency_key": key, "request_digest": digest}
        as_asked = as_json(asked) if asked and (asked != lease.request or lease.queued) else None
        self._writer.run(_INSERT_LEASE, all_columns(lease) | extra | {"asked": as_asked})
        self.serials[lease.id] = revision

    def change(self, lease: Lease) -> None:
        extra = {"lease_id": lease.id, "revision": self._next_revision()}
        self._writer.run(_UPDATE_LEASE, changing_columns(lease) | extra)

    def set_drain(self, target: DrainTarget, reason: str | None) -> None:
        key = _DRAIN_KEYS[target.kind]
        self.connection.execute(delete(key.table).where(key == target.name))
        row = {key.name: target.name, "reason": reason, "revision": self._next_revision()}
        self.connection.execute(insert(key.table), row)

    def put_booking(self, booking: Booking) -> None:
        self.connection.execute(delete(tables.bookings).where(_bookings.id == booking.id))
        row = {"id": booking.id, "ended_at": booking.ended_at, "content": as_json(booking)}
        self.connection.execute(insert(tables.bookings), row | {"revision": self._next_revision()})

    def put_token(self, stored: StoredToken) -> None:
        self.connection.execute(delete(tables.tokens).where(_tokens.id == stored.token.id))
        row = {"id": stored.token.id, "revision": self._next_revision(), "content": as_json(stored)}
        self.connection.execute(insert(tables.tokens), row)

    def record(self, event: Event) -> None:
        """Adds an event. Ids rise in the order of the commits, so a reader that pages by them misses none."""
        row = asdict(event) | {"id": _FIRST_EVENT_ID + self._next_revision(), "kind": event.kind.value}
        self._writer.run(_INSERT_EVENT, row)

    def prune_bookings(self, ended_before: float) -> None:
        is_old = _bookings.ended_at < ended_before
        if newest := self.connection.scalar(select(func.max(_bookings.revision)).where(is_old)):
            self._pruned = max(self._pruned, newest)
            self.connection.execute(delete(tables.bookings).where(is_old))
            self.connection.execute(update(tables.revision).values(pruned=self._pruned))

    def prune(self, ended_before: float, limit: int) -> int:
        """Deletes the oldest ended leases whose usage has been counted, and returns how many."""
        counted_until = select(tables.meter.c.counted_until).scalar_subquery()
        old = select(_leases.id, _leases.revision).where(
            _leases.ended_at < ended_before, _leases.ended_at < counted_until
        )
        rows = self.connection.execute(old.order_by(_leases.ended_at).limit(limit)).all()
        if rows:
            self._pruned = max(self._pruned, *(row.revision for row in rows))
            self.connection.execute(delete(tables.leases).where(_leases.id.in_([row.id for row in rows])))
            self.connection.execute(update(tables.revision).values(pruned=self._pruned))
        return len(rows)

    def remove_node(self, name: str) -> None:
        self.connection.execute(delete(tables.nodes).where(tables.nodes.c.name == name))

    def put_nodes(self, nodes: Iterable[tuple[NodeSpec, float | None]]) -> None:
        rows = [{"name": spec.name, "spec": as_json(spec), "seen_at": seen_at} for spec, seen_at in nodes]
        for some in batches(rows, _NODES_AT_ONCE):
            names = [row["name"] for row in some]
            self.connection.execute(delete(tables.nodes).where(tables.nodes.c.name.in_(names)))
            self.connection.execute(insert(tables.nodes).values(some))

    def probe(self) -> None:
        """Makes the commit write something, to learn whether writing works."""
        self._next_revision()

    def commit(self) -> None:
        changed = self.revision != self.found_revision
        self._writer.database.commit(self._writer.cursor, self.revision if changed else None)

    def _next_revision(self) -> int:
        self.revision += 1
        return self.revision

    def _leases(self, query: Select[Any], parameters: dict[str, object]) -> list[Lease]:
        rows = self._writer.run(query, parameters)
        self.serials.update((row[0], row[-1]) for row in rows)
        return [lease_from(row) for row in rows]

    def _bookings_since(self, revision: int) -> list[Booking]:
        return [booking_from(*row) for row in self._writer.run(_CHANGED_BOOKINGS, {"since": revision})]

    def _tokens_since(self, revision: int) -> list[StoredToken]:
        return [token_from(*row) for row in self._writer.run(_CHANGED_TOKENS, {"since": revision})]

    def _drains_since(self, revision: int) -> dict[DrainTarget, str | None]:
        return {
            DrainTarget(kind, name): reason
            for kind, changed in _CHANGED_DRAINS.items()
            for name, reason in self._writer.run(changed, {"since": revision})
        }
