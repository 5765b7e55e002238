"""The bodies of POST /allocate, /adopt and /reservations: the server's one definition of a request's fields.

A field has the same name here as in `Request`, and its type converts to and from the value that `Request`
holds. Parsing, /openapi.json and the suggestion in a refusal all follow from that.
"""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidateAs,
    model_validator,
)

from promalloc.model.node import label_key
from promalloc.model.request import (
    MAX_GRACE,
    MAX_PRIORITY,
    MAX_WORKERS,
    Coordinates,
    Group,
    LabelSelection,
    Request,
)
from promalloc.model.resources import Resources
from promalloc.model.units import GIB, MILLI, parse_number, to_thousandths
from promalloc.scheduler.adoption import Adoption
from promalloc.web.schemas.fields import (
    IN_THOUSANDTHS,
    ONE_OR_MANY,
    Body,
    ChoicesField,
    CpusField,
    DurationField,
    FieldConflict,
    GpuModelsField,
    GpusField,
    MomentField,
    ShortText,
    SizeField,
)

MAX_LABELS = 16
MAX_GROUPS = 16
MAX_PORTS = 1000
MAX_PORTS_IN_ALL = 100_000
MAX_PORTS_WITH_TOTAL = 100
MAX_TOTAL_GPUS = 1_000_000
MAX_TOTAL_CPUS = 100_000_000
_AMOUNTS = ("gpus", "vram", "cpus", "memory")
_DEFAULT_HEAD = {"cpus": MILLI, "memory": 2 * GIB}


class _StructBody(Body):
    """A body whose fields mirror those of one of the model's structs."""

    def given(self, *, omit: tuple[str, ...] = ()) -> dict[str, Any]:
        """Returns the fields that the caller set, as keyword arguments for the struct."""
        return {name: value for name, value in vars(self).items() if value is not None and name not in omit}

    @classmethod
    def render(cls, struct: msgspec.Struct) -> dict[str, Any]:
        """Returns the JSON that this model reads back as `struct`, without the fields at their defaults."""
        names = [name for name in msgspec.to_builtins(struct) if name in cls.model_fields]
        rendered = cls.model_construct(**{name: getattr(struct, name) for name in names}).model_dump()
        return {name: rendered[name] for name in names}


def _label_selection(values_by_label: dict[str, tuple[str, ...]]) -> LabelSelection:
    selection = {label.casefold(): values for label, values in values_by_label.items()}
    if len(selection) < len(values_by_label):
        raise ValueError("names one label twice: give it a list of values")
    return tuple(sorted(selection.items()))


LabelKeyField = Annotated[ShortText, AfterValidator(label_key)]
LabelKeysField = Annotated[
    tuple[str, ...],
    ValidateAs(
        Annotated[list[LabelKeyField], Field(max_length=MAX_LABELS)], lambda keys: tuple(dict.fromkeys(keys))
    ),
    ONE_OR_MANY,
    PlainSerializer(list),
]
SelectField = Annotated[
    LabelSelection,
    ValidateAs(Annotated[dict[ShortText, ChoicesField], Field(max_length=MAX_LABELS)], _label_selection),
    PlainSerializer(lambda selection: {label: list(values) for label, values in selection}),
]


class _MemberFields(_StructBody):
    """What one worker, or the head, needs of its node."""

    gpus: GpusField | None = Field(None, description="Whole GPUs, or a share of one GPU if below 1")
    vram: SizeField | None = Field(None, description="Memory to reserve on a shared GPU, in place of gpus")
    cpus: CpusField | None = Field(None, description="CPU cores")
    memory: SizeField | None = Field(None, description="RAM")
    disk: SizeField | None = Field(
        None, description="Free disk space that the node needs; it is not reserved"
    )
    gpu_model: GpuModelsField | None = Field(
        None, description="GPU models, such as A100 or RTX4090, or globs"
    )
    min_gpu_memory: SizeField | None = Field(
        None, description="The least total memory that each GPU may have"
    )
    select: SelectField | None = Field(None, description="Node labels, each with its allowed values")

    @model_validator(mode="after")
    def _check_vram(self) -> Self:
        if self.vram is not None and self.gpus is not None:
            raise FieldConflict("vram", "cannot be combined with gpus: ask for GPU memory or for GPUs")
        if self.vram == 0:
            raise FieldConflict("vram", "must be above 0: leave it out for a job with no GPU")
        return self


class GroupBody(_MemberFields):
    """A group of identical workers. Resources are per worker."""

    name: ShortText
    workers: int | None = Field(None, ge=1, le=MAX_WORKERS)


class HeadBody(_MemberFields):
    """The head's resources. If no amount is given, it gets 1 core and 2GiB."""

    own_node: bool | None = Field(None, description="Keep the workers off the head's node")

    def to_group(self) -> Group:
        given = self.given()
        return Group(**(given | _DEFAULT_HEAD if given.keys().isdisjoint(_AMOUNTS) else given))


