"""Prints text and tables. Escape codes and markup in the text are shown literally, never interpreted."""

import os
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
from rich.cells import cell_len, set_cell_size

from promalloc.model.units import format_duration, printable

_MIN_WRAPPED_WIDTH = 20
_NEVER_WRAPPED = ("ID", "LEASE", "NODE", "NODES", "STATE", "GPUS", "ENDS", "TIME")
_COLOURS = {
    **dict.fromkeys(("ready", "active", "free", "running", "succeeded"), "green"),
    **dict.fromkeys(
        ("queued", "orphaned", "flapping", "draining", "maintenance", "settling", "foreign", "drained"),
        "yellow",
    ),
    **dict.fromkeys(("failed", "down", "stale", "lost", "unreachable", "faulty", "unknown"), "red"),
}


def say(text: str = "", style: str = "", err: bool = False) -> None:
    """Prints one line. `style` is a colour or "bold"."""
    colour = None if style == "bold" or os.environ.get("NO_COLOR") else style
    click.secho(printable(text), err=err, fg=colour or None, bold=style == "bold" or None)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], err: bool = False, optional: Sequence[str] = ()
) -> None:
    """Prints a table. In a pipe it has one whole line for each row, so that grep and awk can read it.

    On a terminal, or if COLUMNS is set, it fits the width: `optional` columns are left out in their order
    until there is room, and then long cells are wrapped.
    """
    cells = [["-" if cell is None or cell == "" else printable(cell) for cell in row] for row in rows]
    columns = {heading: [heading, *(row[at] for row in cells)] for at, heading in enumerate(headings)}
    if (sys.stderr if err else sys.stdout).isatty() or os.environ.get("COLUMNS"):
        _print_fitted(columns, optional, err)
        return
    padded = [
        [set_cell_size(cell, width) for cell in each] for each in columns.values() for width in [_width(each)]
    ]
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True)), err=err)


def _print_fitted(columns: dict[str, list[str]], optional: Sequence[str], err: bool) -> None:
    # Imported here, since these take a fifth of a command's start.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(stderr=err)
    for heading in optional:
        *widths, last = map(_width, columns.values())
        if sum(widths) + 2 * len(widths) + min(last, _MIN_WRAPPED_WIDTH) > console.width:
            del columns[heading]
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading, cells in columns.items():
        keeps_whole = _width(cells) <= _MIN_WRAPPED_WIDTH
        grid.add_column(heading, overflow="fold", no_wrap=keeps_whole and heading in _NEVER_WRAPPED)
    for row in list(zip(*columns.values(), strict=True))[1:]:
        named = zip(columns, row, strict=True)
        grid.add_row(*(Text(cell, _COLOURS.get(cell, "") if name == "STATE" else "") for name, cell in named))
    console.print(grid)


def _width(cells: Iterable[str]) -> int:
    return max(map(cell_len, cells))


def from_now(timestamp: str | None) -> str | None:
    """Formats an ISO 8601 timestamp relative to now, such as "in 5m" or "2h ago"."""
    if timestamp is None:
        return None
    seconds = round((datetime.fromisoformat(timestamp) - datetime.now(UTC)).total_seconds())
    step = 1 if abs(seconds) < 120 else 60 if abs(seconds) < 86400 else 3600
    span = format_duration(round(abs(seconds) / step) * step)
    return f"in {span}" if seconds > 0 else f"{span} ago"


def abbreviated(names: Sequence[str], limit: int = 4) -> str:
    """Joins the first `limit` names, and counts the rest: "a, b and 3 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if names[limit:] else "")


def short_model(model: str) -> str:
    return model.removeprefix("NVIDIA ").removeprefix("GeForce ")
