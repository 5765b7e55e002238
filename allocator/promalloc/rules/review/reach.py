"""Compares which nodes and GPUs each user may have now, under two sets of rules."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.state import ClusterState
from promalloc.model.policy import Policy
from promalloc.model.request import Request
from promalloc.model.selectors import Mask
from promalloc.model.units import MILLI
from promalloc.rules.review.names import People
from promalloc.rules.review.rulings import Judge, Ruling
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.scheduler.filters import Feasible, Filter, apply_filters, filters_for

SOMEONE_ELSE = "(anyone else)"
_JOBS = {"gpu": Request(gpus=MILLI), "cpu": Request(gpus=0, cpus=MILLI)}
_Person = tuple[str, str]  # a user, and a team or ""


class ReachChange(NamedTuple):
    """Nodes that some people lose or gain, for a job of one GPU or for one with none."""

    change: str  # "loses" or "gains"
    job: str  # "gpu" or "cpu"
    who: list[str]
    nodes: list[str]
    gpus: list[str]  # UUIDs
    reasons: list[str]


def reach_changes(old: Judge, new: Judge, people: People) -> Iterator[ReachChange]:
    everyone = _everyone(people, (old.policy, new.policy))
    for job, request in _JOBS.items():
        alike: dict[Hashable, tuple[Ruling, Ruling, list[_Person]]] = {}
        for user, team in everyone:
            checkpoint()
            before, after = (
                each.ruling(replace(request, user=user, team=team or None)) for each in (old, new)
            )
            alike.setdefault((before.case, after.case), (before, after, []))[2].append((user, team))
        found: dict[tuple[str, tuple[str, ...], tuple[str, ...]], tuple[list[_Person], dict[str, None]]] = {}
        for before, after, persons in alike.values():
            had, has = _Reach(old, before), _Reach(new, after)
            for change, wide, narrow in (("loses", had, has), ("gains", has, had)):
                nodes, gpus, reasons = wide.beyond(narrow)
                if nodes:
                    who, all_reasons = found.setdefault((change, nodes, gpus), ([], {}))
                    who += persons
                    all_reasons |= dict.fromkeys(reasons)
        for (change, nodes, gpus), (who, all_reasons) in found.items():
            yield ReachChange(
                change, job, _described(who, everyone), list(nodes), list(gpus), list(all_reasons)
            )


class _Reach:
    """Holds the nodes and GPUs that one set of rules lets a job use, whether they are busy or not."""

    def __init__(self, judge: Judge, ruling: Ruling) -> None:
        self._cluster: ClusterState = ruling.cluster
        self._refusal, self._filters = ruling.denial, list[Filter]()
        nodes, gpus = ~self._cluster.table.everywhere, np.zeros(len(self._cluster.table.gpus), np.bool_)
        if not self._refusal:
            group = ruling.jobs[0].workers[0]
            self._filters = list(
                filter(_is_by_policy, filters_for(self._cluster, group, judge.now, when_empty=True))
            )
            nodes, gpus = apply_filters(self._cluster, self._filters, group.least_gpus)
            gpus = gpus & nodes[self._cluster.table.row_of_slot] & bool(group.least_gpus)
        self.feasible = Feasible(nodes, gpus)

    def beyond(self, other: "_Reach") -> tuple[tuple[str, ...], tuple[str, ...], list[str]]:
        """Returns the nodes and GPUs that this has and the other lacks, and why it lacks them."""
        table, gpus = self._cluster.table, self.feasible.gpus & ~other.feasible.gpus
        nodes = (self.feasible.nodes & ~other.feasible.nodes) | (table.count(gpus) > 0)
        names = tuple(table.specs[row].name for row in np.flatnonzero(nodes).tolist())
        return (
            names,
            tuple(table.gpus[slot].uuid for slot in np.flatnonzero(gpus).tolist()),
            other._why(nodes, gpus),
        )

    def _why(self, nodes: Mask, gpus: Mask) -> list[str]:
        if self._refusal:
            return [self._refusal.detail]
        return [
            each.summary()
            for each in self._filters
            if ((gpus if each.on_gpus else nodes) & ~each.keeps).any()
        ]


def _is_by_policy(filter_: Filter) -> bool:
    """Tells a filter that follows from the rules from one that follows from what is running."""
    return not filter_.waiting_helps or filter_.rule is not None


def _everyone(people: People, policies: Iterable[Policy]) -> list[_Person]:
    """Returns the users and teams to try the rules on: the known ones, and a placeholder user per team."""
    named: dict[str, set[str]] = defaultdict(set)
    for policy in policies:
        for test in (test for rule in policy.rules for test in rule.when if test.field in ("team", "user")):
            named[test.field].update(map(str, (*test.selector.any_of, *test.selector.none_of)))
        for quota in policy.quotas:
            named["team"].add(quota.team or "")
            named["user"].add(quota.user or "")
        for owner in filter(None, (each.owner for each in policy.nodes)):
            named[owner.kind].add(owner.name)
    plain = {
        kind: {each.casefold() for each in named[kind] if set(each).isdisjoint("*?[")}
        for kind in ("team", "user")
    }
    known = {(user.casefold(), team.casefold()) for user, team in people.pairs}
    strangers = {(SOMEONE_ELSE, team) for team in {"", *plain["team"], *(team for _, team in known)}}
    return sorted(
        known | strangers | {(user, "") for user in plain["user"] - {"", *(user for user, _ in known)}}
    )


def _described(some: list[_Person], everyone: list[_Person]) -> list[str]:
    """Names people in as few words as can be: everyone, whole teams, and then single users."""
    if not (others := set(everyone) - set(some)):
        return ["everyone"]
    words = []
    for team in sorted({team for _, team in some}):
        whole = f"team {team}" if team else "those with no team"
        if (SOMEONE_ELSE, team) in others:
            words += [
                f"user {user}{f' in team {team}' if team else ''}"
                for user, own in sorted(some)
                if own == team
            ]
        else:
            but = sorted(user for user, own in others if own == team)
            words.append(f"{whole}, except {' and '.join(but)}" if but else whole)
    return words
