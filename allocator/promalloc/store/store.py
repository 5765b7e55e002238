"""Opens the lease database, reads from it, and begins the transactions that write to it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection, func, select

from promalloc.model.booking import Booking
from promalloc.model.hardware import NodeSpec
from promalloc.model.lease import Lease, LeaseState
from promalloc.store import newcomers, tables
from promalloc.store.backends.opening import open_database
from promalloc.store.errors import as_store_error
from promalloc.store.rows import LEASES, as_json, booking_from, lease_from, spec_from
from promalloc.store.transaction import Transaction
from promalloc.store.write_connection import WriteConnection

T = TypeVar("T")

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

    @property
    def is_live_only(self) -> bool:
        return all(state in LIVE_STATES for state in self.states)

    def accepts(self, lease: Lease) -> bool:
        """Tests a lease in memory as `Store.leases` tests a row, apart from the paging."""
        request = lease.request
        return (
            lease.state in self.states
            and self.user in (None, request.user)
            and self.team in (None, request.team)
            and self.job in (None, request.job)
            and (self.node is None or any(member.node == self.node for member in lease.members))
        )


class Store:
    """The lease database. Every method raises StoreError when it fails, and reads take no lock."""

    def __init__(self, location: Path | str) -> None:
        self._database = open_database(str(location))
        self._writer = WriteConnection(self._database)

    def close(self) -> None:
        self._writer.close()
        self._database.close()

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        """Holds the database's write lock, and commits at the end of the block. It is not thread-safe."""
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

    def read(self, query: Callable[[Connection], T]) -> T:
        with self.reading() as connection:
            return query(connection)

    def revision(self) -> int:
        with self.reading() as connection:
            return connection.scalar(select(tables.revision.c.number)) or 0

    def lease(self, lease_id: str) -> Lease | None:
        with self.reading() as connection:
            row = connection.execute(LEASES.where(_leases.id == lease_id)).first()
        return lease_from(row) if row else None

    def leases(self, wanted: LeaseFilter) -> tuple[list[Lease], int | None]:
        """Returns one page of leases, oldest first, and the `after` of the next page if there is one."""
        query = LEASES.add_columns(_leases.serial).where(
            _leases.serial > min(wanted.after, _LAST_SERIAL), _leases.state.in_(wanted.states)
        )
        if wanted.is_live_only:
            query = query.where(_leases.ended_at.is_(None))
        for column, value in (
            (_leases.user_name, wanted.user),
            (_leases.team, wanted.team),
            (_leases.job, wanted.job),
        ):
            if value is not None:
                query = query.where(column == value)
        if wanted.node is not None:
            # LIKE would ignore letter case on SQLite.
            without = func.replace(_leases.members, f'"node":{as_json(wanted.node)}', "")
            query = query.where(without != _leases.members)
        with self.reading() as connection:
            rows = connection.execute(query.order_by(_leases.serial).limit(wanted.limit + 1)).all()
        page = rows[: wanted.limit]
        return [lease_from(row) for row in page], page[-1].serial if len(rows) > len(page) else None

    def booking(self, name: str) -> Booking | None:
        with self.reading() as connection:
            content = connection.scalar(select(tables.bookings.c.content).where(tables.bookings.c.id == name))
        return booking_from(name, content) if content else None

    def accepted_targets(self) -> list[str]:
        with self.reading() as connection:
            return [each.address for each in newcomers.decisions(connection) if each.accepted]

    def inventory(self) -> list[tuple[NodeSpec, float | None]]:
        """Returns each node that has had a complete scrape, and for a silent one when it was last seen."""
        with self.reading() as connection:
            rows = connection.execute(select(tables.nodes)).all()
        return [(spec_from(row), row.seen_at) for row in rows]
