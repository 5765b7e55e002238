"""The kinds of value that requests are made of."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
)

from promalloc.model.request import MAX_CPUS, MAX_GPUS
from promalloc.model.selectors import split_models
from promalloc.model.units import parse_duration, parse_size, to_gpu_thousandths, to_thousandths

MAX_TEXT = 253
MAX_CHOICES = 64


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


def as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _models(value: object) -> list[object]:
    given = value if isinstance(value, list) else [value]
    return [name for each in given for name in (split_models(each) if isinstance(each, str) else [each])]


def text_schema(example: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "examples": [example]})


Size = Annotated[int, PlainValidator(_size), text_schema("20GiB")]
Duration = Annotated[float, PlainValidator(_lease_time), text_schema("1h30m")]
Text = Annotated[str, Field(max_length=MAX_TEXT), AfterValidator(_text)]
Choices = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_CHOICES),
    BeforeValidator(as_list, json_schema_input_type=Text | list[Text]),
]
Models = Annotated[
    list[Text],
    Field(min_length=1, max_length=MAX_CHOICES),
    BeforeValidator(_models, json_schema_input_type=Text | list[Text]),
]
Gpus = Annotated[float, Field(ge=0, le=MAX_GPUS), AfterValidator(to_gpu_thousandths)]
Cpus = Annotated[float, Field(ge=0, le=MAX_CPUS), AfterValidator(to_thousandths)]


class Body(BaseModel):
    """null is the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class FieldConflict(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field
