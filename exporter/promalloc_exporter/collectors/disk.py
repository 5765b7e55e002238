"""Space on the file system that jobs write to."""

from pathlib import Path

import psutil

from promalloc_exporter import names
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape


class DiskCollector:
    name = "disk"

    def __init__(self, path: Path) -> None:
        self._path = path

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        usage = psutil.disk_usage(str(self._path))
        readings.add(names.DISK_TOTAL, usage.total)
        readings.add(names.DISK_FREE, usage.free)
