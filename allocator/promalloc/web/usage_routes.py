import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from typing import Annotated, Literal, Self

from flask import Blueprint, Response
from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator
from typing_extensions import TypedDict

from promalloc.cluster.usage.gpu_time import GpuTime, UsageTotals
from promalloc.model.units import quoted
from promalloc.service.service import Service
from promalloc.store.usage import UsageFilter
from promalloc.web.field_types import FieldConflict, Text, text_schema
from promalloc.web.inputs import Query
from promalloc.web.lease_views import timestamp
from promalloc.web.parsing import read_query
from promalloc.web.problems import json_response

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
        raise ValueError("must be user, team, both with a comma between, or none; for time, give period")
    return words


Day = Annotated[date, PlainValidator(_day), WithJsonSchema({"type": "string", "format": "date"})]
Grouping = Annotated[frozenset[str], PlainValidator(_grouping), text_schema("user,team")]
Period = Annotated[
    Literal["day", "week", "month", "year"], BeforeValidator(lambda text: text.strip().lower())
]


class UsageQuery(Query):
    by: Grouping | None = Field(None, description="user, team or none; user,team by default")
    period: Period | None = Field(None, description="Rows for each of these, in UTC")
    since: Day | None = Field(None, description="The first day, in UTC")
    until: Day | None = Field(None, description="The last day, in UTC")
    user: Text | None = None
    team: Text | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.since and self.until and self.until < self.since:
            raise FieldConflict("until", "is before since: swap them")
        return self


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


def usage_routes(service: Service) -> Blueprint:
    routes = Blueprint("usage", __name__)

    @routes.get("/usage")
    def usage() -> Response:
        query = read_query(UsageQuery)
        first, last = ((day - _EPOCH).days for day in (query.since or _EPOCH, query.until or date.max))
        wanted = UsageFilter(first, last, query.user, query.team)
        return json_response(_reply(query, *service.meter.report(wanted, by_day=bool(query.period))))

    return routes


def _reply(query: UsageQuery, totals: UsageTotals, now: float) -> UsageReply:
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
