"""Chooses the ports of a site's programs, and notices those that something else is using."""

import errno
import socket
from collections.abc import Collection, Mapping
from dataclasses import replace

from promalloc.site.layout import Ports, Site, SiteError
from promalloc.site.units import existing_flags, existing_ports

# Only the site's own files name these ports, so another one can be taken without asking.
_MOVABLE = ("prometheus", "alertmanager")


def choose_ports(site: Site, given: Mapping[str, int]) -> tuple[Site, list[str]]:
    """Returns the site with its ports, and what the operator should know about them.

    A program that already has a unit is not checked, since it may itself be what uses its port.
    """
    existing, notes = existing_ports(site.directory), []
    programs = ["exporter"] if site.own_prometheus else list(Ports._fields)
    ports = {name: given.get(name) or existing.get(name) or getattr(Ports(), name) for name in programs}
    for name in (each for each in programs if each not in existing):
        port, taken = ports[name], [site.port, *(ports[each] for each in programs if each != name)]
        is_free = port not in taken and not _is_in_use(site.host if name == "exporter" else "127.0.0.1", port)
        if not is_free and name in _MOVABLE and name not in given:
            ports[name] = _next_free(port, taken)
            notes.append(f"Port {port} is in use, so the site's {name.title()} gets port {ports[name]}.")
            if name == "prometheus":
                notes[-1] += (
                    " To use a Prometheus that you already have, give --prometheus URL and a new DIR."
                )
        elif not is_free and port not in taken:
            notes.append(_in_use(port, name, f"--{name}-port PORT"))
    if len({site.port, *ports.values()}) <= len(ports):
        raise SiteError("two of the site's programs would have the same port: give each its own")
    if not existing_flags(site.directory) and _is_in_use(site.host, site.port):
        notes.append(_in_use(site.port, "allocator", "--listen HOST:PORT"))
    return replace(site, ports=Ports(**ports)), notes


def _in_use(port: int, program: str, flag: str) -> str:
    return (
        f"Port {port} is in use, so the {program} cannot start yet. Stop what is using it, which may be "
        f"`promalloc up`, or run this again with {flag} and a new DIR."
    )


def _next_free(port: int, taken: Collection[int]) -> int:
    return next(
        each for each in range(port + 1, 65536) if each not in taken and not _is_in_use("127.0.0.1", each)
    )


def _is_in_use(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
