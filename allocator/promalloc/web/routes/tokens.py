"""The routes that add, list and revoke tokens. Their changes are stored, and so hold on all allocators."""

from promalloc.web.auth.access_control import ADMINS, ANY_TOKEN
from promalloc.web.auth.keyring import Keyring
from promalloc.web.errors import HttpProblem
from promalloc.web.route import JsonReply, RouteContext, RouteList
from promalloc.web.schemas.tokens import (
    CallerReply,
    TokenBody,
    TokenList,
    TokenReply,
    TokensQuery,
    token_view,
)

routes = RouteList()


@routes.add("GET /whoami", allow=ANY_TOKEN)
def whoami(context: RouteContext) -> CallerReply:
    """Show the user, teams and role of the caller's token."""
    return {
        "needs_token": context.keyring is not None,
        "token": token_view(context.token) if context.token else None,
    }


@routes.add("GET /tokens", allow=ADMINS)
def list_tokens(context: RouteContext, query: TokensQuery) -> TokenList:
    """List the tokens that are not revoked, from the database and from this allocator's token file."""
    tokens = _keyring(context).all()
    return {"tokens": [token_view(each) for each in tokens if query.user in (None, each.user)], "next": None}


@routes.add("POST /tokens", allow=ADMINS, replies={201: TokenReply})
def add_token(context: RouteContext, body: TokenBody) -> JsonReply:
    """Add a token, by the hash of its secret. It is safe to repeat."""
    token = body.to_token(context.service.ledger.clock())
    if any(each.id == token.id or each.sha256 == token.sha256 for each in _keyring(context).in_file()):
        raise HttpProblem("invalid_request", "The token file has that id or hash: make a new secret.")
    return JsonReply(token_view(context.service.tokens.add(token, context.actor)), 201)


@routes.add("DELETE /tokens/<path:name>", allow=ADMINS, errors=["not_found"])
def revoke_tokens(context: RouteContext, name: str) -> TokenList:
    """Revoke the token with this id, or all tokens of this user, and list them."""
    if not (tokens := [each for each in _keyring(context).all() if name in (each.id, each.user)]):
        # The name is not repeated, since it may be a secret.
        raise HttpProblem("not_found", "No token has that id or user: `promalloc tokens list` shows them.")
    context.service.tokens.revoke(tokens, context.actor)
    return {"tokens": list(map(token_view, tokens)), "next": None}


def _keyring(context: RouteContext) -> Keyring:
    """Returns the allocator's tokens, or refuses the call if it runs without authentication.

    Anyone could otherwise create an admin's token, which would be valid once authentication is turned on.
    """
    if context.keyring is None:
        raise HttpProblem("denied", "This allocator takes no tokens. Start it with --tokens FILE first.")
    return context.keyring
