"""What a route may know of the caller that the gate let in."""

from flask import g
from msgspec.structs import replace

from promalloc.model.request import ANONYMOUS, Request
from promalloc.model.units import quoted
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.tokens import Role, Token
from promalloc.web.permissions import READERS
from promalloc.web.problems import Problem


def as_caller(asked: Request, token: Token | None) -> Request:
    """Returns the request with the user and team of the caller's token. Only an admin may name others."""
    if token is None:
        return asked
    if token.role is not Role.ADMIN:
        _check_team(asked.team, token)
        # The user is replaced, not refused: clients send the login name unasked, and it may differ.
        return replace(asked, user=token.user, team=token.team)
    if asked.user in (ANONYMOUS, token.user):
        return replace(asked, user=token.user, team=asked.team or token.team)
    return asked


def _check_team(team: str | None, token: Token) -> None:
    if team is None or team.casefold() == (token.team or "").casefold():
        return
    own = f"is for the team {quoted(token.team)}" if token.team else "has no team"
    raise Problem(
        "denied",
        f"The request names the team {quoted(team)}, but the token of {quoted(token.user)} {own}. "
        f"Leave the team out, or ask an admin for a token for {quoted(team)}.",
    )


def may_read(keyring: Keyring | None) -> bool:
    """For an open route, which says more to those who may read the cluster."""
    return keyring is None or (g.token is not None and g.token.role in READERS)
