"""Checks the access and TLS options of `serve` and `up`, and refuses unsafe combinations."""

import logging
import socket
from pathlib import Path
from typing import NamedTuple

import click

from promalloc.model.addresses import unmapped_ip
from promalloc.web.auth.access_control import AccessControl
from promalloc.web.auth.keyring import Keyring
from promalloc.web.auth.rates import RateLimiter
from promalloc.web.auth.token_file import TokenFileError
from promalloc.web.http_server import TlsFiles
from promalloc_exporter.tls import CertificateError

log = logging.getLogger("promalloc")


class GuardOptions(NamedTuple):
    """The command-line flags of the same names."""

    tokens: Path | None
    no_auth: bool
    allow_host: tuple[str, ...]
    rate_limit: int
    tls_cert: Path | None
    tls_key: Path | None
    plain_http: bool = False

    def open(self, host: str, listener: socket.socket) -> tuple[AccessControl, TlsFiles | None]:
        """Returns the access control and TLS files for the server. `host` is as it was typed in --listen."""
        if self.tokens and self.no_auth:
            raise click.UsageError("give --tokens FILE or --no-auth, not both")
        if self.tls_cert and self.plain_http:
            raise click.UsageError("give --tls-cert FILE or --plain-http, not both")
        try:
            keyring = Keyring(self.tokens) if self.tokens else None
            tls = TlsFiles.checked(self.tls_cert, self.tls_key)
        except (TokenFileError, CertificateError) as error:
            raise click.ClickException(str(error)) from None
        if keyring is not None and not len(keyring):
            log.warning(
                "%s has no token, so only those in the database work: see `promalloc tokens`", self.tokens
            )
        names = {host, *self.allow_host}
        if not unmapped_ip(listener.getsockname()[0]).is_loopback:
            self._check_exposure(host)
            names |= {socket.gethostname(), socket.gethostname().partition(".")[0]}
        # With tokens, DNS rebinding gains a web page nothing, so any Host header is allowed by default.
        any_name = self.tokens and not self.allow_host
        host_names = None if any_name else frozenset(name.lower().removesuffix(".") for name in names)
        limiter = RateLimiter(self.rate_limit) if self.rate_limit else None
        return AccessControl(keyring, limiter, host_names), tls

    def _check_exposure(self, host: str) -> None:
        """Requires tokens and TLS on an address that other machines can reach, unless a flag waives them."""
        if self.no_auth:
            log.warning("There is no authentication: anyone who can reach %s can take and end leases", host)
        elif not self.tokens:
            raise click.ClickException(
                f"on {host}, anyone who can reach this machine could take and end leases. Give --tokens FILE "
                "(`promalloc tokens create` makes it), or --no-auth if you trust the whole network"
            )
        elif self.plain_http:
            log.warning("Tokens reach %s unencrypted (--plain-http)", host)
        elif not self.tls_cert:
            raise click.ClickException(
                f"on {host}, tokens would cross the network unencrypted. Give --tls-cert and --tls-key "
                "(`promalloc init DIR --listen HOST:PORT` makes a certificate), or give --plain-http if a "
                "proxy or a VPN already encrypts the traffic"
            )