def _whole_gpus(gpus: float) -> int:
    if gpus % 1:
        raise ValueError("must be whole GPUs: for shares, give gpus and workers")
    return int(gpus) * MILLI


_TotalGpus = ValidateAs(Annotated[float, Field(ge=0, le=MAX_TOTAL_GPUS)], _whole_gpus)
_TotalCpus = ValidateAs(Annotated[float, Field(ge=0, le=MAX_TOTAL_CPUS)], to_thousandths)


class TotalBody(_StructBody):
    """Resources summed over all the workers."""

    gpus: Annotated[int, _TotalGpus, IN_THOUSANDTHS] | None = Field(None, description="Whole GPUs")
    cpus: Annotated[int, _TotalCpus, IN_THOUSANDTHS] | None = None
    memory: SizeField | None = None

    def to_total(self) -> Resources:
        if not any(self.given().values()):
            raise ValueError("must have gpus, cpus or memory above 0")
        return Resources(**self.given())


class PlaceBody(Body):
    """A place on Earth, in degrees."""

    latitude: float = Field(ge=-90, le=90)
    longitude: float = Field(ge=-180, le=180)


def _expand_head(value: object) -> object:
    if not isinstance(value, bool | dict | None):
        raise ValueError('must be true, or resources such as {"cpus": 4, "memory": "16GiB"}')
    return {} if value is True else None if value is False else value


def _expand_groups(value: object) -> object:
    if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()):
        return [{**group, "name": name} for name, group in value.items()]
    if not isinstance(value, list | None) or not all(isinstance(each, dict) for each in value or ()):
        raise ValueError('must be a list such as [{"name": "train", "workers": 2, "gpus": 8}]')
    return value


def _to_groups(bodies: list[GroupBody]) -> tuple[Group, ...]:
    return tuple(Group(**body.given()) for body in bodies)


def _parse_near(value: object) -> Literal["head"] | Coordinates | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().casefold() == "head":
        return "head"
    try:
        if isinstance(value, str) and (pair := re.fullmatch(r"([^,]+),([^,]+)", value)):
            value = {"latitude": parse_number(pair[1].strip()), "longitude": parse_number(pair[2].strip())}
        place = PlaceBody.model_validate(value)
    except ValueError:
        raise ValueError(
            'must be "head" or a place in degrees: {"latitude": 52.4, "longitude": 4.9}, or "52.4,4.9"'
        ) from None
    return place.latitude, place.longitude


def _render_near(near: Literal["head"] | Coordinates) -> object:
    return near if near == "head" else {"latitude": near[0], "longitude": near[1]}


GraceField = Annotated[DurationField, AfterValidator(lambda seconds: min(seconds, MAX_GRACE))]
TotalField = Annotated[
    Resources, ValidateAs(TotalBody, TotalBody.to_total), PlainSerializer(TotalBody.render)
]
HeadField = Annotated[
    Annotated[Group, ValidateAs(HeadBody, HeadBody.to_group)] | None,
    BeforeValidator(_expand_head, json_schema_input_type=bool | HeadBody | None),
    PlainSerializer(HeadBody.render, when_used="unless-none"),
]
_GroupList = Annotated[list[GroupBody], Field(min_length=1, max_length=MAX_GROUPS)]
GroupsField = Annotated[
    Annotated[tuple[Group, ...], ValidateAs(_GroupList, _to_groups)] | None,
    BeforeValidator(
        _expand_groups, json_schema_input_type=list[GroupBody] | dict[str, dict[str, Any]] | None
    ),
    PlainSerializer(lambda groups: list(map(GroupBody.render, groups)), when_used="unless-none"),
]
NearField = Annotated[
    Literal["head"] | Coordinates | None,
    PlainValidator(_parse_near, json_schema_input_type=str | PlaceBody | None),
    PlainSerializer(_render_near, when_used="unless-none"),
]


class _OwnerFields(_StructBody):
    job: ShortText | None = None
    user: ShortText | None = None
    team: ShortText | None = None


class _LeaseFields(_OwnerFields):
    """Whose lease it is, and how long it lasts."""

    priority: int | None = Field(
        None, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher goes first in the queue"
    )
    ttl: DurationField | None = Field(None, description="Time allowed between renewals; 1h by default")
    max_runtime: DurationField | None = Field(
        None, description="Time after which the lease cannot be renewed"
    )


