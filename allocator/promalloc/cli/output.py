"""Prints text and tables. Escape codes and markup in the text are shown literally, never interpreted."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from promalloc.model.units import format_duration, printable

_COLOURS = {
    **dict.fromkeys(("ready", "active", "free"), "green"),
    **dict.fromkeys(
        ("queued", "orphaned", "flapping", "draining", "maintenance", "settling", "foreign", "drained"),
        "yellow",
    ),
    **dict.fromkeys(("down", "stale", "lost", "unreachable", "faulty", "unknown"), "red"),
}


def say(text: str = "", style: str = "", err: bool = False) -> None:
    Console(stderr=err).print(Text(printable(text), style), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], err: bool = False) -> None:
    """Prints a table: wrapped and coloured on a terminal, and plain in a pipe."""
    cells = [["-" if cell is None or cell == "" else printable(cell) for cell in row] for row in rows]
    console = Console(stderr=err)
    if not console.is_terminal:
        click.echo(_aligned([headings, *cells]), err=err)
        return
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading in ("LEASE", "NODE", "STATE"))
    for row in cells:
        named = zip(headings, row, strict=True)
        grid.add_row(*(Text(cell, _COLOURS.get(cell, "") if name == "STATE" else "") for name, cell in named))
    console.print(grid)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    """Formats rows as plain columns with one line per row, so that grep and awk can read them."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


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
