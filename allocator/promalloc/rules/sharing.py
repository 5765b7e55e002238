"""Declares the parts of the rules file that say how the cluster is shared out, and what its use costs."""

from datetime import tzinfo
from math import inf
from zoneinfo import ZoneInfo, available_timezones

from promalloc.model.periods import Period
from promalloc.model.policy import (
    QueueSettings,
    Quota,
    ReclaimUnused,
    ReservationSettings,
    RetentionSettings,
    WasteSettings,
)
from promalloc.model.units import parse_duration, parse_number, quoted, to_thousandths
from promalloc.rules.reader import Reader
from promalloc.rules.syntax import (
    BOOLEAN,
    Key,
    ListOf,
    MapOf,
    OneOrMany,
    Parsed,
    Record,
    choice,
    duration,
    number,
    size,
    text,
)

MAX_QUEUE_LENGTH = 1_000_000
MAX_QUOTA = 1_000_000_000
_RESOURCES = ("gpus", "cpus", "memory")


def parse_zone(text: str) -> tzinfo:
    for name in available_timezones():
        if name.casefold() == text.casefold().replace(" ", "_"):
            return ZoneInfo(name)
    raise ValueError(f"{quoted(text)} is not a time zone: write one such as Europe/Berlin or UTC")


def _length(text: str) -> int:
    length = parse_number(text)
    if not length.is_integer() or not 0 <= length <= MAX_QUEUE_LENGTH:
        raise ValueError(f"it must be a whole number from 0 to {MAX_QUEUE_LENGTH}")
    return int(length)


def _amount(text: str) -> int:
    if parse_number(text) > MAX_QUOTA:
        raise ValueError(f"it must be at most {MAX_QUOTA}: for no limit, leave it out")
    return to_thousandths(parse_number(text))


def _not_negative(text: str) -> float:
    if not 0 <= (number := parse_number(text)) <= MAX_QUOTA:
        raise ValueError(f"it must be from 0 to {MAX_QUOTA}")
    return number


def _share(text: str) -> float:
    share = parse_number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= share <= 1:
        raise ValueError("it must be from 0% to 100%, such as 25%")
    return share


def _low_load(text: str) -> float:
    if not 0 < (load := _share(text)) < 1:
        raise ValueError("it must be above 0% and below 100%, such as 5%")
    return load


def _kept_for(text: str) -> float:
    if text.casefold() == "forever":
        return inf
    if (seconds := parse_duration(text)) < 86400:
        raise ValueError("it must be at least 1d, or forever")
    return seconds


def _quota(item: Parsed) -> Quota:
    given, values = item.nodes.keys(), item.values
    if not given & {"team", "user"}:
        item.report_missing('a quota needs a team, a user or both: for each user, write user: "*"')
    if not given & {*_RESOURCES, "gpu_hours"}:
        item.report_missing("a quota needs a limit: give gpus, cpus, memory or gpu_hours")
    if ("gpu_hours" in given) != ("per" in given):
        item.report_missing("gpu_hours and per go together: write gpu_hours: 5000, per: month")
    if "gpu_model" in given and given & {"cpus", "memory"}:
        item.report(
            "a quota with gpu_model limits only gpus and gpu_hours: give cpus and memory their own entry"
        )
    return Quota(
        values.get("team"),
        values.get("user"),
        {name: values[name] for name in _RESOURCES if name in values},
        values.get("borrow", False),
        ",".join(values.get("gpu_model", ())) or None,
        values.get("gpu_hours"),
        values.get("per"),
    )


def _without_repeats(reader: Reader, quotas: list[Quota]) -> list[Quota]:
    first_lines: dict[object, int] = {}
    for quota in (each for each in quotas if each.team or each.user):
        names = [(each or "").casefold() for each in (quota.team, quota.user, quota.gpu_model)]
        for limit in (*quota.limits, *([f"gpu_hours per {quota.per}"] if quota.per else [])):
            if (key := (*names, limit)) in first_lines:
                twice = f"{quota.subject} already has a quota of {limit} on line {first_lines[key]}"
                reader.report_at(reader.line_of(quota), f"{twice}: keep one")
            first_lines.setdefault(key, reader.line_of(quota))
    return quotas


def _reclaim_unused(item: Parsed) -> ReclaimUnused | None:
    values = item.values
    if "after" not in item.nodes:
        item.report_missing("reclaim_unused needs the time after which it acts: add after: 2h")
    if (after := values.get("after")) is None:
        return None
    if values.setdefault("warn_after", after / 2) >= after:
        item.report("warn_after must be shorter than after, so that the holder is warned first")
    return ReclaimUnused(**values)


QUOTAS = ListOf(
    Record(
        "a quota",
        {
            "team": Key(
                text(), "A team's name, or a glob. Each team that matches gets the limits separately"
            ),
            "user": Key(text(), "The same for users. Beside team, it limits each user within that team"),
            "gpu_model": Key(
                OneOrMany(text(), if_empty="gpu_model is empty: name a model, or leave it out"),
                "Count only the GPUs of these models",
            ),
            "gpus": Key(number(_amount), "The most GPUs that may be held at once"),
            "cpus": Key(number(_amount), "The most cores that may be held at once"),
            "memory": Key(size(), "The most RAM that may be held at once"),
            "gpu_hours": Key(
                number(_not_negative), "The GPU-hours after which no job starts until the period ends"
            ),
            "per": Key(
                choice({str(each): each for each in Period}),
                "The period of gpu_hours, by the calendar in UTC",
            ),
            "borrow": Key(BOOLEAN, "Let preemptible jobs go beyond these limits"),
        },
        _quota,
    ),
    _without_repeats,
)
QUEUE = Record(
    "queue",
    {
        "hold_for": Key(duration(), "How long a hold waits for leases that have no known end"),
        "half_life": Key(duration(), "The time in which past use comes to count half as much"),
        "min_runtime": Key(duration(), "How long a new lease is safe from preemption"),
        "max_length": Key(number(_length), "How many jobs may wait"),
        "max_per_user": Key(number(_length), "How many jobs of one user may wait"),
    },
    lambda item: QueueSettings(**item.values),
)
RESERVATIONS = Record(
    "reservations",
    {
        "max_share": Key(number(_share), "The part of the cluster that users may reserve together"),
        "max_ahead": Key(duration(), "How far ahead a user's reservation may begin"),
    },
    lambda item: ReservationSettings(**item.values),
)
RECLAIM_UNUSED = Record(
    "reclaim_unused",
    {
        "below": Key(number(_low_load), "A lease is unused while the load of each of its GPUs is below this"),
        "warn_after": Key(duration(), "When its holder is warned; half of after by default"),
        "after": Key(duration(), "When it is taken back"),
        "trial": Key(BOOLEAN, "Only report what would be taken back"),
    },
    _reclaim_unused,
    required=["after"],
)
WASTE = Record(
    "waste",
    {
        "below": Key(number(_low_load), "A GPU that holds memory is parked while its load is below this"),
        "warn_after": Key(duration(), "When the holder of parked or idle GPUs is warned"),
    },
    lambda item: WasteSettings(**item.values),
)
RETENTION = Record(
    "retention",
    {
        "events": Key(duration(_kept_for, or_word="forever"), "How long events are kept"),
        "leases": Key(
            duration(_kept_for, or_word="forever"), "How long ended leases and reservations are kept"
        ),
    },
    lambda item: RetentionSettings(**item.values),
)
PRICES = MapOf(number(_not_negative))