class _ShapeFields(_MemberFields):
    """The members of a job, and where they may go."""

    nested: ClassVar[dict[str, type[BaseModel]]] = {"groups": GroupBody, "head": HeadBody, "total": TotalBody}

    workers: int | None = Field(
        None,
        ge=1,
        le=MAX_WORKERS,
        description="How many workers; each has its own node unless colocate is set",
    )
    total: TotalField | None = Field(
        None, description="Resources for the whole job, on the fewest nodes, in place of workers and amounts"
    )
    uneven: bool | None = Field(None, description="Allow the GPUs of a total to be split unevenly")
    groups: GroupsField = Field(
        None, description="Worker groups with different resources, in place of workers and amounts"
    )
    head: HeadField = Field(None, description="A separate member that leads; true gives it 1 core and 2GiB")
    colocate: bool | None = Field(None, description="Allow workers to share a node")
    mix_models: bool | None = Field(None, description="Allow a group's GPUs to be of several models")
    same: LabelKeysField | None = Field(None, description="Labels that must have one value for all members")
    spread: LabelKeyField | None = Field(None, description="A label whose value must differ for each worker")
    near: NearField = Field(None, description='A place to be close to, or "head"')
    resident: ShortText | None = Field(None, description="Prefer nodes that have this ML model loaded")
    ports: int | None = Field(
        None, ge=0, le=MAX_PORTS, description="Ports for each member; the leader always gets at least one"
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        shape = "total" if self.total else "groups" if self.groups else None
        for name in (*_AMOUNTS, "workers") if shape else ():
            if getattr(self, name) is not None:
                remedy = "move it into each group" if self.groups else "ask in total or per worker, not both"
                raise FieldConflict(name, f"cannot be combined with {shape}: {remedy}")
        if self.total and (self.groups or self.colocate):
            other = "groups" if self.groups else "colocate"
            raise FieldConflict(other, "cannot be combined with total, which makes one worker on each node")
        if self.uneven and not self.total:
            raise FieldConflict("uneven", "applies only to the GPUs of a total: add total, or leave it out")
        if self.spread in (self.same or ()):
            raise FieldConflict("spread", "names a label that is also in same: keep one")
        return self

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        groups = self.groups or ()
        if len({str(group.name).casefold() for group in groups}) < len(groups):
            raise FieldConflict("groups", "has one name twice: give each group its own")
        workers = sum(group.workers for group in groups) or self.workers or 1
        if workers > MAX_WORKERS:
            raise FieldConflict("groups", f"may have at most {MAX_WORKERS} workers in all")
        if self.colocate and workers * len(groups) > MAX_WORKERS:
            raise FieldConflict(
                "colocate", f"allows at most {MAX_WORKERS // len(groups)} workers in this many groups"
            )
        if self.total and (self.ports or 0) > MAX_PORTS_WITH_TOTAL:
            raise FieldConflict("ports", f"may be at most {MAX_PORTS_WITH_TOTAL} when combined with total")
        if workers * (self.ports or 0) > MAX_PORTS_IN_ALL:
            raise FieldConflict("ports", f"may come to at most {MAX_PORTS_IN_ALL} over all workers")
        return self


class AllocateBody(_LeaseFields, _ShapeFields):
    """Resources are per worker. What is left out is neither reserved nor checked, unless a rule sets it."""

    preemptible: bool | None = Field(
        None, description="The job may be told to leave, and in return may use what others have a claim to"
    )
    grace: GraceField | None = Field(
        None,
        description="Time that the job needs to stop, after a notice or its max_runtime; at most 10m counts",
    )
    reservation: ShortText | None = Field(None, description="One of your reservations, in which to run")
    resumes: ShortText | None = Field(
        None, description="A lease that was preempted, whose age in the queue to keep"
    )
    wait: bool | None = Field(
        None, description="Join the queue if there is no room now, or a quota is used up"
    )
    dry_run: bool | None = Field(None, description="Show the placement without making a lease")

    def to_request(self) -> Request:
        return Request(**self.given(omit=("resumes", "wait", "dry_run")))


class ReserveBody(_OwnerFields, _ShapeFields):
    """Asks for a reservation. Amounts such as `gpus` are for each worker."""

    start: MomentField
    duration: DurationField
    dry_run: bool | None = Field(None, description="Show the placement without making a reservation")

    def to_request(self) -> Request:
        return Request(**self.given(omit=("start", "duration", "dry_run")))


class AdoptBody(_LeaseFields):
    """Makes a lease of the whole GPUs on which only `user` has processes."""

    user: ShortText = Field(description="The login name that the processes run under")
    nodes: ChoicesField | None = Field(None, description="The nodes to look at; all of them by default")
    cards: list[Annotated[int, Field(ge=0, le=9999)]] | None = Field(
        None, min_length=1, max_length=64, description="GPU indices that must all be adopted, on each node"
    )

    def to_adoption(self) -> Adoption:
        request = Request(**self.given(omit=("nodes", "cards")))
        return Adoption(request, self.nodes or (), tuple(self.cards or ()))

    @model_validator(mode="after")
    def _check_gpus_have_nodes(self) -> Self:
        if self.cards and not self.nodes:
            raise FieldConflict("cards", "needs nodes: say which nodes these GPUs are on")
        return self
