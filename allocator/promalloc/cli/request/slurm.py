"""Turns the options that people bring from Slurm into the fields of a request."""

import re
from collections.abc import Callable
from math import ceil
from typing import Any

from promalloc.client import Json
from promalloc.model.units import (
    exact_size,
    format_duration,
    parse_duration,
    parse_number,
    parse_size,
    quoted,
)

_MAX_NODES = 64  # values that a request may give for one label
_NO_LIMIT = ("0", "unlimited", "infinite")
_RANGES = re.compile(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]")

# Slurm's options that have no equivalent, and what to do instead.
UNSUPPORTED = {
    "partition": "choose nodes by a label, as in --select pool=training",
    "constraint": "choose nodes by a label, as in --select pool=training, or GPUs by --gpu-model",
    "exclude": "name the nodes that may be used with --node, or choose them by a label with --select",
    "account": "your token decides the team; where there are no tokens, give --team",
    "qos": "give --priority",
    "array": "start one command for each task, with --wait so that they queue",
    "output": "redirect the output with your shell, as in > job.log",
    "error": "redirect the errors with your shell, as in 2> job.log",
}
NAMES = (
    *("gres", "gpus_per_node", "gpus_per_task", "cpus_per_task", "cpus_per_gpu"),
    *("mem", "mem_per_cpu", "mem_per_gpu", "tmp", "time", "job_name"),
    *("nodes", "ntasks", "ntasks_per_node", "node", "nodelist", *UNSUPPORTED),
)


def number(text: str) -> float:
    value = parse_number(text)
    return int(value) if value.is_integer() else value


def gpus(text: str) -> float | str:
    """Checks COUNT or MODEL:COUNT. Returns a count as a number, and the other form as it is."""
    if ":" not in text:
        try:
            return number(text)
        except ValueError:
            raise ValueError(f"{quoted(text)} is not a number: write one such as 2, 0.5 or a100:2") from None
    _model_and_count(text)
    return text


def translate(given: Json, spell: Callable[[str], str], earlier: Json | None = None) -> Json:
    """Returns `given` with only the API's fields. Raises ValueError for a bad value or a conflict.

    `spell` names an option as its user wrote it. `earlier` holds the fields that `given` will override.
    """
    return _Translation(given, spell, earlier or {}).result()


class _Translation:
    def __init__(self, given: Json, spell: Callable[[str], str], earlier: Json) -> None:
        self._given, self._spell, self._earlier = given, spell, earlier
        self._fields = {name: value for name, value in given.items() if name not in NAMES}
        self._set_by = {name: name for name in self._fields}

    def result(self) -> Json:
        for name, advice in UNSUPPORTED.items():
            if name in self._given:
                raise ValueError(f"promalloc has no {self._spell(name)}: {advice}.")
        for name, field, parse in (
            ("cpus_per_task", "cpus", number),
            ("mem", "memory", _slurm_size),
            ("tmp", "disk", _slurm_size),
            ("time", "max_runtime", _time_limit),
            ("job_name", "job", str),
            ("nodes", "workers", _count),
        ):
            if name in self._given:
                self._set(field, self._read(name, parse), name)
        self._take_gpus()
        self._take_ratios()
        self._take_node_names()
        self._check_tasks()
        return self._fields

    def _take_gpus(self) -> None:
        if isinstance(self._fields.get("gpus"), str):
            del self._fields["gpus"]
        for name in ("gpus", "gres", "gpus_per_node", "gpus_per_task"):
            if name in self._given and (name != "gpus" or "gpus" not in self._fields):
                model, count = self._read(name, _gres if name == "gres" else _model_and_count)
                self._set("gpus", count, name)
                if model:
                    self._set("gpu_model", [model], name)
        if "gpus" in self._given and "nodes" in self._given:
            self._check_gpus_are_per_node(self._fields["workers"], "nodes")

    def _check_gpus_are_per_node(self, nodes: int, name: str) -> None:
        """Refuses a --gpus that could count either the whole job, as in Slurm, or each node, as here.

        Slurm needs a GPU for each node, so a count below `nodes` has only our meaning.
        """
        count = self._fields["gpus"]
        if 1 < nodes <= count:
            each = f"{count / nodes:g}" if count % nodes == 0 else "N"
            per_node = self._spell("gpus_per_node")
            raise ValueError(
                f"{self._spell('gpus')} with {self._spell(name)} could mean {count} GPUs in all, "
                f"as in Slurm, or {count} on each node. Write {per_node} {each} for the first, "
                f"or {per_node} {count} for the second."
            )

    def _take_ratios(self) -> None:
        if "cpus_per_gpu" in self._given:
            cpus = self._read("cpus_per_gpu", number) * self._amount("gpus", "cpus_per_gpu")
            self._set("cpus", round(cpus, 3), "cpus_per_gpu")
        for name, unit in (("mem_per_cpu", "cpus"), ("mem_per_gpu", "gpus")):
            if name in self._given:
                size = parse_size(self._read(name, _slurm_size)) * self._amount(unit, name)
                self._set("memory", exact_size(ceil(size)), name)

    def _take_node_names(self) -> None:
        for name in ("node", "nodelist"):
            if name not in self._given:
                continue
            names = self._read(name, _node_names)
            labels = self._known("select") or {}
            if not isinstance(labels, dict) or "node" in self._fields.get("select", {}):
                raise ValueError(
                    f"{self._spell(name)} and {self._spell('select')} both name nodes: keep one."
                )
            self._fields["select"] = {**labels, "node": names}
            # As in Slurm, the job gets every node in the list unless it asks for fewer.
            if names[1:] and all(self._known(field) is None for field in ("workers", "total", "groups")):
                self._set("workers", len(names), name)
                if "gpus" in self._given:
                    self._check_gpus_are_per_node(len(names), name)

    def _check_tasks(self) -> None:
        for name, expected in (("ntasks", self._known("workers") or 1), ("ntasks_per_node", 1)):
            if name in self._given and self._read(name, _count) != expected:
                raise ValueError(
                    f"{self._spell(name)} asks for other than one task on each node. promalloc starts the "
                    f"command once for each worker: give {self._spell('workers')}, and "
                    f"{self._spell('colocate')} if they may share a node. For a process on each GPU, "
                    "start the command with torchrun, or use the mpi launcher."
                )

    def _read(self, name: str, parse: Callable[[str], Any]) -> Any:
        value = self._given[name]
        try:
            return parse(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        except ValueError as error:
            raise ValueError(f"{self._spell(name)}: {error}.") from None

    def _set(self, field: str, value: object, name: str) -> None:
        if field in self._fields and self._fields[field] != value:
            both = f"{self._spell(self._set_by[field])} and {self._spell(name)}"
            raise ValueError(f"{both} both set the request's {field}: keep one.")
        self._fields[field], self._set_by[field] = value, name

    def _known(self, field: str) -> Any:
        return self._fields.get(field, self._earlier.get(field))

    def _amount(self, field: str, needed_by: str) -> float:
        if not (amount := self._known(field)):
            raise ValueError(f"{self._spell(needed_by)} needs {self._spell(field)} too.")
        return float(amount)


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"{quoted(text)} is not a count: write one whole number, such as 2")
    return int(text)


