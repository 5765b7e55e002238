"""Decides who may make a call. Every request is checked for its origin, token, rate and role."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.request import ANONYMOUS, Request
from promalloc.model.token import Role, Token
from promalloc.model.units import quoted
from promalloc.service.errors import no_such_lease
from promalloc.service.service import Service
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.rates import RateLimiter
from promalloc.web.errors import HttpProblem

_HOST = re.compile(r"(?:(?P<ip>\[[0-9a-f:.]+\]|[0-9]+(?:\.[0-9]+){3})|(?P<name>[\w.-]+?)\.?)(?::[0-9]*)?")


class Permission(NamedTuple):
    """Who may call a route when the allocator has tokens, and which rate limit counts the calls."""

    roles: tuple[Role, ...] | None  # None means that no token is needed
    own_lease_only: bool = False  # only an admin may name another user's lease in <lease_id>
    rate_bucket: str | None = "calls"  # a caller has a separate limit for each bucket; None has no limit
    # An expired token may still make this call, but only for its own user's leases.
    serves_running_job: bool = False

    def includes(self, role: Role) -> bool:
        return self.roles is None or role in self.roles


PUBLIC = Permission(None)
READERS = Permission((Role.VIEWER, Role.USER, Role.ADMIN))
JOB_READERS = READERS._replace(serves_running_job=True)
USERS = Permission((Role.USER, Role.ADMIN))
LEASE_OWNER = Permission(USERS.roles, own_lease_only=True, serves_running_job=True)
EXPORTERS = Permission((Role.NODE, Role.ADMIN))
ADMINS = Permission((Role.ADMIN,))
ANY_TOKEN = Permission(tuple(Role))


@dataclass(frozen=True)
class AccessControl:
    """One allocator's access settings."""

    keyring: Keyring | None = None  # without one, every caller may do everything
    limiter: RateLimiter | None = None
    host_names: frozenset[str] | None = frozenset()  # for Host, besides IPs and localhost; None allows any

    def admit(self, environ: Mapping[str, str], permission: Permission | None) -> Token | None:
        """Checks origin, token, rate and role, and returns the token. Lease ownership is checked apart.

        `permission` is None if no route matches: only a caller with a token may then learn that.
        """
        permission = permission or ANY_TOKEN
        self._check_origin(environ)
        scheme, _, secret = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        token = self.keyring.find(secret) if secret and self.keyring is not None else None
        self._check_rate(environ.get("REMOTE_ADDR"), token, permission.rate_bucket)
        if self.keyring is None or permission.roles is None:
            return token
        if token is None:
            raise _unknown_caller(self.keyring, bool(secret))
        if self.has_expired(token):
            token = _after_expiry(token, permission)
        if token.role not in permission.roles:
            roles = " or ".join(permission.roles)
            needed = f"needs the role {roles}" if roles else "is open to no role"
            raise HttpProblem("denied", f"This call {needed}, and the token's is {token.role}.")
        return token

    def has_expired(self, token: Token) -> bool:
        return self.keyring is not None and token.has_expired(self.keyring.now())

    def _check_origin(self, environ: Mapping[str, str]) -> None:
        host = environ.get("HTTP_HOST")
        if host and self.host_names is not None and not _is_own_host(host, self.host_names):
            raise HttpProblem(
                "denied",
                f"The allocator does not answer to the name {quoted(host)}: "
                "call it by its address, or start it with --allow-host NAME.",
            )
        if _is_from_another_site(environ):
            raise HttpProblem("denied", "A web page of another site may not call the allocator.")

    def _check_rate(self, address: str | None, token: Token | None, bucket: str | None) -> None:
        if self.limiter is None or bucket is None:
            return
        # Nodes are counted by address, because they may all share one token.
        user = token.user if token and token.role is not Role.NODE else None
        if delay := self.limiter.delay((None if user else address, user, bucket)):
            caller, limit = quoted(user) if user else address, self.limiter.per_second
            detail = f"{caller} makes over {limit} calls a second (--rate-limit): slow down."
            raise HttpProblem("rate_limited", detail, delay)


