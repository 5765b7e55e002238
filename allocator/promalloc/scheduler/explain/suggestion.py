"""The closest request that fits now. A guess is offered only if the rules and the search pass it."""

from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import asdict, replace

from promalloc.model.request import Group, Request, Total
from promalloc.model.units import MILLI
from promalloc.scheduler.explain.obstacle import Obstacle, lenient, most_of
from promalloc.scheduler.explain.smaller import Asked, loosened, rounded_down, smaller
from promalloc.scheduler.job import Job, WorkerGroup, jobs_for
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.search.budget import FULL, Budget, effort
from promalloc.scheduler.search.candidates import Candidates, SchedulingContext
from promalloc.scheduler.search.search import search

_MAX_GUESSES = 16


def suggest(ground: SchedulingContext, asked: Request, found: Obstacle) -> Request | None:
    budget = Budget()
    for guess in islice((each for each in _guesses(ground, asked, found) if each != asked), _MAX_GUESSES):
        if search(ground, [job for job in _jobs(ground, guess) if effort(job) <= FULL], budget):
            return guess
    return None


def _jobs(ground: SchedulingContext, asked: Request) -> list[Job]:
    table = ground.cluster.table
    jobs = jobs_for(table.policy, asked, len(table))
    return [] if isinstance(jobs, Refusal) else jobs


def _guesses(ground: SchedulingContext, asked: Request, found: Obstacle) -> Iterator[Request]:
    """If the shape is in the way, all of the resources in a freer shape are closest."""
    if found.reason:
        yield from _freer(asked)
    part = found.part
    if part.is_head and asked.head:
        yield from _cut_down(ground, asked.head, part, lambda head: replace(asked, head=head))
        yield replace(asked, head=None)
    elif asked.total:
        yield from (
            guess for each in loosened(ground.cluster, asked) for guess in _smaller_totals(ground, each)
        )
    elif asked.groups:

        def with_group(changed: Group) -> Request:
            return replace(
                asked, groups=tuple(changed if each.name == part.group else each for each in asked.groups)
            )

        group = next(each for each in asked.groups if each.name == part.group)
        yield from _cut_down(ground, group, part, with_group)
    else:
        yield from _cut_down(ground, asked, part, lambda request: request)


def _freer(asked: Request) -> Iterator[Request]:
    if asked.total and asked.total.gpus:
        yield replace(asked, uneven=True)
    if asked.head:
        yield replace(asked, head=replace(asked.head, own_node=False))
    yield replace(asked, same=())
    yield replace(asked, spread=None)
    if asked.groups:
        yield replace(asked, colocate=True)
    yield replace(asked, mix_models=True)


def _cut_down(
    ground: SchedulingContext, asked: Asked, part: WorkerGroup, whole: Callable[[Asked], Request]
) -> Iterator[Request]:
    for looser in loosened(ground.cluster, asked):
        for job in _jobs(ground, whole(looser))[:1]:
            same_part = next(
                each for each in job.parts if (each.group, each.is_head) == (part.group, part.is_head)
            )
            yield from map(
                whole, smaller(ground, looser, Candidates(ground, ground.stock(job), job, same_part))
            )


def _smaller_totals(ground: SchedulingContext, asked: Request) -> Iterator[Request]:
    for job in map(lenient, _jobs(ground, asked)[-1:]):
        prospects = Candidates(ground, ground.stock(job), job, job.workers[0])
        most = {
            each.resource: min(each.total, most_of(each, prospects, job, prospects.by_model())[0])
            for each in job.portions
        }
        yield asked
        wanted = asdict(asked.total or Total())
        for divisor in (1, 2) if all(most.values()) else ():
            cut = {
                name: max(1, amount // divisor) * (MILLI if name == "gpus" else 1)
                for name, amount in most.items()
            }
            total = Total(
                **{
                    name: have if have == wanted[name] else rounded_down(name, have)
                    for name, have in cut.items()
                }
            )
            yield replace(asked, total=total)
            if total.gpus:
                yield replace(asked, total=total, uneven=True)
