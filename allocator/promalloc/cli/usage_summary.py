"""Prints what a job used beside what it was granted, and says so if that was far less."""

from collections.abc import Iterator
from math import ceil

from promalloc.cli.output import say
from promalloc.client.errors import Json
from promalloc.model.units import GIB, format_size

_FAR_LESS = 0.25
_HEADROOM = 1.5  # scrapes can miss the true peak


def show_usage_summary(summary: Json | None, has_ended: bool) -> None:
    """Prints a lease's `usage_summary`. Advice waits for the end, since a job may still be starting."""
    if not summary:
        return
    for name, label in (("memory", "RAM"), ("vram", "GPU memory")):
        if (peak := summary[f"peak_{name}_bytes"]) is not None:
            granted = summary[f"granted_{name}_bytes"]
            beside = f" of the {format_size(granted)} granted" if granted else ", with none reserved"
            say(f"Peak {label}: {format_size(peak)}{beside}")
    if (load := summary["mean_gpu_utilization"]) is not None:
        say(f"Mean GPU load: {load:.0%}")
    for advice in _advice(summary) if has_ended else ():
        say(advice, "yellow")


def _advice(summary: Json) -> Iterator[str]:
    if enough := _smaller_size(summary, "memory"):
        yield f"It used far less RAM than it asked for: {enough} in all may be enough."
    load = summary["mean_gpu_utilization"]
    if (load is None or load < 2 * _FAR_LESS) and (enough := _smaller_size(summary, "vram")):
        yield f"It used far less GPU memory than it had: --vram {enough} may be enough."
    elif load is not None and load < _FAR_LESS:
        yield "It used far less GPU time than it had: it may be waiting for its data."


def _smaller_size(summary: Json, name: str) -> str | None:
    peak, granted = summary[f"peak_{name}_bytes"], summary[f"granted_{name}_bytes"]
    if peak is None or peak >= granted * _FAR_LESS:
        return None
    enough = max(1, ceil(peak * _HEADROOM / GIB))
    return f"{enough}GiB" if enough * GIB < granted else None
