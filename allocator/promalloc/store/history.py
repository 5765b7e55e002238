"""Reads past requests, for trying a rules file on them."""

from collections.abc import Sequence

from sqlalchemy import Connection, select

from promalloc.model.lease import Lease
from promalloc.model.request import Request
from promalloc.store import tables
from promalloc.store.rows import LEASES, lease_from, request_from

_leases = tables.leases.c


def ids_since(connection: Connection, moment: float, limit: int) -> list[str]:
    """Returns the ids of the latest leases that were granted or queued since a time, oldest first."""
    query = (
        select(_leases.id)
        .where(_leases.granted_at >= moment)
        .order_by(_leases.granted_at.desc(), _leases.serial.desc())
    )
    return list(connection.scalars(query.limit(limit)))[::-1]


def with_requests(connection: Connection, ids: Sequence[str]) -> list[tuple[Request, Lease]]:
    """Returns these leases in order, each with its request as it was before the rules were applied."""
    rows = {
        row.id: row
        for row in connection.execute(LEASES.add_columns(_leases.asked).where(_leases.id.in_(ids)))
    }
    leases = ((row.asked, lease_from(row)) for row in filter(None, map(rows.get, ids)))
    return [(request_from(lease.id, asked) if asked else lease.request, lease) for asked, lease in leases]
