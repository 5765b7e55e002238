"""Events, tokens, each lease's request as it was asked and its warning, and all GPU time by model."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("leases", Column("warning", Text))
    op.add_column("leases", Column("asked", Text))
    op.create_table(
        "events",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
        Column("time", Double, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("kind", "action", "subject")),
        *(
            Column(name, Text)
            for name in ("before", "after", "reason", "actor", "node", "gpu", "user_name", "team")
        ),
    )
    op.create_index("events_by_subject", "events", ["subject"])
    op.create_table(
        "tokens",
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("content", Text, nullable=False),
    )
    op.create_index("tokens_by_revision", "tokens", ["revision"])
    # SQLite cannot change a primary key, so the totals move to a new table.
    op.create_table(
        "gpu_time",
        Column("day", Integer, primary_key=True, autoincrement=False),
        *(Column(name, Text, primary_key=True) for name in ("user_name", "team", "gpu_model")),
        *(
            Column(name, Double, nullable=False)
            for name in ("granted", "measured", "used", "hand_started", "idle", "unavailable")
        ),
    )
    op.execute(
        "INSERT INTO gpu_time SELECT day, user_name, team, '', granted, measured, used, 0, 0, 0 FROM usage"
    )
    op.drop_table("usage")
