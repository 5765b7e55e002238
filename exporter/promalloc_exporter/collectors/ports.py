"""The job ports that are already taken."""

from pathlib import Path

from promalloc_exporter import names
from promalloc_exporter.host.listeners import listening_ports
from promalloc_exporter.port_ranges import port_ranges
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape


class PortsCollector:
    name = "ports"

    def __init__(self, tables: Path = Path("/proc/net")) -> None:
        self._tables = tables

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        busy: set[int] = set()
        for table in (self._tables / "tcp", self._tables / "tcp6"):
            try:
                busy.update(port for port in listening_ports(table) if port in names.JOB_PORTS)
            except (OSError, ValueError) as error:
                without_ipv6 = table.name == "tcp6" and isinstance(error, FileNotFoundError)
                if not without_ipv6:
                    readings.problems.append(f"cannot read {table}: {error}")
        if busy:
            readings.add(names.LISTENING_PORTS_INFO, 1, ports=port_ranges(busy))
