"""A job's exit code, and the summary of what its lease used."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("leases", Column("exit_code", Integer))
    op.add_column("leases", Column("usage_summary", Text))
