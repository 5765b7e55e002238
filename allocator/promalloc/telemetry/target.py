"""What is remembered of one scrape target between reads."""

from collections import deque
from itertools import pairwise
from math import inf
from statistics import median_low

from promalloc.core.hardware import NodeSpec
from promalloc.core.snapshot import NodeSample, Report
from promalloc.telemetry.assembler import IncompleteScrape, Labels, Scrape, assemble
from promalloc.telemetry.others.halves import Halves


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
        self._stamps: deque[float] = deque(maxlen=4)
        self._was_up = was_up
        self._last_down_at = -inf
        self._spec = NodeSpec(labels.get("node") or self.instance, self.instance)
        self._sample: NodeSample | None = None
        self._sample_stamp = -inf
        self._series_in_sample = 0
        self._series_last_read = 0
        self._problem: str | None = None

    @property
    def has_unread_scrape(self) -> bool:
        return self.up and self.stamp > self._sample_stamp

    def note_scrape(self, stamp: float, at: float, up: bool, problem: str | None = None) -> None:
        """A scrape's time is fixed when it is first seen, and an older scrape never replaces a newer one."""
        if stamp <= self.stamp:
            return
        self.up, self.stamp, self.scraped_at = up, stamp, max(at, self.scraped_at)
        self._stamps.append(stamp)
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
        series = scrape.hardware_series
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
                    self._spec = self._spec if spec == self._spec else spec
                    self._sample, self.halves = sample, None
        except IncompleteScrape as error:
            self._problem = str(error)
            return
        if not may_grow:
            self._series_in_sample, self._sample_stamp, self._problem = series, self.stamp, None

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
