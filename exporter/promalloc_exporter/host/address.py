"""Finds the address at which other nodes reach this one, without sending a packet."""

import ipaddress
import socket
from pathlib import Path

import psutil

WILDCARD_HOSTS = ("0.0.0.0", "::")


def default_address(listen_host: str) -> str:
    """Returns the listening address or, if that is a wildcard, the best address of the running interfaces."""
    if listen_host not in WILDCARD_HOSTS:
        return listen_host
    try:
        routes = Path("/proc/net/route").read_text(errors="replace")
    except OSError:
        routes = ""
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    interfaces = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
        if name in running
    }
    return best_address(interfaces, default_interface(routes))


def default_interface(routes: str) -> str | None:
    """Returns the interface of the lowest-metric default route, given the text of /proc/net/route."""
    defaults = []
    for line in routes.splitlines():
        match line.split():
            case [name, "00000000", _, _, _, _, metric, "00000000", *_] if metric.isdecimal():
                defaults.append((int(metric), name))
    return min(defaults)[1] if defaults else None


def best_address(interfaces: dict[str, list[str]], preferred: str | None) -> str:
    """Returns an address that other machines can reach, or 127.0.0.1 if there is none.

    The preferred interface comes first, and then IPv4 before IPv6.
    """
    candidates = [
        ((name != preferred, address.version), text)
        for name, addresses in interfaces.items()
        for text in addresses
        if not (address := ipaddress.ip_address(text)).is_loopback and not address.is_link_local
    ]
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else "127.0.0.1"
