"""What is remembered of one scrape target between reads."""

from contextlib import suppress
from itertools import pairwise
from math import inf
from statistics import median_low
from zlib import crc32

import msgspec

from promalloc.model.hardware import NodeSpec
from promalloc.model.snapshot import NodeSample, Report
from promalloc.telemetry.assembler import assemble
from promalloc.telemetry.gpus import still_fit
from promalloc.telemetry.scrape import IncompleteScrape, Labels, Scrape
from promalloc.telemetry.third_party.halves import Halves

INVENTORY_PERIOD = 600  # seconds after which GPUs are read in full, though nothing says that they changed
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def identity(labels: Labels) -> bytes:
    """The same for a target's labels and for each series that the scraper itself makes of it."""
    own = dict(labels)
    own.pop("__name__", None)
    return _encode_sorted(own)


class Target:
    """A `stamp` is a scrape's time on the scraper's clock. It only identifies and orders scrapes."""

    def __init__(self, labels: Labels, was_up: bool) -> None:
        self.labels = labels
        self.instance = labels.get("instance", "")
        self.is_ours = False
        self.halves: Halves | None = None  # if it is another exporter
        self.shows_nothing = False  # its newest scrape has no series of any source
        self.up = False
        self.stamp = -inf
        self.scraped_at = -inf
        self.interval: float | None = None
        self.sample_stamp = -inf  # of the last scrape that was taken
        self._stamps: tuple[float, ...] = ()
        self._was_up = was_up
        self._last_down_at = -inf
        self._spec = NodeSpec(labels.get("node") or self.instance, self.instance)
        self._sample: NodeSample | None = None
        self._inventory_stamp = -inf
        self._readings_in_sample = 0
        self._series_in_sample = 0
        self._series_last_read = 0
        self._problem: str | None = None

    @property
    def has_unread_scrape(self) -> bool:
        return self.up and self.stamp > self.sample_stamp

    @property
    def knows_its_gpus(self) -> bool:
        """Targets take turns to forget, so that no read has to fetch the whole fleet's inventory."""
        if self._inventory_stamp == -inf:
            return False
        turn = crc32(self.instance.encode()) % INVENTORY_PERIOD
        return (self.stamp + turn) // INVENTORY_PERIOD == (self._inventory_stamp + turn) // INVENTORY_PERIOD

    def note_scrape(self, stamp: float, at: float, up: bool, problem: str | None = None) -> None:
        """A scrape's time is fixed when it is first seen, and an older scrape never replaces a newer one."""
        if stamp <= self.stamp:
            return
        self.up, self.stamp, self.scraped_at = up, stamp, max(at, self.scraped_at)
        self._stamps = (*self._stamps[-3:], stamp)
        if len(self._stamps) > 1:
            self.interval = median_low(later - earlier for earlier, later in pairwise(self._stamps))
        if up:
            self._was_up = True
        else:
            self._problem = problem
            # A new target whose exporter started late was never in service, so it is not flapping.
            self._last_down_at = at if self._was_up else -inf

    def take(self, scrape: Scrape, may_be_partial: bool = False) -> None:
        """Takes the newest scrape's series. If they are not whole, the last whole scrape stays, and ages."""
        inventory, readings = scrape.count()
        series, self._inventory_stamp = inventory + readings, -inf
        self.shows_nothing = not series
        if not series and (self.halves or (may_be_partial and self._sample)):
            # Another replica answered, or remote storage has only `up` so far.
            self._problem = "its newest scrape shows none of the exporter's series"
            return
        is_repeat, self._series_last_read = series == self._series_last_read, series
        # Remote storage can show a scrape before all of it has arrived: a smaller one must stop growing.
        may_grow = may_be_partial and series < self._series_in_sample and not is_repeat
        try:
            if scrape.others and not scrape.is_ours:
                if not may_grow:
                    self._take_halves(scrape)
            else:
                self.is_ours = self.is_ours or scrape.is_ours
                spec, sample = assemble(scrape, self.labels, self.scraped_at)
                if not may_grow:
                    self._keep(spec, sample)
                    self._inventory_stamp = self.stamp if _has_sound_gpus(spec, sample) else -inf
                    self._readings_in_sample = readings
        except IncompleteScrape as error:
            self._problem = str(error)
            return
        if not may_grow:
            self._series_in_sample, self.sample_stamp, self._problem = series, self.stamp, None

    def take_readings(self, scrape: Scrape) -> None:
        """Takes a scrape that was read without CARD_INVENTORY. At any sign of change it stays unread."""
        gpus, before = self._spec.gpus, self._sample
        if before and scrape.count() == (0, self._readings_in_sample) and still_fit(gpus, scrape):
            with suppress(IncompleteScrape):
                spec, sample = assemble(scrape, self.labels, self.scraped_at, gpus)
                if sample.all_gpus_listed and sample.booted_at == before.booted_at:
                    self._keep(spec, sample)
                    self.sample_stamp, self._problem = self.stamp, None

    def _keep(self, spec: NodeSpec, sample: NodeSample) -> None:
        self._spec = self._spec if spec == self._spec else spec
        self._sample, self.halves = sample, None

    def _take_halves(self, scrape: Scrape) -> None:
        self.is_ours, self._sample, self.halves = False, None, self.halves or Halves()
        self.halves.take(scrape, self.labels, self.stamp, self.scraped_at)

    def skip_old_scrape(self) -> None:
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


def _has_sound_gpus(spec: NodeSpec, sample: NodeSample) -> bool:
    return bool(sample.gpus) and all(
        gpu.usable and sample.gpus[gpu.uuid].healthy is not None for gpu in spec.gpus
    )
