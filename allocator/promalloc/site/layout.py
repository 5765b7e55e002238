"""Where a site's files lie, and where its programs listen."""

from dataclasses import dataclass
from pathlib import Path

from promalloc.core.addresses import host_and_port, is_loopback, local_address
from promalloc_exporter.host.address import default_address
from promalloc_exporter.names import DEFAULT_PORT

LOCAL_EXPORTER_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
PROMETHEUS_ADDRESS = "127.0.0.1:9090"
ALERTMANAGER_ADDRESS = "127.0.0.1:9093"

RULES = "rules.yaml"
PROMETHEUS_CONFIG = "prometheus.yml"
ALERTS = "alerts"
ALERTMANAGER = "alertmanager"
DASHBOARDS = "grafana/dashboards"
PROVISIONING = "grafana/provisioning"
UNITS = "systemd"
DATA = "data"
TOKENS = "secrets/tokens.jsonl"
PROMETHEUS_TOKEN = "secrets/prometheus.token"
NODE_TOKEN = "secrets/node.token"


class SiteError(Exception):
    pass


@dataclass(frozen=True)
class Site:
    directory: Path
    """Absolute."""
    host: str
    port: int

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

    @property
    def listen(self) -> str:
        return host_and_port(self.host, self.port)

    @property
    def local_address(self) -> str:
        """The allocator's, for programs on its own machine."""
        return local_address(self.host, self.port)

    @property
    def url(self) -> str:
        """The allocator's, for nodes."""
        return f"http://{host_and_port(default_address(self.host), self.port)}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def lacks_network(self) -> bool:
        """It listens beyond loopback, on a machine that has no other address."""
        return not self.is_loopback and is_loopback(default_address(self.host))
