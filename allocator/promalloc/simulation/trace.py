"""Reads the CSV file of jobs to simulate, and writes the CSV file of their runs."""

import csv
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple, TextIO

from promalloc.csv_files import CsvError, read_rows
from promalloc.model.request import DEFAULT_GRACE, MAX_GPUS, MAX_PRIORITY, MAX_WORKERS, Request
from promalloc.model.units import format_number, parse_duration, parse_number, quoted, to_gpu_thousandths
from promalloc.rules.reader import choice

MAX_JOBS = 1_000_000
_REQUIRED = ("submit", "duration", "gpus")
_MAX_SECONDS = 1e11


class TraceJob(NamedTuple):
    submit: float
    duration: float  # the scheduler never sees this
    request: Request


class Stretch(NamedTuple):
    """A time for which a job ran. A job that was preempted has several."""

    job: int  # its row, from 0
    start: float
    end: float
    nodes: tuple[str, ...]


def read_trace(lines: Iterable[str]) -> list[TraceJob]:
    """Returns the jobs in the file's order, or raises CsvError."""
    jobs = list(islice(read_rows(lines, _PARSERS, _REQUIRED, _job), MAX_JOBS + 1))
    if len(jobs) > MAX_JOBS:
        raise CsvError(f"it has over {MAX_JOBS:,} jobs: simulate a shorter period")
    if not jobs:
        raise CsvError("it has no jobs below its header")
    return jobs


def write_runs(file: TextIO, runs: Iterable[Stretch]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(Stretch._fields)
    writer.writerows(
        (job, format_number(start), format_number(end), " ".join(nodes)) for job, start, end, nodes in runs
    )


def _job(cells: dict[str, str], separator: str) -> TraceJob:
    values = {}
    for name, parse in _PARSERS.items():
        try:
            if text := cells.get(name):
                is_name = name in ("user", "team")
                values[name] = parse(text if is_name else _with_decimal_point(text, separator))
            elif name in _REQUIRED:
                raise ValueError("it is empty")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    submit, duration = values.pop("submit"), values.pop("duration")
    grace = DEFAULT_GRACE if values.get("preemptible") else None
    return TraceJob(submit, duration, Request(**values, grace=grace))


def _with_decimal_point(text: str, separator: str) -> str:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text) or (
        separator == ";" and re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text)
    ):
        raise ValueError(
            f"{quoted(text)} could be thousands or a decimal: save numbers with no thousands separator"
        )
    return text.replace(",", ".") if re.fullmatch(r"[0-9]+,[0-9]+", text) else text


def _seconds(text: str) -> float:
    if re.fullmatch(r"(?i)[0-9.:\s-]*[0-9]:[0-9]+|[0-9.\sa-z]*[0-9]\s*[smhdw]", text):
        return parse_duration(text)
    if not 0 <= (seconds := parse_number(text)) <= _MAX_SECONDS:
        raise ValueError(f"{text} is not a number of seconds from 0 to {_MAX_SECONDS:g}")
    return seconds


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not ((number := parse_number(text)).is_integer() and least <= number <= most):
            raise ValueError(f"it must be a whole number from {least} to {most}")
        return int(number)

    return parse


def _gpus(text: str) -> int:
    if parse_number(text) > MAX_GPUS:
        raise ValueError(f"it is for each worker, and must be at most {MAX_GPUS}")
    return to_gpu_thousandths(parse_number(text))


_PARSERS: dict[str, Callable[[str], Any]] = {
    "submit": _seconds,
    "duration": _seconds,
    "gpus": _gpus,
    "workers": _whole(1, MAX_WORKERS),
    "user": str.casefold,  # the scheduler ignores their letter case, so the report must too
    "team": str.casefold,
    "priority": _whole(-MAX_PRIORITY, MAX_PRIORITY),
    "max_runtime": lambda text: _seconds(text) or None,
    "preemptible": choice({"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}),
}
