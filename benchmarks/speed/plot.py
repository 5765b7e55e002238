"""Draws a run's figures as SVG."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure

from benchmarks.rig import Json
from benchmarks.speed.report import CONTESTS, SYSTEMS, Bound, bounds, short

_OURS, _PEER, _MISSED = "#1f6fb2", "#a6adb5", "#c8502b"
_STYLE: Any = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "speed"}


def draw(results: Json, path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 5.5), layout="constrained")
        figure.suptitle(f"{results['size']:,} nodes x 8 GPUs; {results['machine']}")
        rows = figure.add_gridspec(2, 1)
        if SYSTEMS.keys() & results.keys():
            _contests(figure.add_subfigure(rows[0]), results)
        if found := list(bounds(results)):
            _bounds(figure.add_subfigure(rows[1]), found)
        figure.savefig(path, metadata={"Date": None})


def _contests(figure: SubFigure, results: Json) -> None:
    for column, contest in enumerate(CONTESTS, 1):
        axes, figures = figure.add_subplot(1, len(CONTESTS), column), contest.figures(results)
        colors = [_OURS if name == "promalloc" else _PEER for name in figures]
        axes.bar_label(axes.bar(list(figures), list(figures.values()), color=colors), fmt=short)
        axes.set_title(
            f"{contest.title}\n{contest.unit}, {'more' if contest.more_is_better else 'less'} is better"
        )
        axes.tick_params(axis="x", labelsize=7.5)
        axes.set_yticks([])
        axes.margins(y=0.12)


def _bounds(figure: SubFigure, found: list[Bound]) -> None:
    axes = figure.add_subplot()
    shares = [100 * each.value / each.most for each in found]
    colors = [_OURS if share <= 100 else _MISSED for share in shares]
    bars = axes.barh([each.title for each in found], shares, color=colors)
    axes.bar_label(
        bars, [f"{short(each.value)}{each.unit}, limit {each.most}{each.unit}" for each in found], padding=4
    )
    axes.axvline(100, color=_PEER, linestyle="--", zorder=0)
    axes.set_xlim(0, 1.25 * max(100, *shares))
    axes.set_xlabel("% of the limit")
    axes.invert_yaxis()
