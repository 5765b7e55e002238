"""Defines tokens, which give their bearer a user, a team and a role. Only the secret's hash is stored."""

import hashlib
import secrets
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

_PREFIX = "pma_"  # lets secret scanners recognise a token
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
    """Returns a new token and its secret. The secret contains the id, so a leaked one can be revoked."""
    token_id = secrets.token_hex(5)
    secret = f"{_PREFIX}{token_id}_{secrets.token_hex(24)}"
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Token(token_id, role, user, team, now, digest(secret)), secret


def digest(secret: str) -> str:
    """Hashes a secret. It has 192 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()
