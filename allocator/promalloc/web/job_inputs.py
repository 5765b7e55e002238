"""Requests for a lease, and what they mean to the core."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from promalloc.model.node import label_key
from promalloc.model.request import ANONYMOUS, MAX_PRIORITY, MAX_WORKERS, Group, Request
from promalloc.model.resources import Resources
from promalloc.model.units import GIB, MILLI, parse_number, to_thousandths
from promalloc.scheduler.adoption import Adoption
from promalloc.web.field_types import (
    Body,
    Choices,
    Cpus,
    Duration,
    FieldConflict,
    Gpus,
    Models,
    Size,
    Text,
    as_list,
)

MAX_LABELS = 16
MAX_GROUPS = 16
MAX_PORTS = 1000
MAX_PORTS_IN_ALL = 100_000
MAX_PORTS_OF_A_TOTAL = 100
MAX_TOTAL_GPUS = 1_000_000
MAX_TOTAL_CPUS = 100_000_000
_AMOUNTS = ("gpus", "vram", "cpus", "memory")
_PLAIN_HEAD: dict[str, Any] = {"cpus": MILLI, "memory": 2 * GIB}

Label = Annotated[Text, AfterValidator(label_key)]


class WorkerBody(Body):
    gpus: Gpus | None = Field(None, description="Whole GPUs, or a share of one below 1")
    vram: Size | None = Field(None, description="Memory to reserve on a shared GPU; not beside gpus")
    cpus: Cpus | None = Field(None, description="Cores")
    memory: Size | None = Field(None, description="RAM")
    disk: Size | None = Field(None, description="Free disk needed; it is not reserved")
    gpu_model: Models | None = Field(None, description="Allowed models, such as A100 or RTX4090, or a glob")
    min_gpu_memory: Size | None = Field(None, description="Least GPU size")
    select: dict[Text, Choices] | None = Field(None, max_length=MAX_LABELS, description="Label values needed")

    @model_validator(mode="after")
    def _resources_agree(self) -> Self:
        if self.vram is not None and self.gpus is not None:
            raise FieldConflict("vram", "cannot stand beside gpus: ask for memory or for GPUs, not both")
        if self.vram == 0:
            raise FieldConflict("vram", "must be above 0: leave it out for a job with no GPU")
        if self.select and len({key.casefold() for key in self.select}) < len(self.select):
            raise FieldConflict("select", "names one label twice: give it a list of values")
        return self

    def _resources(self) -> dict[str, Any]:
        select = sorted((key.casefold(), tuple(values)) for key, values in (self.select or {}).items())
        return {
            "gpus": None if self.gpus is None else int(self.gpus),
            "vram": self.vram,
            "cpus": None if self.cpus is None else int(self.cpus),
            "memory": self.memory,
            "disk": self.disk,
            "gpu_model": tuple(self.gpu_model) if self.gpu_model else None,
            "min_gpu_memory": self.min_gpu_memory,
            "select": tuple(select),
        }


class GroupBody(WorkerBody):
    """Like workers. Resources are per worker."""

    name: Text
    workers: int | None = Field(None, ge=1, le=MAX_WORKERS)

    def to_group(self) -> Group:
        return Group(self.name, self.workers or 1, **self._resources())


class HeadBody(WorkerBody):
    """With no amounts, 1 core and 2GiB."""

    own_node: bool | None = Field(None, description="No worker may share its node")

    def to_group(self) -> Group:
        plain = all(getattr(self, name) is None for name in _AMOUNTS)
        return Group(own_node=bool(self.own_node), **self._resources() | (_PLAIN_HEAD if plain else {}))


class TotalBody(Body):
    """Over all the workers."""

    gpus: float | None = Field(None, ge=0, le=MAX_TOTAL_GPUS, description="Whole GPUs")
    cpus: Annotated[float, Field(ge=0, le=MAX_TOTAL_CPUS), AfterValidator(to_thousandths)] | None = None
    memory: Size | None = None

    @model_validator(mode="after")
    def _is_something(self) -> Self:
        if (self.gpus or 0) % 1:
            raise FieldConflict("gpus", "must be whole GPUs: for shares, give gpus and workers")
        if not (self.gpus or self.cpus or self.memory):
            raise ValueError("must have gpus, cpus or memory above 0")
        return self

    def to_total(self) -> Resources:
        return Resources(int(self.gpus or 0) * MILLI, int(self.cpus or 0), self.memory or 0)


class PlaceBody(Body):
    latitude: float = Field(ge=-90, le=90)
    longitude: float = Field(ge=-180, le=180)


def _head(value: object) -> object:
    if not isinstance(value, bool | dict | None):
        raise ValueError('must be true, or resources such as {"cpus": 4, "memory": "16GiB"}')
    return {} if value is True else None if value is False else value


def _groups(value: object) -> object:
    if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()):
        return [{**group, "name": name} for name, group in value.items()]
    if not isinstance(value, list | None) or not all(isinstance(each, dict) for each in value or ()):
        raise ValueError('must be a list such as [{"name": "train", "workers": 2, "gpus": 8}]')
    return value


def _near(value: object) -> Literal["head"] | PlaceBody | None:
    if isinstance(value, str) and value.strip().casefold() == "head":
        return "head"
    try:
        if isinstance(value, str) and (pair := re.fullmatch(r"([^,]+),([^,]+)", value)):
            value = {"latitude": parse_number(pair[1].strip()), "longitude": parse_number(pair[2].strip())}
        return None if value is None else PlaceBody.model_validate(value)
    except ValueError:
        raise ValueError(
            'must be "head" or a place in degrees: {"latitude": 52.4, "longitude": 4.9}, or "52.4,4.9"'
        ) from None


Head = Annotated[HeadBody | None, BeforeValidator(_head, json_schema_input_type=bool | HeadBody | None)]
Groups = Annotated[
    Annotated[list[GroupBody], Field(min_length=1, max_length=MAX_GROUPS)] | None,
    BeforeValidator(_groups, json_schema_input_type=list[GroupBody] | dict[str, dict[str, Any]] | None),
]
Near = Annotated[
    Literal["head"] | PlaceBody | None, BeforeValidator(_near, json_schema_input_type=str | PlaceBody | None)
]
Labels = Annotated[
    list[Label],
    Field(max_length=MAX_LABELS),
    BeforeValidator(as_list, json_schema_input_type=Text | list[Text]),
]


class Holder(Body):
    job: Text | None = None
    user: Text | None = None
    team: Text | None = None
    priority: int | None = Field(
        None, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher goes first in the queue"
    )
    ttl: Duration | None = Field(None, description="Time allowed between renewals; 1h by default")
    max_runtime: Duration | None = Field(None, description="Time after which it cannot be renewed")

    def _holder(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OF_HOLDER} | {"user": self.user or ANONYMOUS}


_OF_HOLDER = tuple(Holder.model_fields)


class AllocateBody(Holder, WorkerBody):
    """Resources are per worker. What is left out is neither reserved nor tested, unless a rule gives it."""

    workers: int | None = Field(None, ge=1, le=MAX_WORKERS, description="How many, each on its own node")
    total: TotalBody | None = Field(
        None, description="In place of workers and their amounts: on the fewest nodes"
    )
    uneven: bool | None = Field(None, description="The total's GPUs need not be split evenly")
    groups: Groups = Field(None, description="In place of workers and their amounts: unlike workers")
    head: Head = Field(None, description="A member of its own that leads; true is 1 core and 2GiB")
    colocate: bool | None = Field(None, description="Workers may share a node")
    mix_models: bool | None = Field(None, description="A group's GPUs may be of several models")
    same: Labels | None = Field(None, description="Labels whose value all members share")
    spread: Label | None = Field(None, description="A label in which all workers differ")
    near: Near = Field(None, description='A place to be close to, or "head"')
    resident: Text | None = Field(None, description="Prefer nodes that have this model loaded")
    ports: int | None = Field(
        None, ge=0, le=MAX_PORTS, description="Ports for each member; the leader has one anyway"
    )
    wait: bool | None = Field(None, description="Queue if it is busy or over a quota")
    dry_run: bool | None = Field(None, description="Decide and explain, but hold nothing")

    @model_validator(mode="after")
    def _shape_agrees(self) -> Self:
        shape = "total" if self.total else "groups" if self.groups else None
        for name in (*_AMOUNTS, "workers") if shape else ():
            if getattr(self, name) is not None:
                mend = "move it into each group" if self.groups else "ask in total or per worker, not both"
                raise FieldConflict(name, f"cannot stand beside {shape}: {mend}")
        if self.total and (self.groups or self.colocate):
            other = "groups" if self.groups else "colocate"
            raise FieldConflict(other, "cannot stand beside total, which makes one worker on each node")
        if self.uneven and not self.total:
            raise FieldConflict("uneven", "is about the GPUs of a total: add total, or leave it out")
        if self.spread in (self.same or ()):
            raise FieldConflict("spread", "names a label that same names too: keep one")
        return self

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        groups = self.groups or []
        if len({group.name.casefold() for group in groups}) < len(groups):
            raise FieldConflict("groups", "has one name twice: give each group its own")
        workers = sum(group.workers or 1 for group in groups) or self.workers or 1
        if workers > MAX_WORKERS:
            raise FieldConflict("groups", f"may have at most {MAX_WORKERS} workers in all")
        if self.colocate and workers * len(groups) > MAX_WORKERS:
            raise FieldConflict(
                "colocate", f"allows at most {MAX_WORKERS // len(groups)} workers in this many groups"
            )
        if self.total and (self.ports or 0) > MAX_PORTS_OF_A_TOTAL:
            raise FieldConflict("ports", f"may be at most {MAX_PORTS_OF_A_TOTAL} beside total")
        if workers * (self.ports or 0) > MAX_PORTS_IN_ALL:
            raise FieldConflict("ports", f"may come to at most {MAX_PORTS_IN_ALL} over all workers")
        return self

    def to_request(self) -> Request:
        return Request(
            **self._resources(),
            **self._holder(),
            workers=self.workers or 1,
            total=self.total.to_total() if self.total else None,
            uneven=bool(self.uneven),
            groups=tuple(group.to_group() for group in self.groups or ()),
            head=self.head.to_group() if self.head else None,
            colocate=bool(self.colocate),
            mix_models=bool(self.mix_models),
            same=tuple(dict.fromkeys(self.same or ())),
            spread=self.spread,
            near=(self.near.latitude, self.near.longitude) if isinstance(self.near, PlaceBody) else self.near,
            resident=self.resident,
            ports=self.ports or 0,
        )


class AdoptBody(Holder):
    """Makes a lease of the whole GPUs that only `user` has processes on."""

    user: Text = Field(description="The login name that the processes run under")
    nodes: Choices | None = Field(None, description="Where to look; everywhere by default")
    cards: list[Annotated[int, Field(ge=0, le=9999)]] | None = Field(
        None,
        min_length=1,
        max_length=64,
        description="Indices that must all be adopted, on each of the nodes",
    )

    def to_adoption(self) -> Adoption:
        return Adoption(Request(**self._holder()), tuple(self.nodes or ()), tuple(self.cards or ()))

    @model_validator(mode="after")
    def _gpus_have_a_node(self) -> Self:
        if self.cards and not self.nodes:
            raise FieldConflict("cards", "needs nodes: say whose GPUs these are")
        return self
