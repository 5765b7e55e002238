from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, select

from promalloc.core.hardware import NodeSpec
from promalloc.core.lease import Lease, LeaseState
from promalloc.store import tables
from promalloc.store.errors import as_store_error
from promalloc.store.opening import begin_write, database_path, open_database
from promalloc.store.rows import as_json, lease_from, spec_from
from promalloc.store.transaction import Decision, Transaction

_leases = tables.leases.c
LIVE_STATES = (LeaseState.QUEUED, LeaseState.ACTIVE, LeaseState.ORPHANED)


class LeaseFilter(NamedTuple):
    states: tuple[LeaseState, ...] = LIVE_STATES
    user: str | None = None
    team: str | None = None
    job: str | None = None
    node: str | None = None
    after: int = 0
    limit: int = 1000


class Store:
    """Every method raises StoreError when the database fails. Reads take no lock."""

    def __init__(self, location: Path | str) -> None:
        self._engine = open_database(database_path(str(location)))
        self._writer = self._engine.connect()

    def close(self) -> None:
        self._writer.close()
        self._engine.dispose()

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Holds the database's write lock, and commits at the end. One thread at a time."""
        with as_store_error():
            try:
                begin_write(self._writer)
                transaction = Transaction(self._writer)
                yield transaction
                transaction.commit()
            except BaseException:
                # Through the driver too, since SQLAlchemy takes a failed commit for a finished one.
                self._writer.rollback()
                self._writer.connection.rollback()
                raise

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with as_store_error(), self._engine.connect() as connection:
            yield connection

    def revision(self) -> int:
        with as_store_error(), self._engine.connect() as connection:
            return int(connection.execute(select(tables.revision.c.number)).scalar_one())

    def lease(self, lease_id: str) -> Lease | None:
        with as_store_error(), self._engine.connect() as connection:
            row = connection.execute(select(tables.leases).where(_leases.id == lease_id)).first()
        return lease_from(row) if row else None

    def leases(self, wanted: LeaseFilter) -> tuple[list[Lease], int | None]:
        """One page, oldest first, and the `after` of the next page."""
        query = select(tables.leases).where(_leases.serial > wanted.after, _leases.state.in_(wanted.states))
        if set(wanted.states) <= set(LIVE_STATES):
            query = query.where(_leases.ended_at.is_(None))
        for column, value in (
            (_leases.user_name, wanted.user),
            (_leases.team, wanted.team),
            (_leases.job, wanted.job),
        ):
            if value is not None:
                query = query.where(column == value)
        if wanted.node is not None:
            query = query.where(_leases.members.contains(f'"node":{as_json(wanted.node)}', autoescape=True))
        with as_store_error(), self._engine.connect() as connection:
            rows = connection.execute(query.order_by(_leases.serial).limit(wanted.limit + 1)).all()
        page = rows[: wanted.limit]
        return [lease_from(row) for row in page], page[-1].serial if len(rows) > len(page) else None

    def overdue(self, now: float) -> list[str]:
        with as_store_error(), self._engine.connect() as connection:
            query = select(_leases.id).where(_leases.ended_at.is_(None), _leases.expires_at <= now)
            return list(connection.scalars(query))

    def targets(self, prefix: str = "") -> list[Decision]:
        address = tables.targets.c.address
        query = select(tables.targets).where(address.startswith(prefix, autoescape=True)).order_by(address)
        with as_store_error(), self._engine.connect() as connection:
            return [Decision(*row) for row in connection.execute(query)]

    def accepted_targets(self) -> list[str]:
        return [each.address for each in self.targets() if each.accepted]

    def inventory(self) -> list[tuple[NodeSpec, float | None]]:
        """Each node ever seen whole, and when it was last seen if it has gone since."""
        with as_store_error(), self._engine.connect() as connection:
            rows = connection.execute(select(tables.nodes)).all()
        return [(spec_from(row), row.seen_at) for row in rows]
