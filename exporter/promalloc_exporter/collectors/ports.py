"""Collects the job ports on which something already listens, so that no lease is given one of them."""

from collections.abc import Iterator
from pathlib import Path

from promalloc_exporter import names
from promalloc_exporter.port_ranges import port_ranges
from promalloc_exporter.scraper import MetricSet, ScrapeContext

_LISTEN = b"0A"


class PortsCollector:
    name = "ports"

    def __init__(self, tables: Path = Path("/proc/net")) -> None:
        self._tables = tables

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        busy: set[int] = set()
        for table in (self._tables / "tcp", self._tables / "tcp6"):
            try:
                busy.update(port for port in listening_ports(table) if port in names.JOB_PORTS)
            except (OSError, ValueError) as error:
                without_ipv6 = table.name == "tcp6" and isinstance(error, FileNotFoundError)
                if not without_ipv6:
                    metrics.problems.append(f"cannot read {table}: {error}")
        if busy:
            metrics.add(names.LISTENING_PORTS_INFO, 1, ports=port_ranges(busy))


def listening_ports(table: Path) -> Iterator[int]:
    """Yields the port of each listening socket in /proc/net/tcp or /proc/net/tcp6."""
    with table.open("rb") as rows:
        rows.readline()  # the heading
        for row in rows:
            _, local, _, state, _ = row.split(maxsplit=4)
            # The kernel lists listeners first, so stopping here skips the cost of all the connections.
            if state != _LISTEN:
                return
            yield int(local.rpartition(b":")[2], 16)
