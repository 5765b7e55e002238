"""Sums up a lease's readings as its peak memory and its mean GPU load."""

from msgspec.structs import replace

from promalloc.cluster.usage.measured import Usage
from promalloc.model.lease import UsageSummary

_NOTABLE_RISE = 1.1
_MAX_UNSTORED_READINGS = 100


def with_reading(summary: UsageSummary, reading: Usage) -> UsageSummary:
    """Returns the summary with one more reading in it. What the reading does not know is left as it was."""
    summary = merged(summary, UsageSummary(reading.memory, reading.vram))
    if reading.utilization is None:
        return summary
    count, mean = summary.load_readings + 1, summary.mean_load or 0
    return replace(summary, mean_load=mean + (reading.utilization - mean) / count, load_readings=count)


def merged(one: UsageSummary, other: UsageSummary) -> UsageSummary:
    """Combines two summaries of one lease. They may cover the same readings, so the longer mean is kept."""
    return replace(
        max(one, other, key=lambda each: each.load_readings),
        peak_memory=_larger(one.peak_memory, other.peak_memory),
        peak_vram=_larger(one.peak_vram, other.peak_vram),
    )


def is_worth_storing(new: UsageSummary, stored: UsageSummary) -> bool:
    """Tells whether a restart would lose much of a running lease's summary. This keeps the writes rare."""
    peaks = (new.peak_memory, stored.peak_memory), (new.peak_vram, stored.peak_vram)
    return new.load_readings > stored.load_readings + min(
        stored.load_readings, _MAX_UNSTORED_READINGS
    ) or any((now or 0) > (before or 0) * _NOTABLE_RISE for now, before in peaks)


def _larger(one: int | None, other: int | None) -> int | None:
    return max((each for each in (one, other) if each is not None), default=None)
