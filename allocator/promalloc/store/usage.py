"""Stores the usage totals, and the time up to which they have been counted."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import Connection, func, select, update

from promalloc.cluster.usage.gpu_time import GpuTime, UsageKey, UsageTotals
from promalloc.model.batches import batches
from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.store import tables
from promalloc.store.rows import LEASES, lease_from, request_from

_leases, _usage, _meter = tables.leases.c, tables.usage.c, tables.meter.c
_LEASES_PER_READ = 500
# This goes straight to the driver, as SQLAlchemy's work on each row would keep the write lock much longer.
_ADD = (
    "INSERT INTO usage (day, user_name, team, granted, measured, used)"
    " VALUES (?, ?, ?, ?, ?, ?)"
    " ON CONFLICT (day, user_name, team) DO UPDATE SET granted = usage.granted + excluded.granted,"
    " measured = usage.measured + excluded.measured, used = usage.used + excluded.used"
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
    return [(*key, time.granted, time.measured, time.used) for key, time in totals.items()]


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
    """Returns the totals by user and team. Unless `by_day`, all days are summed under the first one."""
    names = (_usage.user_name, _usage.team)
    sums = map(func.sum, (_usage.granted, _usage.measured, _usage.used))
    query = (
        select(func.min(_usage.day), *names, *sums)
        .where(_usage.day.between(wanted.first_day, wanted.last_day))
        .group_by(*names, *([_usage.day] if by_day else []))
    )
    for column, value in zip(names, (wanted.user, wanted.team), strict=True):
        if value is not None:
            query = query.where(column == value)
    return {UsageKey(*row[:3]): GpuTime(*row[3:]) for row in connection.execute(query)}
