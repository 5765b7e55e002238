"""Leases, inventory and drains."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    counter = op.create_table(
        "revision",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("number", BigInteger, nullable=False),
    )
    op.bulk_insert(counter, [{"id": 1, "number": 0}])
    op.create_table(
        "leases",
        Column("id", Text, primary_key=True),
        Column("serial", BigInteger, nullable=False),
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
    )
    op.create_index("leases_by_serial", "leases", ["serial"])
    op.create_index("leases_by_revision", "leases", ["revision"])
    op.create_index("leases_by_end", "leases", ["ended_at", "expires_at"])
    op.create_index("leases_by_key", "leases", ["user_name", "idempotency_key"], unique=True)
    op.create_table(
        "nodes",
        Column("name", Text, primary_key=True),
        Column("spec", Text, nullable=False),
        Column("seen_at", Double),
    )
    op.create_table(
        "drains",
        Column("node", Text, primary_key=True),
        Column("reason", Text),
        Column("revision", BigInteger, nullable=False),
    )
