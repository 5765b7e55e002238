"""Splits a request into groups of identical members, and applies the rules to each group."""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil, floor, isfinite
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.model.lease import Lease, gpu_share_of
from promalloc.model.policy import Policy, Rule
from promalloc.model.request import MAX_WORKERS, WORKER_FIELDS, Group, Request
from promalloc.model.resources import Resources
from promalloc.model.units import MAX_SIZE, MILLI
from promalloc.scheduler.outcome import Refusal
from promalloc.scheduler.resolve import (
    ResolvedRequest,
    count_gpus,
    matching_rules,
    resolve_request,
    with_defaults,
)


class WorkerGroup(NamedTuple):
    """Identical members of a job: all its workers, one group of them, or the head.

    `members` is the size of this group, while `request.workers` counts the workers of the whole job.
    """

    resolved: ResolvedRequest
    members: int
    name: str | None = None
    is_head: bool = False
    labels_needed: tuple[str, ...] = ()
    gpus_optional: bool = False  # a worker of an uneven total may bring only cores and RAM

    @property
    def request(self) -> Request:
        return self.resolved.request

    @property
    def least_gpus(self) -> int:
        return 0 if self.gpus_optional else self.request.gpu_count


class Portion(NamedTuple):
    """One resource of a `total`, and the range that one worker may have of it. GPUs are counted whole."""

    resource: str
    total: int
    least: int
    most: int

    @property
    def unit(self) -> int:
        """Returns the factor that converts this portion's amounts to those of Resources."""
        return _unit(self.resource)


class ResolvedJob(NamedTuple):
    """A request as groups that are ready to be placed."""

    request: Request  # to be stored: with the rules' defaults and caps applied
    workers: tuple[WorkerGroup, ...]
    head: WorkerGroup | None
    same: tuple[str, ...]
    # For a total, the only group has the fewest workers, each with the least that it may have.
    portions: tuple[Portion, ...] = ()
    most_workers: int = 0

    @property
    def groups(self) -> tuple[WorkerGroup, ...]:
        return (*self.workers, self.head) if self.head else self.workers

    @property
    def rules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule.name for group in self.groups for rule in group.resolved.rules))


def jobs_for(policy: Policy, asked: Request, nodes: int) -> list[ResolvedJob] | Refusal:
    """Resolves a request into the jobs to try, or refuses it.

    There is only one job, unless the request has a `total`. That gives a job for each range of worker counts
    that the rules treat alike, with the fewest workers first.
    """
    if asked.workers == 1 and not (asked.total or asked.groups or asked.head):  # the usual case
        resolved = resolve_request(policy, asked)
        return (
            resolved
            if isinstance(resolved, Refusal)
            else [ResolvedJob(resolved.request, (WorkerGroup(resolved, 1),), None, ())]
        )
    if asked.total is None:
        job = _job(policy, asked, sum(group.workers for group in asked.groups) or asked.workers)
        return job if isinstance(job, Refusal) else [job]
    outcomes = list(_totalled_jobs(policy, asked, asked.total, nodes))
    jobs = [each for each in outcomes if isinstance(each, ResolvedJob)]
    return jobs or next(each for each in outcomes if isinstance(each, Refusal))


