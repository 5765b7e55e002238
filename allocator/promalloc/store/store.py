from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from promalloc.model.hardware import NodeSpec
from promalloc.model.lease import Lease, LeaseState
from promalloc.store import tables
from promalloc.store.backends.opening import open_database
from promalloc.store.errors import as_store_error
from promalloc.store.rows import LEASES, as_json, lease_from, spec_from
from promalloc.store.transaction import Announcement, Decision, Transaction
from promalloc.store.write_connection import WriteConnection

_leases = tables.leases.c
_LAST_SERIAL = 2**63 - 1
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
        self._database = open_database(str(location))
        self._writer = WriteConnection(self._database)

    def close(self) -> None:
        self._writer.close()
        self._database.close()

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Holds the database's write lock, and commits at the end. One thread at a time."""
        with as_store_error(self._database.driver_error):
            try:
                transaction = Transaction(self._writer)
                yield transaction
                transaction.commit()
            except BaseException:
                self._writer.roll_back()
                raise

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with as_store_error(self._database.driver_error), self._database.engine.connect() as connection:
            yield connection

    def revision(self) -> int:
        with self.reading() as connection:
            return connection.scalar(select(tables.revision.c.number)) or 0

    def lease(self, lease_id: str) -> Lease | None:
        with self.reading() as connection:
            row = connection.execute(LEASES.where(_leases.id == lease_id)).first()
        return lease_from(row) if row else None

    def leases(self, wanted: LeaseFilter) -> tuple[list[Lease], int | None]:
        """One page, oldest first, and the `after` of the next page."""
        query = LEASES.add_columns(_leases.serial).where(
            _leases.serial > min(wanted.after, _LAST_SERIAL), _leases.state.in_(wanted.states)
        )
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
            # Not LIKE, which ignores letter case on SQLite.
            without = func.replace(_leases.members, f'"node":{as_json(wanted.node)}', "")
            query = query.where(without != _leases.members)
        with self.reading() as connection:
            rows = connection.execute(query.order_by(_leases.serial).limit(wanted.limit + 1)).all()
        page = rows[: wanted.limit]
        return [lease_from(row) for row in page], page[-1].serial if len(rows) > len(page) else None

    def overdue(self, now: float) -> list[str]:
        with self.reading() as connection:
            query = select(_leases.id).where(_leases.ended_at.is_(None), _leases.expires_at <= now)
            return list(connection.scalars(query))

    def targets(self, prefix: str = "") -> list[Decision]:
        address = tables.targets.c.address
        query = select(tables.targets).where(address.startswith(prefix, autoescape=True))
        with self.reading() as connection:
            return sorted(Decision(*row) for row in connection.execute(query))

    def announcements(self, heard_after: float) -> list[Announcement]:
        waiting = tables.newcomers.c
        query = select(tables.newcomers).where(waiting.heard_at > heard_after)
        with self.reading() as connection:
            rows = connection.execute(query.order_by(waiting.since, waiting.address))
            return [Announcement(*row) for row in rows]

    def accepted_targets(self) -> list[str]:
        return [each.address for each in self.targets() if each.accepted]

    def inventory(self) -> list[tuple[NodeSpec, float | None]]:
        """Each node ever seen whole, and when it was last seen if it has gone since."""
        with self.reading() as connection:
            rows = connection.execute(select(tables.nodes)).all()
        return [(spec_from(row), row.seen_at) for row in rows]
