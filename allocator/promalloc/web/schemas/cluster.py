"""The inputs and replies of the routes about the whole cluster: totals, GPU-hours and health."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator
from typing_extensions import TypedDict

from promalloc.cluster.gpu_states import GpuState
from promalloc.cluster.usage.gpu_time import GpuTime, UsageTotals
from promalloc.model.node import NodeState
from promalloc.model.units import from_thousandths, quoted
from promalloc.service.views.status import ClusterTotals
from promalloc.store.usage import UsageFilter
from promalloc.web.schemas.fields import FieldConflict, Query, ShortText, string_schema, timestamp

_EPOCH = date(1970, 1, 1)
_PERIOD_NAMES: dict[str, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: day.strftime("%G-W%V"),
    "month": lambda day: day.strftime("%Y-%m"),
    "year": lambda day: day.strftime("%Y"),
}


def _day(text: str) -> date:
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text.strip()):
        with suppress(ValueError):
            return date.fromisoformat(text.strip())
    raise ValueError(f"{quoted(text)} is not a day: write one such as 2027-01-31")


def _grouping(text: str) -> frozenset[str]:
    words = frozenset(word.strip().lower() for word in text.split(","))
    if words != {"none"} and not words <= {"user", "team"}:
        raise ValueError(
            "must be user, team, both with a comma between, or none; to group by time, give period"
        )
    return words


_DayField = Annotated[date, PlainValidator(_day), WithJsonSchema({"type": "string", "format": "date"})]
_GroupingField = Annotated[frozenset[str], PlainValidator(_grouping), string_schema("user,team")]
_PeriodField = Annotated[
    Literal["day", "week", "month", "year"], BeforeValidator(lambda text: text.strip().lower())
]


class UsageQuery(Query):
    by: _GroupingField | None = Field(
        None, description="Group rows by user, team or none; user,team by default"
    )
    period: _PeriodField | None = Field(None, description="Split the rows by this period, in UTC")
    since: _DayField | None = Field(None, description="The first day, in UTC")
    until: _DayField | None = Field(None, description="The last day, in UTC")
    user: ShortText | None = None
    team: ShortText | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.since and self.until and self.until < self.since:
            raise FieldConflict("until", "is before since: swap them")
        return self

    def to_filter(self) -> UsageFilter:
        first, last = ((day - _EPOCH).days for day in (self.since or _EPOCH, self.until or date.max))
        return UsageFilter(first, last, self.user, self.team)


class GpuHours(TypedDict):
    granted_gpu_hours: float
    measured_gpu_hours: float
    used_gpu_hours: float | None
    utilization: float | None


class UsageRow(GpuHours):
    period: str | None
    user: str | None
    team: str | None


class UsageReply(TypedDict):
    by: list[str]
    usage: list[UsageRow]
    total: GpuHours
    as_of: str


class ClusterReply(TypedDict):
    nodes: int
    ready_nodes: int
    gpus: int
    free_gpus: int
    cpus: float
    free_cpus: float
    memory_bytes: int
    free_memory_bytes: int
    leases: int
    queued: int
    node_states: dict[str, int]
    gpu_states: dict[str, int]
    telemetry_age_seconds: float | None


class Health(TypedDict):
    status: str
    version: str


class Readiness(TypedDict):
    status: str
    telemetry: str
    warnings: list[str]


def cluster_view(totals: ClusterTotals) -> ClusterReply:
    return {
        "nodes": sum(totals.nodes.values()),
        "ready_nodes": totals.nodes[NodeState.READY],
        "gpus": sum(totals.gpus.values()),
        "free_gpus": totals.gpus[GpuState.FREE],
        "cpus": from_thousandths(totals.cpus),
        "free_cpus": from_thousandths(totals.free_cpus),
        "memory_bytes": totals.memory,
        "free_memory_bytes": totals.free_memory,
        "leases": sum(totals.leases.values()),
        "queued": totals.queued,
        "node_states": {str(state): count for state, count in totals.nodes.items()},
        "gpu_states": {str(state): count for state, count in totals.gpus.items()},
        "telemetry_age_seconds": None if totals.telemetry_age is None else round(totals.telemetry_age, 3),
    }


def usage_view(query: UsageQuery, totals: UsageTotals, now: float) -> UsageReply:
    """Sums the GPU time of each day, user and team into the rows that the query asks for."""
    by = ["period"] if query.period else []
    by += [name for name in ("user", "team") if query.by is None or name in query.by]
    groups: dict[tuple[str, str, str], GpuTime] = defaultdict(GpuTime)
    total = GpuTime()
    for (day, user, team), time in totals.items():
        period = _PERIOD_NAMES[query.period](_EPOCH + timedelta(day)) if query.period else ""
        groups[period, user if "user" in by else "", team if "team" in by else ""].add(time)
        total.add(time)
    rows = [
        UsageRow(period=period or None, user=user or None, team=team or None, **_hours(time))
        for (period, user, team), time in sorted(groups.items())
    ]
    return UsageReply(by=by, usage=rows, total=_hours(total), as_of=timestamp(now))


def _hours(time: GpuTime) -> GpuHours:
    return GpuHours(
        granted_gpu_hours=round(time.granted / 3600, 6),
        measured_gpu_hours=round(time.measured / 3600, 6),
        used_gpu_hours=round(time.used / 3600, 6) if time.measured else None,
        utilization=round(time.used / time.measured, 4) if time.measured else None,
    )
