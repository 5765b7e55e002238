"""Keeps the state of one scrape target between reads."""

from contextlib import suppress
from itertools import pairwise
from math import inf
from statistics import median_low
from zlib import crc32

import msgspec

from promalloc.model.hardware import NodeSpec
from promalloc.model.snapshot import NodeSample, Report
from promalloc.telemetry.assembler import assemble
from promalloc.telemetry.gpus import matches_inventory
from promalloc.telemetry.scrape import IncompleteScrape, LabelSet, Scrape
from promalloc.telemetry.third_party.registry import PartialNode

INVENTORY_PERIOD = 600  # seconds after which a GPU inventory is read again, even with no sign of change
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def target_key(labels: LabelSet) -> bytes:
    """Returns a key that is equal for a target's labels and for its `up` and `scrape_*` series."""
    own = dict(labels)
    own.pop("__name__", None)
    return _encode_sorted(own)


class Target:
    """Tracks one target's scrapes, and keeps the hardware and sample from the last complete one.

    A `timestamp` is on the scraper's clock, and only identifies and orders scrapes. Times that end in `_at`
    are on the allocator's clock.
    """

    def __init__(self, labels: LabelSet, was_up: bool) -> None:
        self.labels = labels
        self.instance = labels.get("instance", "")
        self.is_promalloc = False
        self.partial: PartialNode | None = None  # set if it is a third-party exporter
        self.is_empty = False  # its newest scrape has no series of any source
        self.up = False
        self.timestamp = -inf
        self.scraped_at = -inf
        self.interval: float | None = None
        self.sample_timestamp = -inf  # of the last scrape that was ingested
        self._timestamps: tuple[float, ...] = ()
        self._was_up = was_up
        self._last_down_at = -inf
        self._spec = NodeSpec(labels.get("node") or self.instance, self.instance)
        self._sample: NodeSample | None = None
        self._inventory_timestamp = -inf
        self._readings_in_sample = 0
        self._series_in_sample = 0
        self._series_last_read = 0
        self._problem: str | None = None

    @property
    def has_unread_scrape(self) -> bool:
        return self.up and self.timestamp > self.sample_timestamp

    @property
    def has_current_inventory(self) -> bool:
        """Tells whether the GPU inventory from the last full read may still be used.

        It expires at a different moment for each target, so that no read fetches the whole fleet's.
        """
        if self._inventory_timestamp == -inf:
            return False
        offset = crc32(self.instance.encode()) % INVENTORY_PERIOD
        now, then = self.timestamp + offset, self._inventory_timestamp + offset
        return now // INVENTORY_PERIOD == then // INVENTORY_PERIOD

    def record_scrape(self, timestamp: float, at: float, up: bool, problem: str | None = None) -> None:
        """Records that a scrape succeeded or failed. One that is not newer than the last is ignored."""
        if timestamp <= self.timestamp:
            return
        self.up, self.timestamp, self.scraped_at = up, timestamp, max(at, self.scraped_at)
        self._timestamps = (*self._timestamps[-3:], timestamp)
        if len(self._timestamps) > 1:
            self.interval = median_low(later - earlier for earlier, later in pairwise(self._timestamps))
        if up:
            self._was_up = True
        else:
            self._problem = problem
            # A new target whose exporter started late was never in service, so it is not flapping.
            self._last_down_at = at if self._was_up else -inf

    def ingest(self, scrape: Scrape, may_be_partial: bool = False) -> None:
        """Builds the node from the newest scrape. If that is incomplete, the previous sample is kept.

        `may_be_partial` says that the storage may have received only some of the scrape's series so far.
        """
        inventory, readings = scrape.count()
        series, self._inventory_timestamp = inventory + readings, -inf
        self.is_empty = not series
        if not series and (self.partial or (may_be_partial and self._sample)):
            # Another replica answered, or remote storage has only `up` so far.
            self._problem = "its newest scrape shows none of the exporter's series"
            return
        is_repeat, self._series_last_read = series == self._series_last_read, series
        # A scrape with fewer series than before may still be arriving. Accept it once it stops growing.
        may_grow = may_be_partial and series < self._series_in_sample and not is_repeat
        try:
            if scrape.third_party and not scrape.is_promalloc:
                if not may_grow:
                    self._ingest_third_party(scrape)
            else:
                self.is_promalloc = self.is_promalloc or scrape.is_promalloc
                spec, sample = assemble(scrape, self.labels, self.scraped_at)
                if not may_grow:
                    self._accept(spec, sample)
                    self._inventory_timestamp = self.timestamp if _all_gpus_are_known(spec, sample) else -inf
                    self._readings_in_sample = readings
        except IncompleteScrape as error:
            self._problem = str(error)
            return
        if not may_grow:
            self._series_in_sample, self.sample_timestamp, self._problem = series, self.timestamp, None

    def ingest_readings(self, scrape: Scrape) -> None:
        """Builds the node from a scrape without GPU_INVENTORY. At any sign of change, it stays unread."""
        gpus, before = self._spec.gpus, self._sample
        if before and scrape.count() == (0, self._readings_in_sample) and matches_inventory(gpus, scrape):
            with suppress(IncompleteScrape):
                spec, sample = assemble(scrape, self.labels, self.scraped_at, gpus)
                if sample.all_gpus_listed and sample.booted_at == before.booted_at:
                    self._accept(spec, sample)
                    self.sample_timestamp, self._problem = self.timestamp, None

    def _accept(self, spec: NodeSpec, sample: NodeSample) -> None:
        self._spec = self._spec if spec == self._spec else spec
        self._sample, self.partial = sample, None

    def _ingest_third_party(self, scrape: Scrape) -> None:
        self.is_promalloc, self._sample, self.partial = False, None, self.partial or PartialNode()
        self.partial.ingest(scrape, self.labels, self.timestamp, self.scraped_at)

    def skip_old_scrape(self) -> None:
        """Notes that the newest scrape is too old to be worth reading."""
        if self._sample is None:
            self._problem = "its last scrape is too old: has Prometheus stopped scraping it?"

    def report(self) -> Report:
        return Report(
            self._spec,
            self._sample,
            self.up,
            self.scraped_at,
            self.interval,
            self._last_down_at,
            self._problem,
        )


def _all_gpus_are_known(spec: NodeSpec, sample: NodeSample) -> bool:
    return bool(sample.gpus) and all(
        gpu.usable and sample.gpus[gpu.uuid].healthy is not None for gpu in spec.gpus
    )
