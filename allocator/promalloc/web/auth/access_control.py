"""The one hook that every request passes: origin, token, rate, role, and whose lease it is."""

from dataclasses import dataclass
from typing import Any

from flask import g, request

from promalloc.model.units import quoted
from promalloc.service.errors import no_such_lease
from promalloc.service.service import Service
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.origins import is_from_another_site, is_own_host
from promalloc.web.auth.rates import RateLimiter
from promalloc.web.auth.tokens import Role, Token
from promalloc.web.failures import RETRY_AFTER
from promalloc.web.permissions import OPEN, OWNED, ROLES
from promalloc.web.problems import Problem


@dataclass(frozen=True)
class AccessControl:
    keyring: Keyring | None = None
    """Without one, every caller may do everything."""
    limiter: RateLimiter | None = None
    host_names: frozenset[str] | None = frozenset()
    """What Host may be, beside an address and localhost. None allows any."""

    def before_request(self, service: Service) -> None:
        g.token = token = self.admit(request.environ, request.endpoint)
        if token and request.endpoint in OWNED and token.role is not Role.ADMIN:
            _check_owner(token, service, (request.view_args or {})["lease_id"])

    def admit(self, environ: dict[str, Any], endpoint: str | None) -> Token | None:
        """All but whose lease it is."""
        self._check_origin(environ)
        if self.keyring is None:
            self._check_rate(environ.get("REMOTE_ADDR"), None, endpoint)
            return None
        scheme, _, secret = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        token = self.keyring.find(secret) if secret else None
        # All nodes may share one token.
        if token is None or token.role is Role.NODE:
            self._check_rate(environ.get("REMOTE_ADDR"), None, endpoint)
        else:
            self._check_rate(None, token.user, endpoint)
        if endpoint in OPEN:
            return token
        if token is None:
            raise _unknown_caller(self.keyring, bool(secret))
        if endpoint is not None:  # else Flask answers 404 or 405
            _check_role(token, endpoint)
        return token

    def _check_origin(self, environ: dict[str, Any]) -> None:
        host = environ.get("HTTP_HOST")
        if host and self.host_names is not None and not is_own_host(host, self.host_names):
            raise Problem(
                "denied",
                f"The allocator does not answer to the name {quoted(host)}: "
                "call it by its address, or start it with --allow-host NAME.",
            )
        if is_from_another_site(environ):
            raise Problem("denied", "A web page of another site may not call the allocator.")

    def _check_rate(self, address: str | None, user: str | None, endpoint: str | None) -> None:
        if self.limiter is None or endpoint == "health.healthy":
            return
        # Renewals are counted apart, so that a runaway script does not cost its user their leases.
        if delay := self.limiter.delay((address, user, endpoint == "leases.renew")):
            caller = address if user is None else quoted(user)
            detail = (
                f"{caller} makes over {self.limiter.per_second} calls a second (--rate-limit): slow down."
            )
            raise Problem("rate_limited", detail, delay)


def token_file_unusable() -> Problem:
    """Not 401, which would tell a job that holds a good token to give up."""
    detail = "The allocator cannot use its token file, and accepts no token: its log has the cause."
    return Problem("store_unavailable", detail, RETRY_AFTER)


def _unknown_caller(keyring: Keyring, sent_token: bool) -> Problem:
    if not sent_token:
        detail = "This allocator needs a token: set PROMALLOC_TOKEN, or send Authorization: Bearer TOKEN."
        return Problem("unauthenticated", detail)
    if keyring.problem:
        return token_file_unusable()
    if keyring.warning:  # the damaged line may be this token's, so its job must not give up
        detail = (
            "The token is not known. It was revoked, or it is on a damaged line of the allocator's "
            "token file: ask an admin to run `promalloc tokens list`."
        )
        return Problem("store_unavailable", detail, RETRY_AFTER)
    return Problem("unauthenticated", "The token is not known, or was revoked: ask an admin for a new one.")


def _check_role(token: Token, endpoint: str) -> None:
    if token.role not in (roles := ROLES.get(endpoint, ())):
        needed = f"needs the role {' or '.join(roles)}" if roles else "is open to no role"
        raise Problem("denied", f"This call {needed}, and the token's is {token.role}.")


def _check_owner(token: Token, service: Service, lease_id: str) -> None:
    # No lock: a lease never changes hands.
    lease = service.state.lease(lease_id) or service.leases.get(lease_id)
    if lease is None:
        raise no_such_lease(lease_id)
    if lease.request.user != token.user:
        raise Problem(
            "denied",
            f"Lease {lease.id} belongs to {quoted(lease.request.user)}, and the token to "
            f"{quoted(token.user)}: only its owner or an admin may change it.",
        )
