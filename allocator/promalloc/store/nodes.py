"""Reads the stored nodes and their drains, which other allocators may have changed."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from promalloc.model.hardware import NodeSpec
from promalloc.store import tables
from promalloc.store.rows import spec_from

_nodes, _drains = tables.nodes.c, tables.drains.c


def name_list(connection: Connection) -> str:
    """Returns all node names as one text. That is a cheap way to notice when a node comes or goes."""
    return connection.scalar(select(func.aggregate_strings(_nodes.name, "\n"))) or ""


def all_names(connection: Connection) -> set[str]:
    return set(connection.scalars(select(_nodes.name)))


def named(connection: Connection, names: Collection[str]) -> list[tuple[NodeSpec, float | None]]:
    rows = connection.execute(select(tables.nodes).where(_nodes.name.in_(names)))
    return [(spec_from(row), row.seen_at) for row in rows]


def missing(connection: Connection, names: Collection[str]) -> set[str]:
    return set(names).difference(connection.scalars(select(_nodes.name).where(_nodes.name.in_(names))))


class DrainRecord(NamedTuple):
    """The last drain or undrain of a node."""

    reason: str | None = None  # None if it is not drained
    revision: int = 0


def with_faults(connection: Connection, names: Collection[str] | None = None) -> list[NodeSpec]:
    """Returns the stored nodes that have a faulty GPU, out of all nodes or of those named."""
    query = select(tables.nodes).where(_nodes.spec.contains('"faults":['))
    if names is not None:
        query = query.where(_nodes.name.in_(names))
    return [spec_from(row) for row in connection.execute(query)]


def drain_records(connection: Connection, names: Collection[str]) -> dict[str, DrainRecord]:
    query = select(_drains.node, _drains.reason, _drains.revision).where(_drains.node.in_(names))
    found = {name: DrainRecord(reason, revision) for name, reason, revision in connection.execute(query)}
    return {name: found.get(name, DrainRecord()) for name in names}
