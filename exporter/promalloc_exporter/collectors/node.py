"""Who this node is."""

import os

import psutil

from promalloc_exporter import __version__, names
from promalloc_exporter.host.address import default_address
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape


class NodeCollector:
    name = "node"

    def __init__(self, node: str, address: str | None, listen_host: str, labels: dict[str, str]) -> None:
        self._node = node
        self._address = address
        self._listen_host = listen_host
        self._labels = labels
        # Read once: the kernel's figure moves when the clock is set, which would look like a reboot.
        self._boot_time = psutil.boot_time()

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        system = os.uname()
        # Found each time, as the exporter may start before the network does.
        address = self._address or default_address(self._listen_host)
        readings.add(
            names.NODE_INFO, 1, node=self._node, address=address, arch=system.machine, version=__version__
        )
        readings.add(names.PLATFORM_INFO, 1, system=system.sysname, release=system.release)
        readings.add(names.BOOT_TIME, self._boot_time)
        for key, value in self._labels.items():
            readings.add(names.NODE_LABEL, 1, key=key, value=value)
