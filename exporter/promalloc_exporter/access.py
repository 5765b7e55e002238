"""Decides who may scrape: by the caller's address, and by a token if one is required."""

import hmac
import logging
import math
import re
import socket
import time
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

Subnet = IPv4Network | IPv6Network

# ipaddress's `is_private` will not do: it omits 100.64.0.0/10, and includes ranges that the internet routes.
PRIVATE_SUBNETS = tuple(
    ip_network(text)
    for text in (
        *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16"),
        *("::1/128", "fc00::/7", "fe80::/10"),
    )
)
MAX_TOKEN_LENGTH = 4096
SECONDS_BETWEEN_WARNINGS = 600.0


class TokenError(Exception):
    """A token is missing, unreadable or malformed. The message never contains the token."""


def read_token(path: Path) -> str:
    """Returns the token in a file, without the BOM or line ending that an editor may have added."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return validate_token(file.read(MAX_TOKEN_LENGTH), source=str(path))
    except OSError as error:
        raise TokenError(f"cannot read {path}: {error.strerror}") from None


def validate_token(text: str, *, source: str) -> str:
    """Returns the text without surrounding whitespace. Raises TokenError unless it is safe in a header."""
    if not re.fullmatch(r"[!-~]*", text.strip()):
        raise TokenError(f"{source} must hold a token and no more")
    return text.strip()


class ScrapeAuthorizer:
    """Checks each caller's address and token, and logs the refusals."""

    def __init__(self, allowed: Sequence[Subnet] = (), token_file: Path | None = None) -> None:
        self._subnets = (*PRIVATE_SUBNETS, *allowed)
        self._token_file = token_file
        self._warned_at: dict[str, float] = {}

    def allows_address(self, host: str) -> bool:
        """Returns whether the address is private, in one of this machine's subnets, or added with --allow."""
        address = ip_address(host)
        if isinstance(address, IPv6Address) and address.ipv4_mapped:  # IPv4 callers look like this on [::]
            address = address.ipv4_mapped
        # The machine's own subnets are read each time, because DHCP may change them.
        if any(address in net for net in self._subnets) or any(address in net for net in _own_subnets()):
            return True
        self._warn("address", f"refused {address}; if it should read the metrics, add --allow {address}")
        return False

    def required_token(self) -> str | None:
        """Returns the token that scrapes must send, or None if they need none. Raises TokenError."""
        if self._token_file is None:
            return None
        if token := read_token(self._token_file):
            return token
        raise TokenError(f"{self._token_file} is empty; write the token for scrapes into it")

    def allows_authorization(self, header: str) -> bool:
        """Checks an Authorization header. While the token file is unusable, every header is refused."""
        try:
            token = self.required_token()
        except TokenError as error:
            self._warn("token file", f"refusing every scrape: {error}")
            return False
        scheme, _, sent = header.strip().partition(" ")
        if token is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode(), token.encode())
        ):
            return True
        self._warn("token", f"refused a scrape that did not send the token in {self._token_file}")
        return False

    def _warn(self, kind: str, message: str) -> None:
        # Anyone can cause a refusal, so warnings are rate-limited to keep the log from filling.
        now = time.monotonic()
        if now - self._warned_at.get(kind, -math.inf) >= SECONDS_BETWEEN_WARNINGS:
            self._warned_at[kind] = now
            log.warning("%s", message)


def _own_subnets() -> Iterator[Subnet]:
    for entries in psutil.net_if_addrs().values():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask:
                prefix = int(ip_address(entry.netmask)).bit_count()
                yield ip_network((entry.address.partition("%")[0], prefix), strict=False)
