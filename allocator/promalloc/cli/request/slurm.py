"""Translates Slurm's options, and the other aliases in the table of fields, into the API's fields."""

from collections.abc import Callable
from math import ceil
from typing import Any

from promalloc.cli.request import values
from promalloc.cli.request.fields import ALIASES, FIELDS, TASK_COUNTS, UNSUPPORTED, Alias
from promalloc.client.errors import Json
from promalloc.model.units import exact_size, parse_size


def translate(given: Json, spell: Callable[[str], str], from_file: Json | None = None) -> Json:
    """Returns `given` with each alias replaced by the field that it sets.

    `spell` writes a name as the user did, for messages. `from_file` holds the fields that `given` will
    override. Raises ValueError for a bad value or a conflict.
    """
    return _Translator(given, spell, from_file or {}).translate()


class _Translator:
    """Applies the aliases of one request, and remembers which name set each field, to report conflicts."""

    def __init__(self, given: Json, spell: Callable[[str], str], from_file: Json) -> None:
        self._given, self._spell, self._from_file = given, spell, from_file
        self._fields = {name: value for name, value in given.items() if name not in ALIASES}
        self._set_by = {name: name for name in self._fields}

    def translate(self) -> Json:
        for alias, advice in UNSUPPORTED.items():
            if alias.name in self._given:
                raise ValueError(f"promalloc has no {self._spell(alias.name)}: {advice}.")
        if isinstance(self._fields.get("gpus"), str):  # MODEL:COUNT sets two fields
            del self._fields["gpus"]
            self._apply("gpus", Alias("gpus", values.model_and_count))
        for field in FIELDS.values():
            for alias in field.aliases:
                if alias.name in self._given:
                    self._apply(field.name, alias)
        if "nodes" in self._given:
            self._check_gpus_are_per_node(self._fields["workers"], "nodes")
        self._check_one_task_per_node()
        return self._fields

    def _apply(self, field: str, alias: Alias) -> None:
        value = self._parse(alias)
        if field == "gpus":
            model, count = value
            self._set("gpus", count, alias.name)
            if model:
                self._set("gpu_model", [model], alias.name)
        elif field == "select":
            self._select_nodes(value, alias.name)
        elif alias.per:
            self._set(field, self._multiply(value, alias), alias.name)
        else:
            self._set(field, value, alias.name)

    def _multiply(self, value: str | float, alias: Alias) -> str | float:
        """Returns a worker's total for a size or number that was given per GPU or per core."""
        if not (count := self._current(alias.per)):
            raise ValueError(f"{self._spell(alias.name)} needs {self._spell(alias.per)} too.")
        if isinstance(value, str):
            return exact_size(ceil(parse_size(value) * float(count)))
        return round(value * float(count), 3)

    def _select_nodes(self, nodes: list[str], name: str) -> None:
        labels = self._current("select") or {}
        if not isinstance(labels, dict) or "node" in self._fields.get("select", {}):
            raise ValueError(f"{self._spell(name)} and {self._spell('select')} both name nodes: keep one.")
        self._fields["select"] = {**labels, "node": nodes}
        # As in Slurm, the job gets every node in the list unless it asks for fewer.
        if nodes[1:] and all(self._current(field) is None for field in ("workers", "total", "groups")):
            self._set("workers", len(nodes), name)
            self._check_gpus_are_per_node(len(nodes), name)

    def _check_gpus_are_per_node(self, nodes: int, name: str) -> None:
        """Refuses a --gpus that could count either the whole job, as in Slurm, or each node, as here.

        Slurm needs a GPU for each node, so a count below `nodes` can only be per node.
        """
        count = self._fields["gpus"] if "gpus" in self._given else 0
        if 1 < nodes <= count:
            each = f"{count / nodes:g}" if count % nodes == 0 else "N"
            per_node = self._spell("gpus_per_node")
            raise ValueError(
                f"{self._spell('gpus')} with {self._spell(name)} could mean {count} GPUs in all, "
                f"as in Slurm, or {count} on each node. Write {per_node} {each} for the first, "
                f"or {per_node} {count} for the second."
            )

    def _check_one_task_per_node(self) -> None:
        for alias, expected in zip(TASK_COUNTS, (self._current("workers") or 1, 1), strict=True):
            if alias.name in self._given and self._parse(alias) != expected:
                raise ValueError(
                    f"{self._spell(alias.name)} must come to one task on each node, because promalloc starts "
                    f"the command once for each worker: give {self._spell('workers')}, and "
                    f"{self._spell('colocate')} if they may share a node. For a process on each GPU, "
                    "start the command with torchrun, or use the mpi launcher."
                )

    def _parse(self, alias: Alias) -> Any:
        value = self._given[alias.name]
        try:
            return alias.parse(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        except ValueError as error:
            raise ValueError(f"{self._spell(alias.name)}: {error}.") from None

    def _set(self, field: str, value: object, name: str) -> None:
        if field in self._fields and self._fields[field] != value:
            both = f"{self._spell(self._set_by[field])} and {self._spell(name)}"
            raise ValueError(f"{both} both set the request's {field}: keep one.")
        self._fields[field], self._set_by[field] = value, name

    def _current(self, field: str) -> Any:
        """Returns the value that a field has so far, from the flags or else from the file."""
        return self._fields.get(field, self._from_file.get(field))
