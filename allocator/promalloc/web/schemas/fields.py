"""The base models and the field types that request bodies and query strings are made of.

A type says once how its JSON is read into the scheduler's units, and how it is written back.
"""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidateAs,
    WithJsonSchema,
)

from promalloc.model.request import MAX_CPUS, MAX_GPUS
from promalloc.model.selectors import split_models
from promalloc.model.units import (
    exact_size,
    format_duration,
    from_thousandths,
    parse_duration,
    parse_size,
    quoted,
    to_gpu_thousandths,
    to_thousandths,
)

MAX_TEXT = 253
MAX_CHOICES = 64
MAX_PAGE = 10_000


class Body(BaseModel):
    """The base of request bodies. In all of them, null is the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # The models of the fields that hold objects, for suggesting a name in place of a misspelt one.
    nested: ClassVar[Mapping[str, type[BaseModel]]] = {}


class Query(BaseModel):
    """The base of query strings. By itself, it rejects every parameter."""

    model_config = ConfigDict(extra="forbid")


class FieldConflict(ValueError):
    """Raised by a check across several fields, to name the one that should change."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def string_schema(example: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "examples": [example]})


def state_list(states_by_name: Mapping[str, tuple[Any, ...]], noun: str = "state") -> PlainValidator:
    """Returns a validator for comma-separated names, each of which stands for one or more states."""

    def parse(text: str) -> tuple[Any, ...]:
        names = [name.strip().lower() for name in text.split(",")]
        if unknown := [name for name in names if name not in states_by_name]:
            raise ValueError(f"{quoted(unknown[0])} is not a {noun}: use {', '.join(states_by_name)}")
        return tuple({state: None for name in names for state in states_by_name[name]})

    return PlainValidator(parse)


def _size(value: object) -> int:
    if not isinstance(value, str):
        raise ValueError('a size needs its unit: write text such as "20GiB"')
    return parse_size(value)


def _duration(value: object) -> float:
    if not isinstance(value, str):
        raise ValueError('a duration needs its unit: write text such as "90s" or "2h"')
    if (seconds := parse_duration(value)) < 1:
        raise ValueError("must be at least 1s")
    return seconds


def _moment(value: object) -> float:
    try:
        moment = datetime.fromisoformat(value.upper() if isinstance(value, str) else "")
    except ValueError:
        raise ValueError('must be a time in RFC 3339, such as "2027-03-02T09:00:00+01:00"') from None
    if moment.tzinfo is None:
        raise ValueError("needs its time zone: end it with Z, or with an offset such as +01:00")
    if not 1970 < moment.year < 3000:
        raise ValueError(f"has the year {moment.year}: check it")
    return moment.timestamp()


def _one_line(value: str) -> str:
    if not (stripped := value.strip()) or not stripped.isprintable():
        raise ValueError("must be one line of printable text, not empty")
    return stripped


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _model_names(value: object) -> list[object]:
    given = _as_list(value)
    return [name for each in given for name in (split_models(each) if isinstance(each, str) else [each])]


ShortText = Annotated[str, Field(max_length=MAX_TEXT), AfterValidator(_one_line)]
ONE_OR_MANY = BeforeValidator(_as_list, json_schema_input_type=ShortText | list[ShortText])
_ChoiceList = Annotated[list[ShortText], Field(min_length=1, max_length=MAX_CHOICES)]

ChoicesField = Annotated[tuple[str, ...], ValidateAs(_ChoiceList, tuple), ONE_OR_MANY, PlainSerializer(list)]
GpuModelsField = Annotated[
    tuple[str, ...],
    ValidateAs(_ChoiceList, tuple),
    BeforeValidator(_model_names, json_schema_input_type=ShortText | list[ShortText]),
    PlainSerializer(list),
]
SizeField = Annotated[int, PlainValidator(_size), PlainSerializer(exact_size), string_schema("20GiB")]
DurationField = Annotated[
    float, PlainValidator(_duration), PlainSerializer(format_duration), string_schema("1h30m")
]
MomentField = Annotated[float, PlainValidator(_moment), string_schema("2027-03-02T09:00:00+01:00")]
IN_THOUSANDTHS = PlainSerializer(from_thousandths, return_type=Any)
GpusField = Annotated[
    int, ValidateAs(Annotated[float, Field(ge=0, le=MAX_GPUS)], to_gpu_thousandths), IN_THOUSANDTHS
]
CpusField = Annotated[
    int, ValidateAs(Annotated[float, Field(ge=0, le=MAX_CPUS)], to_thousandths), IN_THOUSANDTHS
]
PageSize = Annotated[int, Field(ge=1, le=MAX_PAGE)]
