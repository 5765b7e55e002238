"""The inputs and replies of the routes for tokens. None of them ever has a token's secret."""

from datetime import UTC, datetime

from pydantic import Field
from typing_extensions import TypedDict

from promalloc.model.request import ANONYMOUS
from promalloc.model.token import Role, Token
from promalloc.web.errors import FieldError, invalid_fields
from promalloc.web.schemas.fields import MAX_CHOICES, Body, MomentField, Query, ShortText, timestamp


class TokenBody(Body):
    """Describes a token to create. The caller generates the secret, and sends only its hash."""

    id: str = Field(pattern="^[0-9a-f]{10}$", description="The id that is part of the secret")
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="The SHA-256 hash of the secret")
    user: ShortText
    role: Role | None = Field(None, strict=False, description="user by default")
    teams: list[ShortText] | None = Field(
        None, max_length=MAX_CHOICES, description="The first is the default"
    )
    expires_at: MomentField | None = None

    def to_token(self, now: float) -> Token:
        if self.user == ANONYMOUS:
            raise invalid_fields(
                FieldError(field="user", message="owns the leases that name no user: choose another")
            )
        if self.expires_at is not None and self.expires_at <= now:
            raise invalid_fields(FieldError(field="expires_at", message="is in the past: give a later time"))
        team, *others = self.teams or [""]
        expires_at = None if self.expires_at is None else datetime.fromtimestamp(int(self.expires_at), UTC)
        role = self.role or Role.USER
        return Token(
            self.id, role, self.user, team or None, timestamp(now), self.sha256, tuple(others), expires_at
        )


class TokensQuery(Query):
    user: ShortText | None = None


class TokenReply(TypedDict):
    id: str
    role: str
    user: str
    team: str | None
    teams: list[str]
    created_at: str
    expires_at: str | None


class TokenList(TypedDict):
    tokens: list[TokenReply]
    next: None


class CallerReply(TypedDict):
    needs_token: bool
    token: TokenReply | None


def token_view(token: Token) -> TokenReply:
    return {
        "id": token.id,
        "role": token.role.value,
        "user": token.user,
        "team": token.team,
        "teams": list(token.teams),
        "created_at": token.created_at,
        "expires_at": timestamp(token.expires_at.timestamp()) if token.expires_at else None,
    }
