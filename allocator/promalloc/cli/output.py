"""Tables for people. Whatever comes from the allocator is shown as text, never as markup or escapes."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from rich.console import Console
from rich.table import Table
from rich.text import Text

from promalloc.core.units import format_duration

_COLOURS = {
    **dict.fromkeys(("ready", "active", "free"), "green"),
    **dict.fromkeys(("orphaned", "flapping", "draining", "maintenance", "settling", "foreign"), "yellow"),
    **dict.fromkeys(("down", "stale", "lost", "faulty", "unknown"), "red"),
}


def printable(value: object) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))


def say(text: str = "", style: str = "", err: bool = False) -> None:
    Console(stderr=err).print(Text(printable(text), style), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], err: bool = False) -> None:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        grid.add_column(heading, overflow="fold", no_wrap=heading in ("LEASE", "NODE", "STATE"))
    for row in rows:
        texts = ("-" if cell is None or cell == "" else printable(cell) for cell in row)
        styles = (
            _COLOURS.get(str(cell), "") if name == "STATE" else ""
            for name, cell in zip(headings, row, strict=True)
        )
        grid.add_row(*map(Text, texts, styles))
    console = Console(stderr=err)
    if console.is_terminal:
        console.print(grid)
        return
    # In a pipe each row stays one line, for grep and awk.
    console.width = 10_000
    for line in console.render_lines(grid, pad=False):
        say("".join(segment.text for segment in line).rstrip(), err=err)


def from_now(timestamp: str | None) -> str | None:
    if timestamp is None:
        return None
    seconds = round((datetime.fromisoformat(timestamp) - datetime.now(UTC)).total_seconds())
    step = 1 if abs(seconds) < 120 else 60 if abs(seconds) < 86400 else 3600
    span = format_duration(round(abs(seconds) / step) * step)
    return f"in {span}" if seconds > 0 else f"{span} ago"


def short_model(model: str) -> str:
    return model.removeprefix("NVIDIA ").removeprefix("GeForce ")
