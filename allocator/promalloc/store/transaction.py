"""What can be read and written while the write lock is held."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from sqlalchemy import Column, Connection, bindparam, delete, insert, or_, select, update

from promalloc.core.hardware import NodeSpec
from promalloc.core.lease import Lease
from promalloc.core.node import Drained
from promalloc.store import tables
from promalloc.store.rows import all_columns, as_json, changing_columns, lease_from

_leases = tables.leases.c
_READ_REVISION = select(tables.revision.c.number)
_WRITE_REVISION = update(tables.revision)
_INSERT_LEASE = insert(tables.leases)
_UPDATE_LEASE = update(tables.leases).where(_leases.id == bindparam("lease_id"))
_LEASE_BY_ID = select(tables.leases).where(_leases.id == bindparam("lease_id"))
_LEASE_BY_KEY = select(tables.leases).where(
    _leases.user_name == bindparam("user"), _leases.idempotency_key == bindparam("key")
)
_DRAIN_KEYS: dict[Literal["node", "gpu"], Column[str]] = {
    "node": tables.drains.c.node,
    "gpu": tables.card_drains.c.uuid,
}


class Decision(NamedTuple):
    """About an exporter that announced itself."""

    address: str
    node: str
    accepted: bool
    decided_at: float


class Idempotency(NamedTuple):
    key: str
    digest: str  # of the request that used the key


class Changes(NamedTuple):
    leases: list[Lease]
    drains: dict[Drained, str | None]  # None where a drain was lifted


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.found_revision: int = connection.execute(_READ_REVISION).scalar_one()
        self.revision: int = self.found_revision
        self.written = Changes([], {})

    @property
    def connection(self) -> Connection:
        """For the tables that have a module of their own."""
        return self._connection

    def changes_since(self, revision: int) -> Changes:
        rows = self._connection.execute(select(tables.leases).where(_leases.revision > revision))
        return Changes([lease_from(row) for row in rows], self._drains_since(revision))

    def current(self, ended_after: float) -> Changes:
        still_counts = or_(_leases.ended_at.is_(None), _leases.ended_at > ended_after)
        rows = self._connection.execute(select(tables.leases).where(still_counts))
        return Changes([lease_from(row) for row in rows], self._drains_since(0))

    def lease(self, lease_id: str) -> Lease | None:
        row = self._connection.execute(_LEASE_BY_ID, {"lease_id": lease_id}).first()
        return lease_from(row) if row else None

    def lease_with_key(self, user: str, key: str) -> tuple[Lease, str] | None:
        """The lease, and the digest of the request that made it."""
        row = self._connection.execute(_LEASE_BY_KEY, {"user": user, "key": key}).first()
        return (lease_from(row), row.request_digest) if row else None

    def add(self, lease: Lease, idempotency: Idempotency | None) -> None:
        revision = self._next_revision()
        key, digest = idempotency or (None, None)
        extra = {"serial": revision, "revision": revision, "idempotency_key": key, "request_digest": digest}
        self._connection.execute(_INSERT_LEASE, all_columns(lease) | extra)
        self.written.leases.append(lease)

    def change(self, lease: Lease) -> None:
        extra = {"lease_id": lease.id, "revision": self._next_revision()}
        self._connection.execute(_UPDATE_LEASE, changing_columns(lease) | extra)
        self.written.leases.append(lease)

    def set_drain(self, subject: Drained, reason: str | None) -> None:
        key = _DRAIN_KEYS[subject.kind]
        self._connection.execute(delete(key.table).where(key == subject.name))
        row = {key.name: subject.name, "reason": reason, "revision": self._next_revision()}
        self._connection.execute(insert(key.table), row)
        self.written.drains[subject] = reason

    def put_target(self, target: Decision) -> None:
        self._connection.execute(delete(tables.targets).where(tables.targets.c.address == target.address))
        self._connection.execute(insert(tables.targets), target._asdict())

    def remove_node(self, name: str) -> None:
        self._connection.execute(delete(tables.nodes).where(tables.nodes.c.name == name))

    def put_nodes(self, nodes: Iterable[tuple[NodeSpec, float | None]]) -> None:
        rows = [{"name": spec.name, "spec": as_json(spec), "seen_at": seen_at} for spec, seen_at in nodes]
        self._connection.execute(delete(tables.nodes).where(tables.nodes.c.name == bindparam("name")), rows)
        self._connection.execute(insert(tables.nodes), rows)

    def probe(self) -> None:
        """Makes the commit write something, to learn whether writing works."""
        self._next_revision()

    def commit(self) -> None:
        if self.revision != self.found_revision:
            self._connection.execute(_WRITE_REVISION, {"number": self.revision})
        self._connection.commit()

    def _next_revision(self) -> int:
        self.revision += 1
        return self.revision

    def _drains_since(self, revision: int) -> dict[Drained, str | None]:
        return {
            Drained(kind, name): reason
            for kind, key in _DRAIN_KEYS.items()
            for name, reason in self._connection.execute(
                select(key, key.table.c.reason).where(key.table.c.revision > revision)
            )
        }
