"""Waiting leases, and usage totals."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text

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
