"""Parses and checks option values. Error messages never repeat a value, since it may contain a secret."""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from urllib.parse import urlsplit

import click

from promalloc.model.addresses import unmapped_ip
from promalloc_exporter.names import DEFAULT_PORT

DEFAULT_LISTEN = "127.0.0.1:10836"
CommandDecorator = Callable[[Callable[..., None]], Callable[..., None]]

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*))(?::([0-9]{1,5}))?", re.ASCII)
_LOOPBACK_WITH_ZONE = re.compile(r"^\[([0:]+1)%[\w.-]+\]")  # ::1 is the same address in any zone


def with_options(*options: CommandDecorator) -> CommandDecorator:
    """Returns one decorator that adds all the options, in the order that --help should list them."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def listen_address(text: str) -> tuple[str, int]:
    """Parses HOST:PORT. An empty host means every IPv4 interface."""
    match = _ADDRESS.fullmatch(_LOOPBACK_WITH_ZONE.sub(r"[\1]", text.strip()))
    if not match or not match[3] or int(match[3]) > 65535:
        raise click.BadParameter("write HOST:PORT, such as 127.0.0.1:10836 or [::1]:10836")
    return _canonical_host(match[1] or match[2] or "0.0.0.0"), int(match[3])


def certificate_name(text: str) -> str:
    return _canonical_host(text.strip().removeprefix("[").removesuffix("]"))


def _canonical_host(host: str) -> str:
    """Normalizes a host, so that LOCALHOST, 127.1 and ::ffff:127.0.0.1 are recognized as loopback."""
    with suppress(ValueError):
        return str(unmapped_ip(host))
    if re.fullmatch(r"[0-9.]+", host):
        with suppress(OSError):
            return socket.inet_ntoa(socket.inet_aton(host))
    return host.lower().removesuffix(".") or host


def exporter_addresses(texts: tuple[str, ...]) -> list[str]:
    """Parses the values of --scrape into distinct [https://]HOST:PORT[/PREFIX] addresses."""
    addresses = []
    for text in " ".join(texts).replace(",", " ").split():
        scheme = "https://" if text.startswith("https://") else ""
        target = text.removeprefix(scheme or "http://").removesuffix("/metrics").removesuffix("/")
        address, slash, prefix = target.partition("/")
        match = _ADDRESS.fullmatch(address) if re.fullmatch(r"[\w./-]*", prefix, re.ASCII) else None
        if not match or not (match[1] or match[2]) or not 0 < int(match[3] or 1) <= 65535:
            raise click.BadParameter(
                f"write [https://]HOST:PORT, such as gpu-1:{DEFAULT_PORT}", param_hint="--scrape"
            )
        addresses.append(scheme + (address if match[3] else f"{address}:{DEFAULT_PORT}") + slash + prefix)
    return list(dict.fromkeys(addresses))


def prometheus_url(text: str) -> str:
    url = text.strip() if "://" in text else f"http://{text.strip()}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment:
        raise click.BadParameter(
            "write http[s]://HOST:PORT[/PREFIX]; in a password, write / ? # as %2F %3F %23, or use a file"
        )
    return url


def host_name(text: str) -> str:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not match[2]:
        raise click.BadParameter("write one host name, such as head.example.org")
    return match[2]


def user_or_team_name(text: str) -> str:
    """Checks a user or team name against the limits that the API sets."""
    if not 0 < len(text.strip()) <= 253 or not text.strip().isprintable():
        raise click.BadParameter("write 1 to 253 printable characters")
    return text.strip()


def header(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"\s*([\w-]+)\s*[:=]\s*([!-~][ -~]*?)\s*", text, re.ASCII)
    if not match:
        raise click.BadParameter("write 'NAME: VALUE', in printable ASCII")
    return match[1], match[2]
