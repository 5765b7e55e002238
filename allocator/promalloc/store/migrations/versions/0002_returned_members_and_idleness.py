"""Members that were given back, how long a lease has been idle, and why it ended."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("leases", Column("returned", Text))
    op.add_column("leases", Column("idle_since", Double))
    op.add_column("leases", Column("idle_seen_at", Double))
    op.add_column("leases", Column("end_reason", Text))
