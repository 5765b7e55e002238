"""A token says who its bearer is. Only the hash of its secret is kept."""

import hashlib
import secrets
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

_PREFIX = "pma_"  # lets a scanner of repositories and logs recognise one
_Name = Annotated[str, Meta(min_length=1)]


class Role(StrEnum):
    VIEWER = "viewer"
    USER = "user"
    NODE = "node"
    ADMIN = "admin"


class Token(Struct, frozen=True, forbid_unknown_fields=True):
    id: _Name
    role: Role
    user: _Name
    team: _Name | None
    created_at: str
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]


def new_token(role: Role, user: str, team: str | None = None) -> tuple[Token, str]:
    """With its secret, which starts with its id so that a leaked one can be traced and revoked."""
    token_id = secrets.token_hex(5)
    secret = f"{_PREFIX}{token_id}_{secrets.token_hex(24)}"
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Token(token_id, role, user, team, now, digest(secret)), secret


def digest(secret: str) -> str:
    """192 random bits need neither salt nor a slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()
