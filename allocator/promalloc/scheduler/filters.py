"""The steps that remove nodes and cards from a search. The decision and its explanation share them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from promalloc.cluster.attributes import is_fixed
from promalloc.cluster.free import MIN_FREE_MEMORY
from promalloc.cluster.state import Fleet
from promalloc.model.node import LABEL_PREFIX, NodeState
from promalloc.model.policy import Condition
from promalloc.model.request import Request
from promalloc.model.selectors import Kind, Mask, Selector
from promalloc.model.units import WHOLE, counted, exact_size
from promalloc.scheduler import shortfalls
from promalloc.scheduler.job import Part

NOT_READY = "not_ready"
_MOST_DEMANDS_KEPT = 32


class Step(Struct, frozen=True, gc=False):
    reason: str
    keeps: Mask
    lack: Callable[[], str]  # what the removed nodes have in common, worded only for a refusal
    # The same for one row, with its numbers. The mask has the GPUs that passed the earlier steps.
    why: Callable[[int, Mask], str]
    waiting_helps: bool = False
    on_cards: bool = False
    rule: str | None = None
    have: NDArray[Any] | None = None  # per node, where the step is about an amount
    need: int | None = None
    unit: int = 1
    room: NDArray[Any] | None = None  # per card: of two nodes that miss alike, the roomier is nearer


class Sifted(NamedTuple):
    """Callers must not change these."""

    nodes: Mask
    cards: Mask


def steps_for(fleet: Fleet, part: Part, now: float) -> list[Step]:
    """First the steps that the inventory decides, so that "never" is told apart from "not now"."""
    steps = [
        _provisioning_step(fleet, now),
        *_kind_steps(fleet, part),
        *_host_size_steps(fleet, part),
        *_rule_steps(fleet, part, fixed=True),
        *_live_steps(fleet, part, now),
    ]
    return steps if part.request.cards else [step for step in steps if not step.on_cards]


def passing(fleet: Fleet, part: Part, now: float, ever: bool) -> Sifted:
    """What is left after `steps_for` or, with `ever`, after those of its steps that waiting does not help."""
    request, steps = part.request, []
    if ever:
        steps.append(_provisioning_step(fleet, now))
    if ever or request.disk:  # otherwise they remove nothing more: no node has more free than installed
        steps += _host_size_steps(fleet, part)
    if not ever:
        steps += _live_steps(fleet, part, now)
    return _counted(fleet, _narrowed(suitable(fleet, part), steps, request), part.least_cards)


def sift(fleet: Fleet, steps: Iterable[Step], cards_needed: int) -> Sifted:
    return _counted(fleet, _narrowed(_everything(fleet), steps), cards_needed)


def _everything(fleet: Fleet) -> Sifted:
    return Sifted(np.ones(len(fleet.catalog), np.bool_), np.ones(len(fleet.catalog.gpus), np.bool_))


def _narrowed(start: Sifted, steps: Iterable[Step], request: Request | None = None) -> Sifted:
    (nodes, cards), wants_cards = start, request is None or request.cards
    for step in steps:
        if not step.on_cards:
            nodes = nodes & step.keeps
        elif wants_cards:
            cards = cards & step.keeps
    return Sifted(nodes, cards)


def _counted(fleet: Fleet, left: Sifted, cards_needed: int) -> Sifted:
    if not cards_needed:
        return left
    return Sifted(left.nodes & (fleet.catalog.count(left.cards) >= cards_needed), left.cards)


def demands_of(part: Part) -> Hashable:
    """Parts that agree in this suit the same nodes and cards, but for their amounts."""
    request = part.request
    return (
        (request.select, part.is_head, part.labels_needed, min(request.cards, 2), bool(request.whole_cards)),
        (request.gpu_model, request.min_gpu_memory, request.vram),
        *[rule.require for rule in part.terms.rules if rule.require],
    )


def suitable(fleet: Fleet, part: Part) -> Sifted:
    """Few requests differ in the kind of node and card that they demand, so the catalog keeps the answer."""
    request, kept, demands = part.request, fleet.catalog.suitable, demands_of(part)
    if (found := kept.get(demands)) is None:
        if len(kept) >= _MOST_DEMANDS_KEPT:
            kept.clear()
        steps = (*_kind_steps(fleet, part), *_rule_steps(fleet, part, fixed=True))
        found = kept[demands] = _narrowed(_everything(fleet), steps, request)
    return Sifted(*found)


def _provisioning_step(fleet: Fleet, now: float) -> Step:
    seen = fleet.readiness(now).states != NodeState.PROVISIONING.value
    return Step(
        "provisioning", seen, lambda: "never seen whole", lambda row, _: _why_not_ready(fleet, row, now)
    )


def _why_not_ready(fleet: Fleet, row: int, now: float) -> str:
    return fleet.reason(row, NodeState(fleet.readiness(now).states[row]), now) or ""


def _kind_steps(fleet: Fleet, part: Part) -> Iterator[Step]:
    """Whatever these read of the part must be in `demands_of`."""
    for key, values in part.request.select:
        yield _label_step(fleet, key, values)
    yield from _shape_steps(fleet, part)
    if part.request.cards:
        yield from _card_steps(fleet, part.request)


def _live_steps(fleet: Fleet, part: Part, now: float) -> list[Step]:
    ready = fleet.readiness(now).ready
    return [
        Step(NOT_READY, ready, lambda: "not ready", lambda row, _: _why_not_ready(fleet, row, now), True),
        *_free_steps(fleet, part),
        *_rule_steps(fleet, part, fixed=False),
    ]


def _rule_steps(fleet: Fleet, part: Part, fixed: bool) -> Iterator[Step]:
    for rule in part.terms.rules:
        for condition in rule.require:
            if is_fixed(condition.field) == fixed:
                yield _condition_step(fleet, "rule", condition, rule.name)


def _label_step(fleet: Fleet, key: str, values: tuple[str, ...]) -> Step:
    condition = Condition(LABEL_PREFIX + key, Selector(Kind.LITERAL, values))
    return _condition_step(fleet, "select", condition)


def _shape_steps(fleet: Fleet, part: Part) -> Iterator[Step]:
    if part.is_head:
        why = "the rules give it head_eligible: false"
        yield Step(
            "not_head_eligible", fleet.catalog.head_eligible, lambda: "not head-eligible", lambda *_: why
        )
    for key in part.labels_needed:
        yield _condition_step(fleet, "missing_label", Condition(LABEL_PREFIX + key, Selector(Kind.TEXT)))


def _condition_step(fleet: Fleet, reason: str, condition: Condition, rule: str | None = None) -> Step:
    column = fleet.column(condition.field)
    keeps = column.test(condition.selector)
    by = f" (rule {rule})" if rule else ""
    return Step(
        reason,
        keeps,
        lambda: f"{condition.field} must be {condition.selector.describe()}{by}",
        lambda row, left: shortfalls.failed_condition(fleet, row, condition, column, keeps, left) + by,
        waiting_helps=not is_fixed(condition.field),
        on_cards=column.per_gpu,
        rule=rule,
    )


def _host_size_steps(fleet: Fleet, part: Part) -> Iterator[Step]:
    catalog, request = fleet.catalog, part.request
    if cpus := request.cpus:
        yield _amount_step(
            "too_few_cpus", catalog.cpus, cpus, WHOLE, False, lambda row: shortfalls.cores(fleet, row)
        )
    yield _memory_step("too_little_memory", fleet, part, catalog.memory, False, shortfalls.ram)
    if disk := request.disk:
        step = _amount_step("too_little_disk", catalog.disk, disk, 1, False, lambda row: "disk in all")
        yield replace(step, keeps=step.keeps | np.isnan(catalog.disk))


def _memory_step(
    reason: str,
    fleet: Fleet,
    part: Part,
    have: NDArray[Any],
    waiting_helps: bool,
    what: Callable[[Fleet, int], str],
) -> Step:
    """Keeps the nodes with enough RAM, which may be more than the request reserves."""
    spared = ""
    if part.terms.spares_memory and part.request.memory:
        have = (have - fleet.catalog.memory_for_gpus).clip(min=0)
        spared = f", less the {exact_size(MIN_FREE_MEMORY)} that a node with GPUs keeps for others"
    need = max(part.request.memory or 0, MIN_FREE_MEMORY)
    return _amount_step(reason, have, need, 1, waiting_helps, lambda row: what(fleet, row) + spared)


def _card_steps(fleet: Fleet, request: Request) -> Iterator[Step]:
    catalog = fleet.catalog
    model = Selector(Kind.MODEL, request.gpu_model or ())
    # `gpus` means cards. A slice serves a worker that names its profile, or that asks only for memory.
    grantable = ~catalog.is_split if request.vram else catalog.is_card
    if request.gpu_model and request.cards == 1:
        grantable = grantable | (catalog.is_slice & ~catalog.parent_models.test(model))
    if not request.whole_cards:
        grantable = grantable & ~catalog.is_unified
    yield Step(
        "too_few_gpus",
        grantable,
        lambda: f"fewer than {counted(request.cards, 'GPU')} installed",
        lambda row, _: shortfalls.installed(fleet, row),
        on_cards=True,
    )
    if request.gpu_model:
        yield _condition_step(fleet, "gpu_model", Condition("gpu.model", model))
    for least, sizes in (
        (request.min_gpu_memory, catalog.column("gpu.memory").numbers),
        (request.vram, catalog.usable),
    ):
        if least:
            yield _size_step(fleet, least, sizes)


def _size_step(fleet: Fleet, least: int, sizes: NDArray[np.float64]) -> Step:
    return Step(
        "gpu_too_small",
        sizes >= least,
        lambda: f"GPUs smaller than {exact_size(least)}",
        lambda row, left: shortfalls.card_too_small(sizes[_slots_left(fleet, row, left)], least),
        on_cards=True,
        room=sizes,
    )


def _slots_left(fleet: Fleet, row: int, left: Mask) -> NDArray[np.intp]:
    slots = fleet.catalog.slots(row)
    found: NDArray[np.intp] = np.flatnonzero(left[slots]) + slots.start
    return found


def _free_steps(fleet: Fleet, part: Part) -> Iterator[Step]:
    request = part.request
    if request.cards:
        room = fleet.vram if request.vram else fleet.share
        fits = fleet.idle if request.whole_cards else room >= (request.vram or request.gpus or 0)
        yield Step(
            "gpus_busy",
            fits,
            lambda: shortfalls.cards_wanted(request),
            lambda row, left: shortfalls.cards_in_use(fleet, row, request, left[fleet.catalog.slots(row)]),
            waiting_helps=True,
            on_cards=True,
            room=room,
        )
    if cpus := request.cpus:
        yield _amount_step(
            "cpus_busy", fleet.cpus, cpus, WHOLE, True, lambda row: shortfalls.cores_free(fleet, row)
        )
    yield _memory_step("memory_busy", fleet, part, fleet.memory, True, shortfalls.ram_free)
    if disk := request.disk:
        yield _amount_step(
            "disk_full", fleet.column("disk.free").numbers, disk, 1, True, lambda row: "disk free"
        )
    ports, open_to_user = max(1, request.ports), fleet.ports_open_to(request)
    yield Step(
        "ports_busy",
        open_to_user >= ports,
        lambda: f"fewer than {counted(ports, 'port')} free for this user",
        lambda row, _: f"{shortfalls.ports_free(fleet, row, request, open_to_user[row])}; {ports} needed",
        waiting_helps=True,
        have=open_to_user,
        need=ports,
    )


_AMOUNTS = {
    "too_few_cpus": "fewer than {} cores",
    "too_little_memory": "less than {} of RAM",
    "too_little_disk": "a disk smaller than {}",
    "cpus_busy": "fewer than {} cores free",
    "memory_busy": "less than {} of RAM free",
    "disk_full": "less than {} of disk free",
}


def _amount_step(
    reason: str, have: NDArray[Any], need: int, unit: int, waiting_helps: bool, what: Callable[[int], str]
) -> Step:
    def needed() -> str:
        return f"{need / WHOLE:g}" if unit == WHOLE else exact_size(need)

    def why(row: int, _: Mask) -> str:
        had = Kind.NUMBER.show(have[row] / WHOLE) if unit == WHOLE else Kind.SIZE.show(float(have[row]))
        return f"{had} {what(row)}; {needed()} needed"

    return Step(
        reason,
        have >= need,
        lambda: _AMOUNTS[reason].format(needed()),
        why,
        waiting_helps,
        have=have,
        need=need,
        unit=unit,
    )
