"""The inputs and replies of the routes that report GPU-hours and waste."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator
from typing_extensions import TypedDict

from promalloc.cluster.usage.gpu_time import GpuTime, UsageTotals
from promalloc.cluster.usage.waste import Waste, WasteKind
from promalloc.model.periods import DAY, EPOCH, Period
from promalloc.model.policy import Policy
from promalloc.model.units import quoted
from promalloc.store.usage import UsageFilter
from promalloc.web.schemas.fields import (
    FieldConflict,
    PageSize,
    Query,
    ShortText,
    state_list,
    string_schema,
    timestamp,
)

_GROUPS = ("user", "team", "gpu_model")
_WASTE_KINDS = {str(kind): (kind,) for kind in WasteKind}
_REMEDIES = {
    WasteKind.PARKED: "Ask its user to end the job, or set reclaim_unused in the rules.",
    WasteKind.IDLE: "Ask its user to release what they do not need, or set reclaim_idle in the rules.",
    WasteKind.OVERUSE: "Ask its user to request what the job needs.",
    WasteKind.INTRUDER: "Ask that user to end the processes, and to start jobs with `promalloc run`.",
    WasteKind.OVERTIME: "Ask its user to end the job. Its GPUs stay taken until it has gone.",
}


def _day(text: str) -> date:
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text.strip()):
        with suppress(ValueError):
            return date.fromisoformat(text.strip())
    raise ValueError(f"{quoted(text)} is not a day: write one such as 2027-01-31")


def _grouping(text: str) -> frozenset[str]:
    words = (word.strip().lower().replace("-", "_") for word in text.split(","))
    names = frozenset("gpu_model" if word == "model" else word for word in words)
    if names != {"none"} and not names <= set(_GROUPS):
        raise ValueError(
            "must be user, team, gpu_model, a list with commas, or none; to group by time, give period"
        )
    return names


_DayField = Annotated[date, PlainValidator(_day), WithJsonSchema({"type": "string", "format": "date"})]
_GroupingField = Annotated[frozenset[str], PlainValidator(_grouping), string_schema("user,team")]
_PeriodField = Annotated[Period, BeforeValidator(lambda text: text.strip().lower())]


class UsageQuery(Query):
    by: _GroupingField | None = Field(
        None, description="Group rows by user, team, gpu_model or none; user,team by default"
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
        first, last = ((day - EPOCH).days for day in (self.since or EPOCH, self.until or date.max))
        return UsageFilter(first, last, self.user, self.team)


class WasteQuery(Query):
    kind: Annotated[
        tuple[WasteKind, ...] | None, state_list(_WASTE_KINDS, "kind"), string_schema("parked,idle")
    ] = Field(None, description="Comma-separated kinds")
    user: ShortText | None = None
    team: ShortText | None = None
    limit: PageSize = 1000


class GpuHours(TypedDict):
    granted_gpu_hours: float
    measured_gpu_hours: float
    used_gpu_hours: float | None
    utilization: float | None
    hand_started_gpu_hours: float
    idle_gpu_hours: float | None
    unavailable_gpu_hours: float | None
    fleet_gpu_hours: float | None
    cost: float | None
    hand_started_cost: float | None


class UsageRow(GpuHours):
    period: str | None
    user: str | None
    team: str | None
    gpu_model: str | None


class UsageReply(TypedDict):
    by: list[str]
    usage: list[UsageRow]
    total: GpuHours
    unpriced: list[str]
    as_of: str


class WasteReply(TypedDict):
    kind: str
    user: str | None
    team: str | None
    lease: str | None
    job: str | None
    nodes: list[str]
    gpus: float
    since: str
    gpu_hours: float
    detail: str
    remedy: str
    reclaim_at: str | None
    reclaim_is_trial: bool


class WasteList(TypedDict):
    waste: list[WasteReply]
    count: int
    gpu_hours: float


@dataclass
class _Sum:
    time: GpuTime = field(default_factory=GpuTime)
    priced: GpuTime = field(default_factory=GpuTime)  # each second times its price

    def add(self, time: GpuTime, price: float) -> None:
        self.time.add(time)
        self.priced.add(GpuTime(granted=time.granted * price, hand_started=time.hand_started * price))

    def hours(self, has_prices: bool, is_of_fleet: bool) -> GpuHours:
        """Renders the sum. Idle and unavailable time is nobody's, so it is shown only for the whole fleet."""
        time = self.time
        return GpuHours(
            granted_gpu_hours=_hours(time.granted),
            measured_gpu_hours=_hours(time.measured),
            used_gpu_hours=_hours(time.used) if time.measured else None,
            utilization=round(time.used / time.measured, 4) if time.measured else None,
            hand_started_gpu_hours=_hours(time.hand_started),
            idle_gpu_hours=_hours(time.idle) if is_of_fleet else None,
            unavailable_gpu_hours=_hours(time.unavailable) if is_of_fleet else None,
            fleet_gpu_hours=_hours(time.granted + time.hand_started + time.idle + time.unavailable)
            if is_of_fleet
            else None,
            cost=_hours(self.priced.granted) if has_prices else None,
            hand_started_cost=_hours(self.priced.hand_started) if has_prices else None,
        )


