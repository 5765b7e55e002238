"""Which nodes are stored, for an allocator that shares its database."""

from collections.abc import Collection

from sqlalchemy import Connection, func, select

from promalloc.core.hardware import NodeSpec
from promalloc.store import tables
from promalloc.store.rows import spec_from

_name = tables.nodes.c.name


def roll(connection: Connection) -> str:
    """A text that changes when a node comes or goes. It is one row, so it is cheap to ask for often."""
    return connection.scalar(select(func.aggregate_strings(_name, "\n"))) or ""


def all_names(connection: Connection) -> set[str]:
    return set(connection.scalars(select(_name)))


def stored_nodes(connection: Connection, names: Collection[str]) -> list[tuple[NodeSpec, float | None]]:
    rows = connection.execute(select(tables.nodes).where(_name.in_(names)))
    return [(spec_from(row), row.seen_at) for row in rows]


def missing(connection: Connection, names: Collection[str]) -> set[str]:
    return set(names).difference(connection.scalars(select(_name).where(_name.in_(names))))
