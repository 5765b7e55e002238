"""The names and addresses by which other machines may call this one."""

import re
import socket
from ipaddress import ip_address

import psutil

from promalloc.model.addresses import as_ip, unmapped_ip
from promalloc_exporter.host.address import default_address

_DNS_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def own_names() -> list[str]:
    """Returns the machine's host names, short and in full, and the addresses of all its interfaces."""
    host = socket.gethostname()
    names = ("localhost", host, host.partition(".")[0], socket.getfqdn(host))
    return [*filter(fits_certificate, map(str.lower, names)), "127.0.0.1", "::1", *_interface_addresses()]


def fits_certificate(name: str) -> bool:
    return bool(as_ip(name) or (len(name) <= 253 and _DNS_NAME.fullmatch(name)))


def public_host(listen_host: str) -> str:
    """Returns the address or name at which other machines reach a listener."""
    if listen_host != "::":
        return default_address(listen_host)
    # The allocator's listener on :: takes no IPv4 connections.
    return next((each for each in _interface_addresses() if ":" in each), "::1")


def leads_only_to_loopback(host: str) -> bool:
    """Says whether a name or address stays on this machine, as a host name on Debian does (127.0.1.1)."""
    try:
        found = socket.getaddrinfo(host, None, socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError):
        return False
    return all(unmapped_ip(str(endpoint[0])).is_loopback for *_, endpoint in found)


def _interface_addresses() -> list[str]:
    entries = (entry for each in psutil.net_if_addrs().values() for entry in each)
    addresses = (
        ip_address(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)
    )
    return [str(each) for each in addresses if not (each.is_loopback or each.is_link_local)]