def _after_expiry(token: Token, permission: Permission) -> Token:
    """Returns what is left of an expired token's rights. Expiry must end no running job."""
    if not permission.serves_running_job or token.role not in (Role.USER, Role.ADMIN):
        detail = f"The token expired on {token.expires_at:%Y-%m-%d at %H:%M %Z}: ask an admin for a new one."
        raise HttpProblem("unauthenticated", detail)
    return replace(token, role=Role.USER)


def check_lease_owner(service: Service, token: Token, lease_id: str) -> None:
    """Raises a problem unless the token is an admin's or the lease owner's."""
    if token.role is Role.ADMIN:
        return
    # A lease never changes its owner, so this need not be checked again in the write.
    lease = service.state.lease(lease_id) or service.leases.get(lease_id)
    if lease is None:
        raise no_such_lease(lease_id)
    if lease.request.user != token.user:
        raise HttpProblem(
            "denied",
            f"Lease {lease.id} belongs to {quoted(lease.request.user)}, and the token to "
            f"{quoted(token.user)}: only its owner or an admin may change it.",
        )


def with_caller_identity(request: Request, token: Token | None) -> Request:
    """Returns the request with the user and team of the caller's token. Only an admin may name others."""
    if token is None:
        return request
    if token.role is not Role.ADMIN:
        # The user is replaced, not refused: clients send the login name by default, and it may differ.
        max_priority = 0 if (request.priority or 0) > 0 else None  # a rule may raise it
        return replace(
            request, user=token.user, team=_own_team(request.team, token), max_priority=max_priority
        )
    if request.user in (ANONYMOUS, token.user):
        return replace(request, user=token.user, team=request.team or token.team)
    return request


def _own_team(team: str | None, token: Token) -> str | None:
    """Returns the token's team that a request picks, which is the first if it names none."""
    if team is None:
        return token.team
    if picked := next((each for each in token.teams if each.casefold() == team.casefold()), None):
        return picked
    teams = f"the team{'s' if token.teams[1:] else ''} {', '.join(map(quoted, token.teams))}"
    own = f"is for {teams}" if token.teams else "has no team"
    raise HttpProblem(
        "denied",
        f"The request names the team {quoted(team)}, but the token of {quoted(token.user)} {own}. "
        f"Leave the team out, or ask an admin for a token for {quoted(team)}.",
    )


def token_file_unusable() -> HttpProblem:
    """Returns a 503. A 401 would make a job that holds a good token give up its lease."""
    detail = "The allocator cannot use its token file, and accepts no token: its log has the cause."
    return HttpProblem("store_unavailable", detail)


def _unknown_caller(keyring: Keyring, sent_token: bool) -> HttpProblem:
    if not sent_token:
        detail = "This allocator needs a token: set PROMALLOC_TOKEN, or send Authorization: Bearer TOKEN."
        return HttpProblem("unauthenticated", detail)
    if keyring.problem:
        return token_file_unusable()
    if keyring.warning:  # the damaged line may be this token's, so its job must not give up
        detail = (
            "The token is not known. It was revoked, or it is on a damaged line of the allocator's "
            "token file: ask an admin to run `promalloc tokens list`."
        )
        return HttpProblem("store_unavailable", detail)
    return HttpProblem(
        "unauthenticated", "The token is not known, or was revoked: ask an admin for a new one."
    )


def _is_own_host(header: str, names: Set[str]) -> bool:
    """Checks the Host header against DNS rebinding, where a web page points its own name at this host."""
    match = _HOST.fullmatch(header.lower())
    return bool(match and (match["ip"] or match["name"] == "localhost" or match["name"] in names))


def _is_from_another_site(environ: Mapping[str, str]) -> bool:
    """Returns whether a browser makes this call for another site's page. Only browsers send these headers."""
    site = environ.get("HTTP_SEC_FETCH_SITE")
    if site in ("same-origin", "none"):
        return False
    if site is not None:
        # Following a link is safe, because the linking page cannot read the reply.
        return not (environ["REQUEST_METHOD"] == "GET" and environ.get("HTTP_SEC_FETCH_DEST") == "document")
    # Over plain HTTP, a browser sends Sec-Fetch-Site to loopback only.
    origin = environ.get("HTTP_ORIGIN")
    return origin is not None and origin.partition("://")[2].lower() != environ.get("HTTP_HOST", "?").lower()
