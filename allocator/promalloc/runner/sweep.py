"""Turns --array, --param and --each-line into tasks, and puts a task's parameters into its command."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from promalloc.client.errors import PromallocError
from promalloc.launch.run.spec import JobSpec
from promalloc.launch.run.variables import VARIABLE_NAME, reserved_reason
from promalloc.model.units import quoted

MAX_TASKS = 250_000
_MAX_VALUE_LENGTH = 100_000  # Linux takes no argument or variable of over 128 KiB
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Sweep(NamedTuple):
    """The tasks of a job: one for each combination of an array's numbers and the parameters' values."""

    array: Sequence[int] = ()
    params: Mapping[str, Sequence[str]] = {}

    def tasks(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yields each task's number and parameters. Numbers are an array's own, or count from 1."""
        if self.array and not self.params:
            return ((number, {}) for number in self.array)
        axes = {**self.params, **({"array": list(map(str, self.array))} if self.array else {})}
        return enumerate((dict(zip(axes, each, strict=True)) for each in product(*axes.values())), 1)


def checked_sweep(array: Sequence[int], params: Mapping[str, Sequence[str]], launcher: str) -> Sweep:
    """Returns the sweep, or raises PromallocError if it is too large or a parameter cannot be a variable."""
    for name, values in params.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise PromallocError(f"{quoted(name)} cannot name a parameter: use letters, digits and _.")
        if name in ("task", "array"):
            raise PromallocError(f"promalloc fills in {{{name}}} itself: give the parameter another name.")
        if reason := reserved_reason(name, launcher):
            raise PromallocError(f"A parameter cannot be called {name}: {reason}.")
        if not values:
            raise PromallocError(f"The parameter {name} has no values, so there is nothing to run.")
        if any("\0" in each or len(each) > _MAX_VALUE_LENGTH for each in values):
            raise PromallocError(
                f"A value of {name} has a NUL character or over {_MAX_VALUE_LENGTH:,} characters. "
                "If it comes from a file, save that as plain UTF-8 text."
            )
    if (count := max(1, len(array)) * prod(map(len, params.values()))) > MAX_TASKS:
        raise PromallocError(f"That makes {count:,} tasks, and a job may have {MAX_TASKS:,}: split it up.")
    if len(set(array)) < len(array) or min(array, default=0) < 0:
        raise PromallocError("The numbers of an array must differ, and cannot be negative.")
    return Sweep(list(array), params)


def parse_array(text: str) -> list[int]:
    """Parses ranges such as 1-40 or 0-100:10,105. Raises ValueError with what to write."""
    ranges = []
    for piece in text.replace(" ", "").split(","):
        match = _RANGE.fullmatch(piece)
        if not match or int(match[3] or 1) < 1 or int(match[2] or match[1]) < int(match[1]):
            raise ValueError("write numbers and ranges, such as 1-40 or 1,5,10-100:10")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    if sum(map(len, ranges)) > MAX_TASKS:
        raise ValueError(f"a job may have at most {MAX_TASKS:,} tasks")
    return list(dict.fromkeys(number for each in ranges for number in each))


def parse_param(text: str) -> tuple[str, list[str]]:
    """Parses NAME=VALUE,VALUE. A backslash keeps a comma inside a value."""
    name, equals, values = text.partition("=")
    if not (equals and values):
        raise ValueError("write NAME=VALUE,VALUE, such as lr=0.1,0.01")
    return name.strip(), [each.replace("\\,", ",") for each in re.split(r"(?<!\\),", values)]


def nonblank_lines(lines: Iterable[str]) -> list[str]:
    return [line.strip() for line in lines if line.strip()]


def for_task(job: JobSpec, number: int, params: Mapping[str, str], is_sweep: bool, restarts: int) -> JobSpec:
    """Returns the job as one task runs it. Braces that name no parameter stay as they are."""
    known = {"array": str(number), **params, "task": str(number)} if is_sweep else {}
    command = [_PLACEHOLDER.sub(lambda found: known.get(found[1], found[0]), each) for each in job.command]
    own = {"PROMALLOC_TASK": str(number), "PROMALLOC_RESTARTS": str(restarts)}
    return job._replace(command=command, env={**job.env, **params, **own})


def likely_mistakes(command: Sequence[str], sweep: Sweep) -> Iterator[str]:
    """Yields a warning for each thing in a sweep that is allowed, but seldom meant."""
    used = {name for each in command for name in _PLACEHOLDER.findall(each)}
    if sweep.params.keys() - used or (sweep.array and not used & {"task", "array"}):
        for name in sorted(used - {*sweep.params, "task", "array"}):
            yield f"{{{name}}} is not a parameter, so it stays in the command as it is."
    for name, values in sweep.params.items():
        if (odd := next((each for each in values if not each or each != each.strip()), None)) is not None:
            yield f"The parameter {name} has the value {quoted(odd)}, which is passed on just so."
