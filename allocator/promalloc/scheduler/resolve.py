"""Finds the rules that match a request, and applies their defaults, caps and denials."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct
from msgspec.structs import asdict, replace

from promalloc.cluster.attributes import request_passes
from promalloc.model.policy import Policy, Preference, Rule, Strategy
from promalloc.model.request import DEFAULT_GRACE, MAX_GRACE, Request, gpus_per_worker
from promalloc.model.units import MILLI
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.quota.limits import leaves_memory_uncounted

_NO_DEFAULTS = Request()


class ResolvedRequest(Struct, frozen=True):
    """A request with the rules that match it."""

    request: Request  # with defaults and caps applied
    rules: tuple[Rule, ...]
    spares_memory: bool = False  # it must leave enough RAM on a node for others to use the GPUs there

    @property
    def strategy(self) -> Strategy:
        return next((rule.strategy for rule in reversed(self.rules) if rule.strategy), Strategy.PACK)

    @property
    def preferences(self) -> list[Preference]:
        return [preference for rule in self.rules for preference in rule.prefer]


def resolve_request(
    policy: Policy, asked: Request, total_gpus: int | None = None
) -> ResolvedRequest | Refusal:
    """Applies the rules' defaults and caps to a request, or refuses it.

    `total_gpus` is that of the whole job. It is needed only where the job has other members than the
    request's own workers.
    """
    request, rules = with_defaults(policy, asked, total_gpus)
    for rule in rules:
        if rule.deny:
            return denial(rule, request)
    for field in ("gpu_model", "min_gpu_memory"):
        if getattr(asked, field) and not request.gpu_count:
            return Refusal("invalid_request", "asks for no GPU by itself: add gpus or vram", field=field)
    request = with_queue_terms(_capped(request, rules), rules)
    return ResolvedRequest(request, rules, leaves_memory_uncounted(policy.quotas, request))


def with_queue_terms(request: Request, rules: Iterable[Rule]) -> Request:
    """Applies the rules' `preemptible` and `max_priority`. A later rule wins, but none undoes a consent."""
    by_rule, max_priority = False, request.max_priority
    for rule in rules:
        by_rule = by_rule if rule.preemptible is None else rule.preemptible
        if request.priority and rule.max_priority is not None:
            max_priority = rule.max_priority
    preemptible = request.preemptible or by_rule
    if not preemptible and max_priority == request.max_priority:
        return request
    grace = min(request.grace or DEFAULT_GRACE, MAX_GRACE) if preemptible else request.grace
    return replace(request, preemptible=preemptible, grace=grace, max_priority=max_priority)


def with_defaults(policy: Policy, asked: Request, total_gpus: int | None) -> tuple[Request, tuple[Rule, ...]]:
    """Fills in what the request leaves out, and returns it with the rules that then match it."""
    rules = matching_rules(policy.rules, asked, total_gpus)
    request = _filled_in(asked, rules)
    if request != asked:
        rules = matching_rules(policy.rules, request, total_gpus)
    # A job that a rule caps is not endless, so it is judged as if it had asked for that cap.
    if request.max_runtime is None and (capped := _capped(request, rules)) is not request:
        request, fitting = with_defaults(policy, capped, total_gpus)
        rules = tuple(
            rule for rule in policy.rules if rule in fitting or (rule.max_runtime and rule in rules)
        )
    return request, rules


def matching_rules(rules: Iterable[Rule], request: Request, total_gpus: int | None) -> tuple[Rule, ...]:
    """Returns the rules whose `when` the request passes."""
    if total_gpus is None:
        total_gpus = count_gpus([(request, request.workers)])
    return tuple(
        [rule for rule in rules if all(request_passes(each, request, total_gpus) for each in rule.when)]
    )


def count_gpus(members: Iterable[tuple[Request, int]]) -> int:
    """Adds up the GPUs of each request times its count of members, and rounds up to whole GPUs.

    A worker that asks for `vram` counts as a whole GPU, since it may take one.
    """
    thousandths = sum(gpus_per_worker(each) * count for each, count in members)
    return -(-thousandths // MILLI)


def _capped(request: Request, rules: tuple[Rule, ...]) -> Request:
    cap = min((rule.max_runtime for rule in rules if rule.max_runtime), default=inf)
    return replace(request, max_runtime=cap) if cap < (request.max_runtime or inf) else request


def denial(rule: Rule, request: Request) -> Refusal:
    """Returns the refusal for a request that a rule denies."""
    detail = f"Rule {rule.name} denies this request: {rule.deny}"
    if request.max_runtime is None and any(each.field == "max_runtime" for each in rule.when):
        detail += " (It has no max_runtime, so it counts as endless.)"
    return Refusal("denied", detail, rule=rule.name)


def _filled_in(request: Request, rules: tuple[Rule, ...]) -> Request:
    """Returns the request with the rules' defaults for what it leaves out. A later rule wins."""
    for rule in reversed(rules):
        if rule.defaults == _NO_DEFAULTS:
            continue
        has_gpu_amount = request.gpus is not None or request.vram is not None
        fills = {
            field: default
            for field, default in asdict(rule.defaults).items()
            if default is not None
            and getattr(request, field) is None
            and not (has_gpu_amount and field in ("gpus", "vram"))
        }
        request = replace(request, **fills)
    return request
