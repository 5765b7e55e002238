"""How a lease ended and what it used, its notice to leave, and reservations and planned maintenance."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text, false

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("leases", Column("exit_code", Integer))
    op.add_column("leases", Column("usage_summary", Text))
    op.add_column("leases", Column("notice", Text))
    op.add_column("leases", Column("outlasted_hold", Boolean, nullable=False, server_default=false()))
    op.create_table(
        "bookings",
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("ended_at", Double),
        Column("content", Text, nullable=False),
    )
    op.create_index("bookings_by_revision", "bookings", ["revision"])
