"""Which rules apply to a request, and what they come to."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from promalloc.core.outcome import Refusal
from promalloc.core.policy import Condition, Policy, Preference, Rule, Strategy
from promalloc.core.request import Request
from promalloc.core.selectors import Kind, Value
from promalloc.core.units import WHOLE

REQUEST_FIELDS = {
    "gpus": Kind.NUMBER,
    "vram": Kind.SIZE,
    "cpus": Kind.NUMBER,
    "memory": Kind.SIZE,
    "disk": Kind.SIZE,
    "gpu_model": Kind.MODEL,
    "min_gpu_memory": Kind.SIZE,
    "workers": Kind.NUMBER,
    "job": Kind.TEXT,
    "user": Kind.TEXT,
    "team": Kind.TEXT,
    "priority": Kind.NUMBER,
    "ttl": Kind.DURATION,
    "max_runtime": Kind.DURATION,
}
SELECT_PREFIX = "select."
DEFAULTABLE = tuple(name for name in REQUEST_FIELDS if name not in ("workers", "job", "user", "team"))
_NO_DEFAULTS = Request()


class Terms(Struct, frozen=True):
    request: Request  # with defaults and caps applied
    rules: tuple[Rule, ...]

    @property
    def strategy(self) -> Strategy:
        return next((rule.strategy for rule in reversed(self.rules) if rule.strategy), Strategy.PACK)

    @property
    def preferences(self) -> list[Preference]:
        return [preference for rule in self.rules for preference in rule.prefer]


def terms_for(policy: Policy, asked: Request) -> Terms | Refusal:
    """Defaults come first, so that leaving a field out is no way round a rule that tests it."""
    rules = fitting_rules(policy.rules, asked)
    request = _with_defaults(asked, rules)
    if request != asked:
        rules = fitting_rules(policy.rules, request)
    for rule in rules:
        if rule.deny:
            return Refusal("denied", f"Rule {rule.name} denies this request: {rule.deny}", rule=rule.name)
    for field in ("gpu_model", "min_gpu_memory"):
        if getattr(asked, field) and not request.cards:
            return Refusal("invalid_request", "asks for no GPU by itself: add gpus or vram", field=field)
    caps = [cap for cap in (request.max_runtime, *(rule.max_runtime for rule in rules)) if cap]
    return Terms(replace(request, max_runtime=min(caps)) if caps else request, rules)


def fitting_rules(rules: Iterable[Rule], request: Request) -> tuple[Rule, ...]:
    return tuple([rule for rule in rules if not rule.when or all(_fits(each, request) for each in rule.when)])


def _fits(condition: Condition, request: Request) -> bool:
    return any(map(condition.selector.accepts, _values(request, condition.field)))


def _values(request: Request, field: str) -> tuple[Value, ...]:
    if field.startswith(SELECT_PREFIX):
        return dict(request.select).get(field.removeprefix(SELECT_PREFIX), (None,))
    if field == "gpu_model":
        return request.gpu_model or (None,)
    if field == "gpus":
        # The share that `vram` comes to depends on the card, so it counts as the least share.
        return ((request.gpus or bool(request.vram)) / WHOLE,)
    if field == "cpus":
        return ((request.cpus or 0) / WHOLE,)
    value = getattr(request, field)
    return (0 if value is None and (REQUEST_FIELDS[field] is Kind.SIZE or field == "priority") else value,)


def _with_defaults(request: Request, rules: tuple[Rule, ...]) -> Request:
    for rule in reversed(rules):
        if rule.defaults == _NO_DEFAULTS:
            continue
        has_gpu_amount = request.gpus is not None or request.vram is not None
        fills = {
            field: default
            for field in DEFAULTABLE
            if (default := getattr(rule.defaults, field)) is not None
            and getattr(request, field) is None
            and not (has_gpu_amount and field in ("gpus", "vram"))
        }
        request = replace(request, **fills)
    return request
