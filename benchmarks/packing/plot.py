"""Draws how much GPU is granted as each fleet fills."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_FROM = 60  # per cent asked


def draw(curves: Mapping[str, Mapping[str, Sequence[float]]], path: Path) -> None:
    """Writes the plot. `curves` has, by trace and placer, the per cent granted at each per cent asked."""
    figure = Figure(figsize=(2.4 * len(curves), 3.2), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for panel, (trace, by_placer) in zip(panels, curves.items(), strict=True):
        for (placer, granted), style in zip(by_placer.items(), ("--", "-"), strict=True):
            panel.plot(range(_FROM, len(granted)), granted[_FROM:], style, label=placer)
        panel.set(title=trace, xlabel="% of GPU asked for", ylim=(_FROM, 100))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("% of GPU granted")
    panels[0].legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "packing"}):
        figure.savefig(path, metadata={"Date": None})
