"""What callers may send, and what it means to the core."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from promalloc.core.lease import LeaseState
from promalloc.core.node import NodeState
from promalloc.core.request import ANONYMOUS, MAX_CPUS, MAX_GPUS, MAX_PRIORITY, MAX_WORKERS, Request
from promalloc.core.units import (
    parse_duration,
    parse_size,
    quoted,
    to_gpu_thousandths,
    to_thousandths,
)
from promalloc.store.store import LIVE_STATES

MAX_TEXT = 253
MAX_CHOICES = 64
MAX_LABELS = 16
MAX_PAGE = 10_000
# Named by the API's design, and refused plainly until they are built.
LATER_FIELDS = ("total", "groups", "head", "colocate", "same", "spread", "near", "resident", "ports", "wait")


def _size(value: object) -> int:
    if not isinstance(value, str):
        raise ValueError('a size needs its unit: write text such as "20GiB"')
    return parse_size(value)


def _lease_time(value: object) -> float:
    if not isinstance(value, str):
        raise ValueError('a duration needs its unit: write text such as "90s" or "2h"')
    if parse_duration(value) < 1:
        raise ValueError("must be at least 1s")
    return parse_duration(value)


def _text(value: str) -> str:
    if not value.strip() or not value.strip().isprintable():
        raise ValueError("must be one line of printable text, not empty")
    return value.strip()


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _text_schema(example: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "examples": [example]})


Size = Annotated[int, PlainValidator(_size), _text_schema("20GiB")]
Duration = Annotated[float, PlainValidator(_lease_time), _text_schema("1h30m")]
Text = Annotated[str, Field(max_length=MAX_TEXT), AfterValidator(_text)]
Choices = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_CHOICES),
    BeforeValidator(_as_list, json_schema_input_type=Text | list[Text]),
]
Gpus = Annotated[float, Field(ge=0, le=MAX_GPUS), AfterValidator(to_gpu_thousandths)]
Cpus = Annotated[float, Field(ge=0, le=MAX_CPUS), AfterValidator(to_thousandths)]


class Body(BaseModel):
    """null is the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class AllocateBody(Body):
    """Resources are per worker. What is left out is neither reserved nor tested, unless a rule gives it."""

    gpus: Gpus | None = Field(None, description="Whole cards, or a share of one below 1")
    vram: Size | None = Field(None, description="Memory to reserve on a shared card; not beside gpus")
    cpus: Cpus | None = Field(None, description="Cores")
    memory: Size | None = Field(None, description="RAM")
    disk: Size | None = Field(None, description="Free disk needed; it is not reserved")
    gpu_model: Choices | None = Field(None, description="Allowed models: whole words in any case, or a glob")
    min_gpu_memory: Size | None = Field(None, description="Least card size")
    workers: int | None = Field(None, ge=1, le=MAX_WORKERS, description="How many, each on its own node")
    select: dict[Text, Choices] | None = Field(None, max_length=MAX_LABELS, description="Label values needed")
    job: Text | None = None
    user: Text | None = None
    team: Text | None = None
    priority: int | None = Field(None, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="For rules to test")
    ttl: Duration | None = Field(None, description="Time allowed between renewals; 1h by default")
    max_runtime: Duration | None = Field(None, description="Time after which it cannot be renewed")
    dry_run: bool | None = Field(None, description="Decide and explain, but hold nothing")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.vram is not None and self.gpus is not None:
            raise FieldConflict("vram", "cannot stand beside gpus: ask for memory or for cards, not both")
        if self.vram == 0:
            raise FieldConflict("vram", "must be above 0: leave it out for a job with no GPU")
        if self.select and len({key.casefold() for key in self.select}) < len(self.select):
            raise FieldConflict("select", "names one label twice: give it a list of values")
        return self

    def to_request(self) -> Request:
        select = sorted((key.casefold(), tuple(values)) for key, values in (self.select or {}).items())
        return Request(
            gpus=None if self.gpus is None else int(self.gpus),
            vram=self.vram,
            cpus=None if self.cpus is None else int(self.cpus),
            memory=self.memory,
            disk=self.disk,
            gpu_model=tuple(self.gpu_model) if self.gpu_model else None,
            min_gpu_memory=self.min_gpu_memory,
            workers=self.workers or 1,
            select=tuple(select),
            job=self.job,
            user=self.user or ANONYMOUS,
            team=self.team,
            priority=self.priority,
            ttl=self.ttl,
            max_runtime=self.max_runtime,
        )


class FieldConflict(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class RenewBody(Body):
    ttl: Duration | None = Field(None, description="Replaces the lease's ttl")


class DrainBody(Body):
    reason: Text | None = None


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


def _states(known: dict[str, Any], groups: dict[str, tuple[Any, ...]]) -> PlainValidator:
    def parse(text: str) -> tuple[Any, ...]:
        options = {name: (state,) for name, state in known.items()} | groups
        words = [word.strip().lower() for word in text.split(",")]
        if unknown := [word for word in words if word not in options]:
            raise ValueError(f"{quoted(unknown[0])} is no state: use {', '.join(options)}")
        return tuple({state: None for word in words for state in options[word]})

    return PlainValidator(parse)


LeaseStates = Annotated[
    tuple[LeaseState, ...] | None,
    _states({str(state): state for state in LeaseState}, {"live": LIVE_STATES, "all": tuple(LeaseState)}),
    _text_schema("active,orphaned"),
]
NodeStates = Annotated[
    tuple[NodeState, ...] | None,
    _states({str(state): state for state in NodeState}, {}),
    _text_schema("down,stale"),
]


class LeasesQuery(Query):
    state: LeaseStates = Field(None, description="States with commas between, or all; live by default")
    user: Text | None = None
    team: Text | None = None
    job: Text | None = None
    node: Text | None = None
    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: int = Field(0, ge=0, lt=2**63, description="Set by the `next` link")


class NodesQuery(Query):
    state: NodeStates = Field(None, description="States with commas between")
    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: str = Field("", description="Set by the `next` link")


class ReleaseQuery(Query):
    stopped: bool = Field(False, description="The job has ended, so its cards need not settle")
