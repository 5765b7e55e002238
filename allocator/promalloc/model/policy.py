"""Holds the contents of the operators' rules file as immutable values."""

from collections.abc import Mapping
from datetime import tzinfo
from enum import StrEnum
from ipaddress import IPv4Network, IPv6Network
from typing import NamedTuple

from msgspec import Struct

from promalloc.model.hours import Hours
from promalloc.model.periods import DAY, Period
from promalloc.model.request import Request
from promalloc.model.selectors import Selector, closest_model
from promalloc.model.units import MIB, quoted

MAX_STALE_AFTER = 3600.0


class Strategy(StrEnum):
    PACK = "pack"
    BALANCE = "balance"
    LARGEST = "largest"


class TelemetrySettings(Struct, frozen=True):
    selector: str = 'job="promalloc"'
    stale_after: float | None = None  # seconds for which a sample counts; None follows the scrape interval
    steady_for: float = 60.0  # seconds for which a node that was down must stay up before it gets work
    idle_below: int = 512 * MIB  # a GPU with no process and less memory in use than this is unused
    warm_up: float = 120.0  # seconds that a new job is given to start using its grant
    sources: tuple[str, ...] = ("promalloc",)
    probe: bool | None = None  # None probes only a small cluster
    helpers: tuple[str, ...] = ()  # helper programs beside the built-in ones, for nvidia_gpu_exporter

    def max_age(self, scrape_interval: float | None) -> float:
        """Returns how old a node's last scrape may be before the node is stale."""
        return self.stale_after or min(max(45.0, 3 * (scrape_interval or 0)), MAX_STALE_AFTER)


class SignalQuery(Struct, frozen=True):
    query: str
    missing: float | None = None


class Condition(Struct, frozen=True):
    """A test of one attribute, which `field` names."""

    field: str
    selector: Selector


class Owner(NamedTuple):
    """The team or the user to whom a node belongs."""

    kind: str  # "team" or "user"
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class KeptGpus(Struct, frozen=True):
    """Says how many of a node's GPUs are withheld from ordinary jobs, and which jobs may still use them."""

    count: int
    tests: tuple[Condition, ...] | None = None  # None keeps them from everyone


class NodeEntry(Struct, frozen=True):
    """Settings for the nodes that pass `match`. None leaves a setting as it is."""

    match: tuple[Condition, ...] = ()
    labels: Mapping[str, str] = {}
    head_eligible: bool | None = None
    idle_below: int | None = None
    reserve_cpus: int | None = None
    reserve_memory: int | None = None
    owner: Owner | None = None
    hours: Hours | None = None
    kept_gpus: KeptGpus | None = None


class Preference(Struct, frozen=True):
    """Favors high values of `field`, or low ones, or those that `selector` accepts."""

    field: str
    weight: float = 1.0
    low: bool = False
    selector: Selector | None = None


class ReclaimUnused(Struct, frozen=True):
    """Takes back a lease whose GPUs have all had less load than `below` for `after` seconds."""

    after: float
    warn_after: float
    below: float = 0.05
    trial: bool = False  # it only reports


class Rule(Struct, frozen=True):
    """One entry of `rules`. It applies to every request that passes all of `when`."""

    name: str
    when: tuple[Condition, ...] = ()
    require: tuple[Condition, ...] = ()
    prefer: tuple[Preference, ...] = ()
    strategy: Strategy | None = None
    defaults: Request = Request()
    max_runtime: float | None = None
    deny: str | None = None
    same: tuple[str, ...] = ()
    reclaim_idle: float | None = None  # seconds of idleness after which a lease is ended
    preemptible: bool | None = None
    max_priority: int | None = None
    reclaim_unused: ReclaimUnused | None = None


class QueueSettings(Struct, frozen=True):
    hold_for: float = 3600.0  # seconds; 0 turns holds off
    half_life: float = 7 * 86400.0  # of past use in the queue's order
    min_runtime: float = 600.0  # no lease is preempted before it has run this long
    max_length: int = 50_000
    max_per_user: int = 20_000


class ReservationSettings(Struct, frozen=True):
    """The limits on the reservations of everyone but admins."""

    max_share: float = (
        0.25  # of the cluster, for all of them together; one node is always allowed unless it is 0
    )
    max_ahead: float = 14 * 86400.0


class Quota(Struct, frozen=True):
    """Limits each team, each user, or each user within a team, whose name matches."""

    team: str | None  # a name or a glob, in any letter case
    user: str | None
    limits: Mapping[str, int]  # by resource name, in the units of Resources
    borrow: bool = False  # preemptible leases do not count against these limits
    gpu_model: str | None = None  # only such GPUs count; commas separate several models
    gpu_hours: float | None = None
    per: Period | None = None

    @property
    def subject(self) -> str:
        names = (("user", self.user), ("team", self.team))
        return " in ".join(f"{kind} {quoted(name)}" for kind, name in names if name)


class WasteSettings(Struct, frozen=True):
    below: float = 0.05  # the load under which a GPU that holds memory is parked
    warn_after: float = 1800.0


class RetentionSettings(Struct, frozen=True):
    """The seconds for which history is kept, which may be infinite."""

    events: float = 90 * DAY
    leases: float = 30 * DAY


class Policy(Struct, frozen=True):
    """A whole rules file."""

    telemetry: TelemetrySettings = TelemetrySettings()
    signals: Mapping[str, SignalQuery] = {}
    nodes: tuple[NodeEntry, ...] = ()
    rules: tuple[Rule, ...] = ()
    accepted_subnets: tuple[IPv4Network | IPv6Network, ...] = ()
    queue: QueueSettings = QueueSettings()
    quotas: tuple[Quota, ...] = ()
    reservations: ReservationSettings = ReservationSettings()
    waste: WasteSettings = WasteSettings()
    retention: RetentionSettings = RetentionSettings()
    prices: Mapping[str, float] = {}  # of a GPU-hour, by model
    timezone: tzinfo | None = None

    @property
    def limits_gpu_hours(self) -> bool:
        return any(each.per for each in self.quotas)

    def price_of(self, model: str) -> float | None:
        name = closest_model(self.prices, model)
        return None if name is None else self.prices[name]
