"""What a route may know of the caller that the gate let in."""

from flask import g
from msgspec.structs import replace

from promalloc.access.keyring import Keyring
from promalloc.access.tokens import Role, Token
from promalloc.core.request import ANONYMOUS, Request
from promalloc.web.permissions import READERS


def as_caller(asked: Request, token: Token | None) -> Request:
    """The request with the user and team that the caller's token decides."""
    if token is None:
        return asked
    if token.role is not Role.ADMIN:
        # Replaced, not refused: clients send the login name unasked, and it need not be the token's.
        return replace(asked, user=token.user, team=token.team)
    if asked.user in (ANONYMOUS, token.user):
        return replace(asked, user=token.user, team=asked.team or token.team)
    return asked


def may_read(keyring: Keyring | None) -> bool:
    """For an open route, which says more to those who may read the cluster."""
    return keyring is None or (g.token is not None and g.token.role in READERS)
