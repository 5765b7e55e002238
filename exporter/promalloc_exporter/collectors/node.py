"""Who this node is, and whether its owner offers it."""

import os

import psutil

from promalloc_exporter import __version__, names
from promalloc_exporter.background import Worker, describe, result_by
from promalloc_exporter.host.address import default_address
from promalloc_exporter.scraper import Readings, Scrape
from promalloc_exporter.withdrawal import Withdrawal


class NodeCollector:
    name = "node"

    def __init__(
        self, node: str, address: str | None, listen_host: str, labels: dict[str, str], withdrawal: Withdrawal
    ) -> None:
        self._node = node
        self._address = address
        self._listen_host = listen_host
        self._labels = labels
        self._withdrawal = withdrawal
        self._marker_reader = Worker("withdrawal")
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
        # In this collector, so that no scrape names the node without saying whether it is withdrawn.
        try:
            reason = result_by(self._marker_reader.start(self._read_marker), scrape.handover_deadline)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or describe(error)
            reason = f"cannot read {self._withdrawal.path}: {cause}"
            readings.problems.append(f"{reason}; the node counts as withdrawn")
        if reason is not None:
            readings.add(names.NODE_WITHDRAWN, 1, reason=reason)

    def _read_marker(self) -> str | None:
        self._withdrawal.exporter_runs.set()  # without it `withdraw` refuses, which is safe
        return self._withdrawal.reason()
