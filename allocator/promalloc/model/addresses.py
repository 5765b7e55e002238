"""Parses and formats network addresses."""

from ipaddress import IPv4Address, IPv6Address, ip_address


def host_and_port(host: str, port: int) -> str:
    """Returns HOST:PORT, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_address(listen_host: str, port: int) -> str:
    """Returns the address at which a program on the same machine reaches this listener."""
    return host_and_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen_host, listen_host), port)


def as_ip(address: str) -> IPv4Address | IPv6Address | None:
    """Returns the address as an IP address, or None if it is a name."""
    try:
        # An address with an IPv6 zone counts as a name, because ip_address accepts any text after the %.
        return None if "%" in address else ip_address(address)
    except ValueError:
        return None


def is_loopback(address: str) -> bool:
    ip = as_ip(address)
    return ip.is_loopback if ip else address.lower() == "localhost"


def unmapped_ip(text: str) -> IPv4Address | IPv6Address:
    """Parses an IP address, and converts an IPv4-mapped IPv6 address to IPv4."""
    ip = ip_address(text)
    return (ip.ipv4_mapped if isinstance(ip, IPv6Address) else None) or ip
