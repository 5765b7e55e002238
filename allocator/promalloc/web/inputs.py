"""What callers may send to the routes that make no lease."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from promalloc.model.lease import LeaseState
from promalloc.model.node import NodeState
from promalloc.model.units import quoted
from promalloc.store.store import LIVE_STATES
from promalloc.web.field_types import Body, Duration, Text, text_schema

MAX_PAGE = 10_000
MAX_WAIT = 60
Card = Annotated[
    Text,
    BeforeValidator(
        lambda value: str(value) if type(value) is int else value, json_schema_input_type=int | str
    ),
]


class RenewBody(Body):
    ttl: Duration | None = Field(None, description="Replaces the lease's ttl")


class DrainBody(Body):
    reason: Text | None = None
    gpu: Card | None = Field(None, description="A GPU's index or UUID: only that GPU is drained")


class AnnounceBody(Body):
    """The host is the one that this call comes from."""

    node: Text
    port: int = Field(ge=1, le=65535)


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
    text_schema("active,orphaned"),
]
NodeStates = Annotated[
    tuple[NodeState, ...] | None,
    _states({str(state): state for state in NodeState}, {}),
    text_schema("down,stale"),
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


class EventsQuery(Query):
    node: Text | None = None
    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: int = Field(0, ge=0, lt=2**63, description="Only events with a higher id")


class UndrainQuery(Query):
    gpu: Text | None = Field(None, description="A GPU's index or UUID")


class LeaseQuery(Query):
    wait: int = Field(0, ge=0, le=MAX_WAIT, description="Seconds to wait for it to leave the queue")


class ReleaseQuery(Query):
    stopped: bool = Field(False, description="The job has ended, so its GPUs need not settle")
