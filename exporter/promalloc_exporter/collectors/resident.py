"""The models that this node has loaded."""

from pathlib import Path

from promalloc_exporter import names
from promalloc_exporter.host.model_lists import resident_models
from promalloc_exporter.readings import Readings
from promalloc_exporter.scraper import Scrape


class ResidentCollector:
    name = "resident"

    def __init__(self, path: Path) -> None:
        self._path = path

    def collect(self, scrape: Scrape, readings: Readings) -> None:
        for model in resident_models(self._path, readings.problems.append):
            readings.add(names.RESIDENT_INFO, 1, model=model)
