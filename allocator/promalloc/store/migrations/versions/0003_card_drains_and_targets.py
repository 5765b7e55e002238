"""Drains of single cards, and the exporters that were accepted or rejected."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "card_drains",
        Column("uuid", Text, primary_key=True),
        Column("reason", Text),
        Column("revision", BigInteger, nullable=False),
    )
    op.create_table(
        "targets",
        Column("address", Text, primary_key=True),
        Column("node", Text, nullable=False),
        Column("accepted", Boolean, nullable=False),
        Column("decided_at", Double, nullable=False),
    )
