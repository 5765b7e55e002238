"""Defines tokens, which give their bearer a user, teams and a role. Their fields are a stored format."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

_Name = Annotated[str, Meta(min_length=1)]


class Role(StrEnum):
    VIEWER = "viewer"
    USER = "user"
    NODE = "node"
    ADMIN = "admin"


class Token(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    id: _Name
    role: Role
    user: _Name
    team: _Name | None  # for a request that names none
    created_at: str
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    other_teams: tuple[_Name, ...] = ()
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None

    @property
    def teams(self) -> tuple[str, ...]:
        return (self.team, *self.other_teams) if self.team else self.other_teams

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at.timestamp()


class StoredToken(Struct, frozen=True):
    """A token in the database. A revoked one stays, so that it is refused even if a token file has it."""

    token: Token
    is_revoked: bool = False
