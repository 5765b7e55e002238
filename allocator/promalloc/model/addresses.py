"""Network addresses as text."""

from ipaddress import IPv4Address, IPv6Address, ip_address


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_address(listen_host: str, port: int) -> str:
    """Where a program on the same machine reaches this listener."""
    return host_and_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen_host, listen_host), port)


def as_ip(address: str) -> IPv4Address | IPv6Address | None:
    try:
        return None if "%" in address else ip_address(address)  # a zone may be any text
    except ValueError:
        return None


def is_loopback(address: str) -> bool:
    ip = as_ip(address)
    return ip.is_loopback if ip else address.lower() == "localhost"


def unmapped_ip(text: str) -> IPv4Address | IPv6Address:
    """An IPv4 address is one, even if it is written as IPv6."""
    ip = ip_address(text)
    return (ip.ipv4_mapped if isinstance(ip, IPv6Address) else None) or ip
