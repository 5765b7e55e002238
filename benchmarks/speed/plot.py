"""Draws the results as SVG: a bar for the median of each system's runs, and a line for their range."""

from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.rig import Json, rounded
from benchmarks.speed.report import METRICS

_OUR_COLOR, _PEER_COLOR = "#1f6fb2", "#a6adb5"
_STYLE: Any = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "speed"}


def draw(results: Json, path: Path) -> None:
    systems = {f"promalloc: {name}": runs for name, runs in results["promalloc"].items()} | results["peers"]
    colors = [_OUR_COLOR] * len(results["promalloc"]) + [_PEER_COLOR] * len(results["peers"])
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, 3), layout="constrained")
        figure.suptitle(f"{results['nodes']:,} nodes of 8 GPUs; {results['machine']}")
        for axes, metric in zip(figure.subplots(1, len(METRICS), sharey=True), METRICS, strict=True):
            values = [metric.values(runs) for runs in systems.values()]
            below, above = zip(*((median(v) - min(v), max(v) - median(v)) for v in values), strict=True)
            bars = axes.barh(list(systems), list(map(median, values)), xerr=[below, above], color=colors)
            axes.bar_label(bars, fmt=rounded, padding=3)
            better = "more" if metric.more_is_better else "less"
            axes.set_title(f"{metric.title}\n{metric.unit}, {better} is better", fontsize=9)
            axes.set_xticks([])
            axes.margins(x=0.35)
        axes.invert_yaxis()
        figure.savefig(path, metadata={"Date": None})
