"""Stores the usage totals, and the time up to which they have been counted."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import astuple
from sqlalchemy import Connection, func, select, update

from promalloc.cluster.usage.gpu_time import GpuTime, UsageKey, UsageTotals
from promalloc.model.batches import batches
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.store import tables
from promalloc.store.rows import LEASES, lease_from, request_from

_leases, _usage, _meter = tables.leases.c, tables.gpu_time.c, tables.meter.c
_LEASES_PER_READ = 500
# This goes straight to the driver, as SQLAlchemy's work on each row would keep the write lock much longer.
_ADD = (
    f"INSERT INTO gpu_time VALUES ({', '.join('?' * len(_usage))})"
    " ON CONFLICT (day, user_name, team, gpu_model) DO UPDATE SET "
    + ", ".join(f"{name} = gpu_time.{name} + excluded.{name}" for name in GpuTime.__struct_fields__)
)


class UsageFilter(NamedTuple):
    first_day: int
    last_day: int
    user: str | None = None
    team: str | None = None

    def accepts(self, key: UsageKey) -> bool:
        in_time = self.first_day <= key.day <= self.last_day
        return in_time and self.user in (None, key.user) and self.team in (None, key.team)


def counted_until(connection: Connection) -> float:
    return float(connection.execute(select(_meter.counted_until)).scalar_one())


def as_rows(totals: UsageTotals) -> list[tuple[object, ...]]:
    return [(*key, *astuple(time)) for key, time in totals.items()]


def add_window(connection: Connection, start: float, end: float, rows: list[tuple[object, ...]]) -> bool:
    """Adds the usage from `start` to `end`. Returns False instead if another allocator has counted it."""
    advance = update(tables.meter).where(_meter.counted_until == start).values(counted_until=end)
    if not connection.execute(advance).rowcount:
        return False
    if rows:
        mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
        connection.exec_driver_sql(_ADD.replace("?", mark), rows)
    return True


def ended_after(connection: Connection, moment: float) -> Iterator[Lease]:
    """Yields the leases that ended after a time. It reads in batches, since that may be the whole history."""
    ids = connection.scalars(select(_leases.id).where(_leases.ended_at > moment)).all()
    for some in batches(ids, _LEASES_PER_READ):
        query = LEASES.where(_leases.id.in_(some))
        yield from map(lease_from, connection.execute(query).all())


def finished_runs(connection: Connection, after: float, limit: int) -> list[tuple[Request, float, float]]:
    """Returns the request, start and end of the latest leases that ran unpreempted, oldest first."""
    query = select(_leases.id, _leases.request, _leases.granted_at, _leases.ended_at).where(
        _leases.ended_at > max(0, after), _leases.members != "[]", _leases.notice.is_(None)
    )
    rows = connection.execute(query.order_by(_leases.ended_at.desc()).limit(limit)).all()
    return [(request_from(name, request), start, end) for name, request, start, end in reversed(rows)]


def stored_totals(connection: Connection, wanted: UsageFilter, by_day: bool) -> UsageTotals:
    """Returns the totals by user, team and model. Unless `by_day`, all days are summed under the first."""
    names = (_usage.user_name, _usage.team, _usage.gpu_model)
    query = (
        select(func.min(_usage.day), *names, *(func.sum(_usage[name]) for name in GpuTime.__struct_fields__))
        .where(_usage.day.between(wanted.first_day, wanted.last_day))
        .group_by(*names, *([_usage.day] if by_day else []))
    )
    for column, value in ((_usage.user_name, wanted.user), (_usage.team, wanted.team)):
        if value is not None:
            query = query.where(column == value)
    return {UsageKey(*row[:4]): GpuTime(*row[4:]) for row in connection.execute(query)}


def known_owners(connection: Connection) -> list[tuple[str, str]]:
    """Returns each user and team that has ever had GPU time."""
    query = select(_usage.user_name, _usage.team).where(_usage.user_name != "").distinct()
    return [(user, team) for user, team in connection.execute(query)]