def rules_of_lease(rules: Sequence[Rule], lease: Lease) -> Iterator[Rule]:
    """Yields the rules that match any worker of a lease."""
    request = lease.request
    wanted = _wanted(request, lease.workers)
    # The stored request lacks the GPUs that a rule's defaults gave to its groups.
    granted = gpu_share_of(lease.members_ever)
    total_gpus = max(_total_gpus(request, wanted), -(-granted // MILLI))
    for group, each in wanted:
        if group is not request.head:
            yield from matching_rules(rules, each, total_gpus)


def _worker_requests(asked: Request, workers: int) -> list[Request]:
    """Returns the request that the rules see for each group. For a total, it is the mean worker's."""
    if total := asked.total:
        means = {name: -(-amount // workers) * _unit(name) for name, amount in _amounts(total).items()}
        return [replace(asked, workers=workers, **means)]
    return [_as_request(replace(asked, workers=workers), group) for group in asked.groups] or [asked]


def _as_request(job: Request, group: Group) -> Request:
    """Returns the job's request with the fields that the group sets."""
    own = {name: value for name in WORKER_FIELDS if (value := getattr(group, name)) is not None}
    if not (group.gpus or group.vram):
        job = replace(job, gpu_model=None, min_gpu_memory=None)  # these are for the groups that have GPUs
    return replace(job, select=tuple(sorted((dict(job.select) | dict(group.select)).items())), **own)


def _wanted(asked: Request, workers: int) -> list[tuple[Group, Request]]:
    """Returns each group of workers, and then the head, with the request of one of its members."""
    groups = asked.groups or (Group(workers=workers),)
    wanted = list(zip(groups, _worker_requests(asked, workers), strict=True))
    if head := asked.head:
        # No GPU unless it asks, whatever the rules' defaults for workers.
        bare = replace(
            asked, workers=workers, **dict.fromkeys(WORKER_FIELDS) | {"gpus": None if head.vram else 0}
        )
        wanted.append((head, _as_request(bare, head)))
    return wanted


def _total_gpus(asked: Request, wanted: list[tuple[Group, Request]]) -> int:
    members = [(request, group.workers) for group, request in wanted]
    if asked.total and asked.total.gpus:  # the mean worker was rounded up
        members[0] = Request(gpus=asked.total.gpus), 1
    return count_gpus(members)


def _job(policy: Policy, asked: Request, workers: int) -> ResolvedJob | Refusal:
    """Resolves each group of a request with this many workers, or returns the first refusal."""
    wanted, head = _wanted(asked, workers), asked.head
    total_gpus = _total_gpus(asked, wanted)
    if any(rule.defaults.gpu_count for rule in policy.rules):
        filled_in = [(spec, with_defaults(policy, each, total_gpus)[0]) for spec, each in wanted]
        total_gpus = _total_gpus(asked, filled_in)
    groups = []
    for spec, request in wanted:
        resolved = resolve_request(policy, request, total_gpus)
        if isinstance(resolved, Refusal):
            owner = "head." if spec is head else "groups." if spec.name else ""
            return replace(resolved, field=resolved.field and owner + resolved.field)
        groups.append(WorkerGroup(resolved, spec.workers, spec.name, spec is head))
    by_rules = (key for group in groups for rule in group.resolved.rules for key in rule.same)
    alone = workers == 1 and not head and not asked.total
    same = () if alone else tuple(dict.fromkeys((*asked.same, *by_rules)))
    spread = (asked.spread,) if asked.spread and not alone else ()
    groups = [group._replace(labels_needed=same + (() if group.is_head else spread)) for group in groups]
    stored = with_caps(asked, [group.request for group in groups]) if asked.groups or asked.total else None
    stored = stored or with_caps(groups[0].request, [group.request for group in groups])
    return ResolvedJob(stored, tuple(groups[:-1] if head else groups), groups[-1] if head else None, same)


def with_caps(request: Request, groups: list[Request]) -> Request:
    """Returns the request with the strictest terms of any group, for the whole lease."""
    strictest = max(groups, key=lambda group: group.preemptible)
    return replace(
        request,
        preemptible=strictest.preemptible,
        grace=strictest.grace,
        max_priority=groups[0].max_priority,
        ttl=min(filter(None, (group.ttl for group in groups)), default=None),
        max_runtime=min(filter(None, (group.max_runtime for group in groups)), default=None),
        priority=groups[0].priority,
    )


def _totalled_jobs(
    policy: Policy, asked: Request, total: Resources, nodes: int
) -> Iterator[ResolvedJob | Refusal]:
    """Yields a job, or a refusal, for each range of worker counts that the rules treat alike."""
    amounts = _amounts(total)
    counts = np.arange(1, max(1, min(nodes, MAX_WORKERS)) + 1)
    thresholds_passed = [np.searchsorted(_thresholds(policy.rules, "workers"), counts, side="right")]
    for name, amount in amounts.items():
        thresholds_passed.append(
            np.searchsorted(_thresholds(policy.rules, name), -(-amount // counts), side="right")
        )
    if total.gpus and not asked.uneven:
        runs = [(count, count) for count in counts[amounts["gpus"] % counts == 0].tolist()]
    else:
        starts = counts[np.diff(thresholds_passed, prepend=-1).any(axis=0)].tolist()
        runs = list(zip(starts, [start - 1 for start in starts[1:]] + [len(counts)], strict=True))
    for fewest, most in runs:
        portions = tuple(_portion(policy, asked, name, amounts, fewest) for name in amounts)
        most = min(most, *(each.total // each.least for each in portions if each.least), most)
        if fewest <= most:
            job = _job(policy, asked, fewest)
            yield job if isinstance(job, Refusal) else _with_portions(job, portions, most)


def _with_portions(job: ResolvedJob, portions: tuple[Portion, ...], most_workers: int) -> ResolvedJob:
    (group,) = job.workers
    least = {each.resource: max(1, each.least) * each.unit for each in portions}
    group = group._replace(
        resolved=replace(group.resolved, request=replace(group.request, **least)),
        gpus_optional=any(not each.least for each in portions),
    )
    return job._replace(workers=(group,), portions=portions, most_workers=most_workers)


def _portion(policy: Policy, asked: Request, name: str, amounts: dict[str, int], workers: int) -> Portion:
    """Returns the range of one resource that a worker of a total may have.

    Workers may differ from the mean, but not so far that a rule which denies, requires or caps would treat
    them differently.
    """
    total, mean = amounts[name], -(-amounts[name] // workers)
    if name == "gpus" and not asked.uneven:
        return Portion(name, total, mean, mean)
    cuts = _thresholds((rule for rule in policy.rules if rule.deny or rule.require or rule.max_runtime), name)
    least = max([cut for cut in cuts if cut <= mean] + [0 if name == "gpus" and len(amounts) > 1 else 1])
    return Portion(name, total, least, min([cut - 1 for cut in cuts if cut > mean] + [total]))


def _thresholds(rules: Iterable[Rule], field: str) -> list[int]:
    """Returns the amounts at which some rule's `when` starts or stops matching."""
    cuts, scale = set(), MILLI if field == "cpus" else 1
    for selector in (each.selector for rule in rules for each in rule.when if each.field == field):
        listed = [float(value) for value in (*selector.any_of, *selector.none_of)]
        cuts |= {ceil(round(value * scale, 6)) for value in (selector.least, *listed) if isfinite(value)}
        cuts |= {floor(round(value * scale, 6)) + 1 for value in (selector.most, *listed) if isfinite(value)}
    return sorted(cut for cut in cuts if 0 < cut <= MAX_SIZE)


def _amounts(total: Resources) -> dict[str, int]:
    return {name: amount // _unit(name) for name, amount in total.amounts().items()}


def _unit(resource: str) -> int:
    return MILLI if resource == "gpus" else 1