def usage_view(query: UsageQuery, policy: Policy, totals: UsageTotals, now: float) -> UsageReply:
    """Sums the GPU time of each day, user, team and model into the rows that the query asks for."""
    by = [name for name in _GROUPS if name in (query.by or ("user", "team"))]
    is_of_fleet = query.user is None and query.team is None
    rows_are_of_fleet = is_of_fleet and by in ([], ["gpu_model"])
    prices = {model: policy.price_of(model) for model in {key.gpu_model for key in totals}}
    groups: dict[tuple[str, ...], _Sum] = defaultdict(_Sum)
    total, unpriced = _Sum(), set()
    for key, time in totals.items():
        price, is_someones = prices[key.gpu_model], bool(time.granted or time.hand_started)
        total.add(time, price or 0)
        if is_someones or rows_are_of_fleet:
            period = query.period.name_at(key.day * DAY) if query.period else ""
            groups[period, *(getattr(key, name) if name in by else "" for name in _GROUPS)].add(
                time, price or 0
            )
        if policy.prices and is_someones and price is None:
            unpriced.add(key.gpu_model or "unknown")
    rows = [
        UsageRow(
            period=period or None,
            user=user or None,
            team=team or None,
            gpu_model=model or None,
            **group.hours(bool(policy.prices), rows_are_of_fleet),
        )
        for (period, user, team, model), group in sorted(groups.items())
    ]
    return UsageReply(
        by=["period"] * bool(query.period) + by,
        usage=rows,
        total=total.hours(bool(policy.prices), is_of_fleet),
        unpriced=sorted(unpriced),
        as_of=timestamp(now),
    )


def waste_view(query: WasteQuery, found: list[Waste]) -> WasteList:
    matching = [
        each
        for each in found
        if each.kind in (query.kind or WasteKind)
        and query.user in (None, each.user)
        and query.team in (None, each.team)
    ]
    lost = _hours(sum(each.gpu_seconds for each in matching))
    return {
        "waste": list(map(waste_case_view, matching[: query.limit])),
        "count": len(matching),
        "gpu_hours": lost,
    }


def waste_case_view(waste: Waste) -> WasteReply:
    lease = waste.lease
    warning = lease.warning if lease and waste.kind in (WasteKind.PARKED, WasteKind.IDLE) else None
    return {
        "kind": waste.kind.value,
        "user": waste.user or None,
        "team": waste.team,
        "lease": lease.id if lease else None,
        "job": lease.request.job if lease else None,
        "nodes": list(waste.nodes),
        "gpus": round(waste.gpus, 3),
        "since": timestamp(waste.since),
        "gpu_hours": _hours(waste.gpu_seconds),
        "detail": waste.detail,
        "remedy": _REMEDIES[waste.kind] if lease else "Ask its user to end the job.",
        "reclaim_at": timestamp(warning.reclaim_at) if warning else None,
        "reclaim_is_trial": bool(warning and warning.trial),
    }


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)
