"""Reads CSV files as people save them, and writes ones that a spreadsheet cannot take for formulas."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar
from unicodedata import normalize

from promalloc.model.units import printable, quoted
from promalloc.rules.reader import hint

T = TypeVar("T")

_SEPARATORS = ",;\t|"
# Matches where a formula could start. In many locales, spreadsheets also split cells at semicolons.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


class CsvError(Exception):
    """The file cannot be read. The message says where, and what to write."""


def read_rows(
    lines: Iterable[str],
    columns: Collection[str],
    required: Sequence[str],
    parse: Callable[[dict[str, str], str], T],
    other_columns: bool = True,
) -> Iterator[T]:
    """Yields each row as `parse` reads it from the row's cells by column, and from the file's separator.

    `parse` may raise ValueError. Titles above the header, comments, code fences and empty rows are skipped.
    """
    # A comment stays as an empty line, so that the lines keep their numbers.
    rest = ("" if line.lstrip(' \t"').startswith(("#", "```")) else line for line in lines)
    above, separator, names = _header(rest, columns, required)
    if not other_columns and (unknown := [each for each in names if each and each not in columns]):
        advice = f"delete it, or name it one of {', '.join(columns)}"
        raise CsvError(f"line {above}: the column {quoted(unknown[0])} is not known: {advice}")
    rows = csv.reader(rest, delimiter=separator, skipinitialspace=True)
    try:
        for row in rows:
            cells = [normalize("NFKC", each).strip() for each in row]
            if any(cells[len(names) :]):
                raise ValueError(f"it has {len(cells)} values, and the header has {len(names)}")
            if any(cells) and list(map(_column_name, cells)) != names:
                yield parse(dict(zip(names, cells, strict=False)), separator)
    except UnicodeError:
        raise  # it is about the whole file, and not one line
    except (ValueError, csv.Error) as error:
        raise CsvError(f"line {above + rows.line_num}: {error}") from None


def as_csv(header: Sequence[str], rows: Iterable[Iterable[str | float | None]]) -> bytes:
    """Returns a table in UTF-8. Text that a spreadsheet would run as a formula gets a leading quote."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: str | float | None) -> str | int | None:
    if isinstance(value, str):
        return _FORMULA_START.sub(r"\1'", printable(value))
    return f"{value:f}" if isinstance(value, float) else value


def _header(
    lines: Iterator[str], columns: Collection[str], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Reads up to the header, and returns its line's number, its separator and its names."""
    for number, line in enumerate(lines, 1):
        separator = max(_SEPARATORS, key=line.count)
        names = [_column_name(each) for each in line.split(separator)]
        if len(set(names).intersection(columns)) < 2 and not set(required) <= set(names):
            continue
        if missing := [each for each in required if each not in names]:
            raise CsvError(
                f"line {number}: the header has no column {missing[0]}: it needs {', '.join(required)}"
            )
        for name in filter(None, names):
            if name in columns and names.count(name) > 1:
                raise CsvError(f"line {number}: the header has the column {name} twice: keep one")
            if name not in columns and (advice := hint(name, set(columns) - set(names))).endswith("?"):
                raise CsvError(f"line {number}: the column {quoted(name)} is not known: {advice}")
        return number, separator, names
    raise CsvError(f"it has no header: start it with a line such as {','.join(required)}")


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().casefold())
