"""Defines the current tables. Any change here needs a migration. Times are Unix seconds."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text, false, text

metadata = MetaData()
_KEYED = text("idempotency_key IS NOT NULL")

# One row. Every write raises it and stamps what it changed, so other writers can catch up.
revision = Table(
    "revision",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("number", BigInteger, nullable=False),
    Column("pruned", BigInteger, nullable=False, server_default="0"),  # the highest that a deleted lease had
)

leases = Table(
    "leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("serial", BigInteger, nullable=False),  # the revision that made it: the order of lists
    Column("revision", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("user_name", Text, nullable=False),
    Column("team", Text),
    Column("job", Text),
    Column("request", Text, nullable=False),
    Column("members", Text, nullable=False),
    Column("granted_at", Double),
    Column("expires_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("stopped", Boolean, nullable=False),
    Column("idempotency_key", Text),
    Column("request_digest", Text),
    Column("returned", Text),
    Column("idle_since", Double),
    Column("idle_seen_at", Double),
    Column("end_reason", Text),
    Column("waiting", Text),
    Column("exit_code", Integer),
    Column("usage_summary", Text),
    Column("notice", Text),
    Column("outlasted_hold", Boolean, nullable=False, server_default=false()),
    Column("warning", Text),
    Column("asked", Text),  # the request before the rules were applied; null if they changed nothing
    Index("leases_by_serial", "serial"),
    Index("leases_by_revision", "revision"),
    Index("leases_by_end", "ended_at", "expires_at"),
    Index(
        "leases_by_key",
        "user_name",
        "idempotency_key",
        unique=True,
        sqlite_where=_KEYED,
        postgresql_where=_KEYED,
    ),
)

nodes = Table(
    "nodes",
    metadata,
    Column("name", Text, primary_key=True),
    Column("spec", Text, nullable=False),
    Column("seen_at", Double),
)

drains = Table(
    "drains",
    metadata,
    Column("node", Text, primary_key=True),
    Column("reason", Text),  # null once the drain is lifted
    Column("revision", BigInteger, nullable=False),
)

gpu_drains = Table(
    "card_drains",
    metadata,
    Column("uuid", Text, primary_key=True),
    Column("reason", Text),  # null once the drain is lifted
    Column("revision", BigInteger, nullable=False),
)

# Reservations and planned maintenance.
bookings = Table(
    "bookings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("ended_at", Double),
    Column("content", Text, nullable=False),
    Index("bookings_by_revision", "revision"),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("time", Double, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("kind", "action", "subject")),
    *(
        Column(name, Text)
        for name in ("before", "after", "reason", "actor", "node", "gpu", "user_name", "team")
    ),
    Index("events_by_subject", "subject"),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("content", Text, nullable=False),
    Index("tokens_by_revision", "revision"),
)

# Totals that outlast the leases. `day` counts UTC days from 1970. A name that is missing or unknown is "".
gpu_time = Table(
    "gpu_time",
    metadata,
    Column("day", Integer, primary_key=True, autoincrement=False),
    Column("user_name", Text, primary_key=True),
    Column("team", Text, primary_key=True),
    Column("gpu_model", Text, primary_key=True),
    Column("granted", Double, nullable=False),  # this and the rest are GPU-seconds
    Column("measured", Double, nullable=False),  # the part of `granted` that had a reading
    *(Column(name, Double, nullable=False) for name in ("used", "hand_started", "idle", "unavailable")),
)

# One row: the time up to which `gpu_time` has been counted.
meter = Table(
    "meter",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("counted_until", Double, nullable=False),
)

targets = Table(
    "targets",
    metadata,
    Column("address", Text, primary_key=True),
    Column("node", Text, nullable=False),  # as it was announced
    Column("accepted", Boolean, nullable=False),
    Column("decided_at", Double, nullable=False),
)

# Exporters that announced themselves and wait for a decision.
newcomers = Table(
    "newcomers",
    metadata,
    Column("address", Text, primary_key=True),
    Column("node", Text, nullable=False),
    Column("since", Double, nullable=False),
    Column("heard_at", Double, nullable=False),
)
