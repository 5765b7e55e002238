"""Defines the paths of a site's files and the addresses of its programs."""

import re
import socket
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

from promalloc.model.addresses import as_ip, host_and_port, is_loopback, local_address, unmapped_ip
from promalloc_exporter.host.address import default_address
from promalloc_exporter.names import DEFAULT_PORT

RULES = "rules.yaml"
RULES_SCHEMA = "rules.schema.json"
PROMETHEUS_CONFIG = "prometheus.yml"
PROMETHEUS_ADDITIONS = "add-to-prometheus.yml"
ALERTS = "alerts"
ALERTMANAGER = "alertmanager"
DASHBOARDS = "grafana/dashboards"
PROVISIONING = "grafana/provisioning"
DATASOURCES = f"{PROVISIONING}/datasources"
UNITS = "systemd"
DATA = "data"
DATABASE = "data/leases.db"
CA_CERTIFICATE = "ca.pem"
SECRETS = "secrets"
CA_KEY = "secrets/ca.key"
ALLOCATOR_PEM = "secrets/allocator.pem"
NODE_PEM = "secrets/node.pem"
WEB_PASSWORD = "secrets/web.password"
WEB_CONFIG = "secrets/web.yml"
TOKENS = "secrets/tokens.jsonl"
PROMETHEUS_TOKEN = "secrets/prometheus.token"
NODE_TOKEN = "secrets/node.token"

# All nodes share one certificate, and Prometheus expects this name in it whatever their addresses are.
# No machine can have a name in .invalid, so a node cannot pose as the allocator or as any other server.
NODE_NAME = "promalloc-node.invalid"
WEB_USER = "promalloc"  # the login for Prometheus and Alertmanager
PASSWORD_VARIABLE = "PROMETHEUS_PASSWORD"  # in Grafana's environment


class SiteError(Exception):
    """The site cannot be set up. The message tells the operator what to change."""


class Ports(NamedTuple):
    """The ports of a site's programs, apart from the allocator's. Each is set by the flag --NAME-port."""

    exporter: int = DEFAULT_PORT
    prometheus: int = 9090
    alertmanager: int = 9093


@dataclass(frozen=True)
class Site:
    """An installation that `promalloc init` sets up: its directory and the address of its allocator."""

    directory: Path  # absolute
    host: str
    port: int
    names: tuple[str, ...] = ()  # extra names for the allocator's certificate
    ports: Ports = Ports()  # noqa: RUF009
    own_prometheus: str | None = None  # the URL of the operator's, if the site is to run none

    def __post_init__(self) -> None:
        text = str(self.directory)
        # Prometheus joins the directory to `rule_files`, and reads the whole as a pattern.
        if not text.isprintable() or set(text) & set("*?[\\"):
            raise SiteError(
                f"Prometheus cannot load alerts from {text!r}: "
                "choose a directory whose path is printable and has none of * ? [ \\"
            )
        if not self.port:
            raise SiteError(
                "Prometheus and the nodes must know the allocator's port: give --listen one above 0"
            )
        if self.names and self.is_loopback:
            raise SiteError("a site on loopback has no certificate: with --name, give --listen 0.0.0.0:PORT")
        for name in (self.host, *self.names):
            if not is_certificate_name(name) or name == NODE_NAME:
                raise SiteError(f"{name!r} cannot be the allocator's name: give a host name or an IP address")

    @property
    def listen(self) -> str:
        return host_and_port(self.host, self.port)

    @property
    def local_address(self) -> str:
        """The allocator's HOST:PORT for programs on the same machine."""
        return local_address(self.host, self.port)

    @property
    def prometheus_url(self) -> str:
        return self.own_prometheus or f"http://127.0.0.1:{self.ports.prometheus}"

    @property
    def scheme(self) -> str:
        return "http" if self.is_loopback else "https"

    @property
    def public_host(self) -> str:
        """The address or name at which other machines reach the allocator."""
        if self.host != "::":
            return default_address(self.host)
        # The allocator's listener on :: takes no IPv4 connections.
        return next((each for each in _interface_addresses() if ":" in each), "::1")

    @property
    def url(self) -> str:
        """The URL at which other machines reach the allocator."""
        return f"{self.scheme}://{host_and_port(self.public_host, self.port)}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def has_web_password(self) -> bool:
        """Whether the site runs a Prometheus and an Alertmanager that ask for a password."""
        return not (self.is_loopback or self.own_prometheus)

    @property
    def lacks_network(self) -> bool:
        """Whether the site is meant for other machines, but its address resolves only to loopback."""
        return not self.is_loopback and resolves_to_loopback(self.public_host)


_DNS_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def own_names() -> list[str]:
    """Returns the machine's host names, short and in full, and the addresses of all its interfaces."""
    host = socket.gethostname()
    names = ("localhost", host, host.partition(".")[0], socket.getfqdn(host))
    return [*filter(is_certificate_name, map(str.lower, names)), "127.0.0.1", "::1", *_interface_addresses()]


def is_certificate_name(name: str) -> bool:
    return bool(as_ip(name) or (len(name) <= 253 and _DNS_NAME.fullmatch(name)))


def resolves_to_loopback(host: str) -> bool:
    """Returns whether a host has only loopback addresses, as a Debian machine's own name does."""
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
