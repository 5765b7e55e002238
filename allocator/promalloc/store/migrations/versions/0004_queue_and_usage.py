"""Waiting leases, usage totals, pruning, and newcomers that wait."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text, text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("leases", Column("waiting", Text))
    op.create_table(
        "usage",
        Column("day", Integer, primary_key=True, autoincrement=False),
        Column("user_name", Text, primary_key=True),
        Column("team", Text, primary_key=True),
        Column("granted", Double, nullable=False),
        Column("measured", Double, nullable=False),
        Column("used", Double, nullable=False),
    )
    meter = op.create_table(
        "meter",
        Column("id", Integer, primary_key=True, autoincrement=False),
        Column("counted_until", Double, nullable=False),
    )
    op.bulk_insert(meter, [{"id": 1, "counted_until": 0}])
    op.add_column("revision", Column("pruned", BigInteger, nullable=False, server_default="0"))
    op.drop_index("leases_by_key")
    keyed, columns = text("idempotency_key IS NOT NULL"), ["user_name", "idempotency_key"]
    op.create_index(
        "leases_by_key", "leases", columns, unique=True, sqlite_where=keyed, postgresql_where=keyed
    )
    op.create_table(
        "newcomers",
        Column("address", Text, primary_key=True),
        Column("node", Text, nullable=False),
        Column("since", Double, nullable=False),
        Column("heard_at", Double, nullable=False),
    )
