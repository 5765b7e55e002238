"""Tells the calls that a web page of another site makes through a user's browser."""

import re
from collections.abc import Mapping, Set

_HOST = re.compile(r"(?:(?P<ip>\[[0-9a-f:.]+\]|[0-9]+(?:\.[0-9]+){3})|(?P<name>[\w.-]+?)\.?)(?::[0-9]*)?")


def is_own_host(header: str, names: Set[str]) -> bool:
    """A page can point a name of its own at this machine (DNS rebinding), but not an address."""
    match = _HOST.fullmatch(header.lower())
    return bool(match and (match["ip"] or match["name"] == "localhost" or match["name"] in names))


def is_from_another_site(environ: Mapping[str, str]) -> bool:
    """Browsers set these headers themselves, and other programs send neither."""
    site = environ.get("HTTP_SEC_FETCH_SITE")
    if site in ("same-origin", "none"):
        return False
    if site is not None:
        # A link may lead here: the page that holds it cannot read what opens.
        return not (environ["REQUEST_METHOD"] == "GET" and environ.get("HTTP_SEC_FETCH_DEST") == "document")
    # Over plain HTTP, a browser sends Sec-Fetch-Site to loopback only.
    origin = environ.get("HTTP_ORIGIN")
    return origin is not None and origin.partition("://")[2].lower() != environ.get("HTTP_HOST", "?").lower()
