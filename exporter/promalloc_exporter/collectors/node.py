"""Collects the node's name, address and labels, and whether it is withdrawn."""

import os

import psutil

from promalloc_exporter import __version__, names
from promalloc_exporter.background import TaskRunner, wait_for_result
from promalloc_exporter.host.address import default_address
from promalloc_exporter.scraper import MetricSet, ScrapeContext
from promalloc_exporter.text import describe_error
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
        self._marker_reader = TaskRunner("withdrawal")
        # Read once: the kernel's figure moves when the clock is set, which would look like a reboot.
        self._boot_time = psutil.boot_time()

    def collect(self, context: ScrapeContext, metrics: MetricSet) -> None:
        system = os.uname()
        # The address is looked up at each scrape, as the exporter may start before the network does.
        address = self._address or default_address(self._listen_host)
        metrics.add(
            names.NODE_INFO, 1, node=self._node, address=address, arch=system.machine, version=__version__
        )
        metrics.add(names.PLATFORM_INFO, 1, system=system.sysname, release=system.release)
        metrics.add(names.BOOT_TIME, self._boot_time)
        for key, value in self._labels.items():
            metrics.add(names.NODE_LABEL, 1, key=key, value=value)
        # The marker is read by this collector, so that no scrape can name the node but miss its withdrawal.
        try:
            reason = wait_for_result(self._marker_reader.start(self._read_marker), context.wait_deadline)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or describe_error(error)
            reason = f"cannot read {self._withdrawal.path}: {cause}"
            metrics.problems.append(f"{reason}; the node counts as withdrawn")
        if reason is not None:
            metrics.add(names.NODE_WITHDRAWN, 1, reason=reason)

    def _read_marker(self) -> str | None:
        self._withdrawal.exporter_running.set()  # if this fails, `withdraw` gives an error, which is safe
        return self._withdrawal.reason()