def _slurm_size(text: str) -> str:
    """Rewrites a size with the binary unit that Slurm means by it: 8G and 8GB both become 8GiB."""
    size = re.sub(r"(?i)(?<=[kmgtp])b$", "", text.strip())
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", size):
        if not float(size):
            raise ValueError(
                "0 could mean all of a node's memory, as in Slurm, or none: "
                "give a size such as 64G, or leave it out to reserve none"
            )
        raise ValueError(f"{quoted(size)} is not a size: it could mean {size}MiB, as in Slurm, or {size}GiB")
    if re.fullmatch(r"(?i)[0-9.]+\s*[kmgtp]", size):
        size = f"{size[:-1]}{size[-1].upper()}iB"
    parse_size(size)
    return size


def _time_limit(text: str) -> str | None:
    return None if text.strip().lower() in _NO_LIMIT else format_duration(parse_duration(text))


def _model_and_count(text: str) -> tuple[str, float]:
    model, colon, count = text.rpartition(":")
    if ":" in model or (colon and not model.strip()) or model.strip().lower() == "gpu":
        raise ValueError(
            f"{quoted(text)} is not a count of GPUs: write one such as 2, or a100:2 for one model"
        )
    return model.strip(), number(count)


def _gres(text: str) -> tuple[str, float]:
    found = re.fullmatch(
        r"(?i)(?:gres[/:])?gpu(?::([^:,]*[^:,0-9.][^:,]*|[0-9]+(?=:)))?(?::([0-9.]+))?", text.strip()
    )
    if not found:
        raise ValueError(f"{quoted(text)} is not one kind of GPU: write gpu:2, or gpu:a100:2 for one model")
    return found[1] or "", number(found[2] or "1")


def _node_names(text: str) -> list[str]:
    """Expands a list such as gpu-[01-03,07],head."""
    names: list[str] = []
    pending = [word.strip() for word in re.split(r",(?![^\[]*\])", text) if word.strip()]
    while pending:
        word = pending.pop(0)
        if found := _RANGES.search(word):
            pending[:0] = [word[: found.start()] + each + word[found.end() :] for each in _numbers(found[1])]
        elif word not in names:
            names.append(word)
        if len(names) + len(pending) > _MAX_NODES:
            raise ValueError(f"it names more than {_MAX_NODES} nodes: choose them by a label instead")
    if not names:
        raise ValueError("write names such as gpu-1,gpu-2 or gpu-[1-2]")
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span:
            raise ValueError(f"the range {each} is empty: write its lower end first")
        numbers += [str(value).zfill(len(first)) for value in span[: _MAX_NODES + 1]]
    return numbers
