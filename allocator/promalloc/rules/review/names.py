"""Finds the names in a rules file that match nothing in a cluster, and the rules that it has no room for."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from promalloc.cluster.attributes import SELECT_PREFIX, is_fixed
from promalloc.cluster.node_table import NodeTable, configured, node_passes
from promalloc.model.node import LABEL_PREFIX
from promalloc.model.policy import Condition, NodeEntry, Policy, Rule
from promalloc.model.selectors import Selector, ValueKind, split_models
from promalloc.model.units import MILLI, counted, quoted
from promalloc.rules.review.logic import Finding, value_range
from promalloc.scheduler.checkpoint import checkpoint

_MAX_LISTED = 8
_MAX_COMPARED = 2000  # names; finding the nearest is slow


class People(NamedTuple):
    """The users and teams that the allocator has met, in tokens or in leases."""

    pairs: Collection[tuple[str, str]]  # each user with a team of theirs, which may be empty

    def names(self, kind: str) -> set[str]:
        return {pair[kind == "team"] for pair in self.pairs} - {""}


class NameCheck:
    """Checks the policy of a node table against that table's nodes."""

    def __init__(self, table: NodeTable, people: People) -> None:
        self._table, self._policy, self._people = table, table.policy, people
        self._label_keys = {"node"}.union(*(config.labels for config in table.configs))
        self._known: dict[str, set[str]] = {}

    def warnings(self) -> Iterator[Finding]:
        policy = self._policy
        if not len(self._table):
            yield policy, "the allocator knows no node yet, so no name was checked"
            return
        for entry, is_used in zip(policy.nodes, self._entries_in_use(), strict=True):
            yield from self._of_entry(entry, is_used)
        for rule in policy.rules:
            yield from self._of_rule(rule)
        for quota in policy.quotas:
            for field, name in (("team", quota.team), ("user", quota.user), ("gpu.model", quota.gpu_model)):
                yield from self._of_names(quota, field, [name] if name else [])
        yield from self._of_names(policy.prices, "gpu.model", policy.prices)
        for model in sorted(self._values("gpu.model")) if policy.prices else ():
            if policy.price_of(model) is None:
                yield policy.prices, f"the model {quoted(model)} has no price, so its hours cost nothing"

    def _entries_in_use(self) -> list[bool]:
        """Tells for each `nodes` entry whether it matches a node, as the earlier entries leave it."""
        configs, in_use = [configured(spec, Policy()) for spec in self._table.specs], []
        for entry in self._policy.nodes:
            checkpoint()
            rows = [
                row
                for row, each in enumerate(configs)
                if all(node_passes(test, each) for test in entry.match)
            ]
            for row in rows if entry.labels else ():
                configs[row] = replace(configs[row], labels={**configs[row].labels, **entry.labels})
            in_use.append(bool(rows))
        return in_use

    def _of_entry(self, entry: NodeEntry, is_used: bool) -> Iterator[Finding]:
        yield from (misspelt := list(self._of_tests(entry.match)))
        if not (is_used or misspelt):
            yield entry, "this entry matches no node"
        if owner := entry.owner:
            yield from self._of_names(owner, owner.kind, [owner.name], ValueKind.LITERAL)
        if entry.kept_gpus:
            yield from self._of_tests(entry.kept_gpus.tests or ())

    def _of_rule(self, rule: Rule) -> Iterator[Finding]:
        yield from self._of_tests(rule.when)
        yield from (misspelt := list(self._of_tests(rule.require)))
        for each in rule.prefer:
            yield from self._of_field(each, each.field, each.selector)
        for key in rule.same:
            yield from self._of_field(rule, LABEL_PREFIX + key, None)
        yield from self._of_names(rule.defaults, "gpu.model", rule.defaults.gpu_model or ())
        if why := self._too_large(rule.when):
            yield rule, f"rule {rule.name} can never apply: {why}"
        if not (misspelt or self._has_node_for(rule.require)):
            yield (
                rule,
                f"no node passes the require of rule {rule.name}, so all its requests are refused",
            )

    def _too_large(self, when: Sequence[Condition]) -> str | None:
        table = self._table
        most = {
            "gpus": (table.most_gpus, f"no node has more than {counted(table.most_gpus, 'GPU')}"),
            "total_gpus": (
                table.installed.gpus / MILLI,
                f"the cluster has {counted(table.installed.gpus / MILLI, 'GPU')}",
            ),
            "cpus": (table.cpus.max() / MILLI, "no node has that many cores"),
            "memory": (table.memory.max(), "no node has that much RAM"),
        }
        tests = (each for each in when if each.field in most)
        return next(
            (most[each.field][1] for each in tests if value_range(each.selector)[0] > most[each.field][0]),
            None,
        )

    def _has_node_for(self, require: Sequence[Condition]) -> bool:
        nodes, gpus = self._table.everywhere, None
        for test in (each for each in require if is_fixed(each.field)):
            column = self._table.column(test.field)
            if column.per_gpu:
                gpus = column.test(test.selector) & (True if gpus is None else gpus)
            else:
                nodes = nodes & column.test(test.selector)
        return bool(np.any(nodes if gpus is None else nodes & (self._table.count(gpus) > 0)))

    def _of_tests(self, tests: Iterable[Condition]) -> Iterator[Finding]:
        for test in tests:
            yield from self._of_field(test, test.field, test.selector)

    def _of_field(self, place: object, field: str, selector: Selector | None) -> Iterator[Finding]:
        field = {"gpu_model": "gpu.model"}.get(field) or re.sub(
            f"^{re.escape(SELECT_PREFIX)}", LABEL_PREFIX, field
        )
        key = field.removeprefix(LABEL_PREFIX)
        if key != field and key not in self._label_keys:
            yield place, f"no node has the label {quoted(key)}: {_nearest(key, self._label_keys)}"
        elif selector and selector.kind.textual and field != "job":
            yield from self._of_names(place, field, map(str, (*selector.any_of, *selector.none_of)))

    def _of_names(
        self, place: object, field: str, names: Iterable[str], kind: ValueKind = ValueKind.TEXT
    ) -> Iterator[Finding]:
        checkpoint()
        known, is_model = self._values(field), field.endswith(".model")
        for name in (each for text in names for each in (split_models(text) if is_model else [text])):
            test = Selector(ValueKind.MODEL if is_model else kind, (name,))
            if name not in ("*", "?*") and not any(map(test.accepts, known)):
                where = "in no token or lease" if field in ("team", "user") else "on no node"
                nearest = _nearest(name, known, by_word=is_model)
                yield place, f"{field} {quoted(name)} is {where}: {nearest}"

    def _values(self, field: str) -> set[str]:
        if field in ("team", "user"):
            return self._people.names(field)
        if field not in self._known:
            column = self._table.column(field)
            count = len(self._table.gpus if column.per_gpu else self._table)
            self._known[field] = {
                value for value in map(column.value, range(count)) if isinstance(value, str)
            }
        return self._known[field]


def _nearest(name: str, known: Collection[str], by_word: bool = False) -> str:
    """Suggests the known name that is closest to one that matches nothing, or lists some."""
    ordered, wanted = sorted(known)[:_MAX_COMPARED], name.casefold()
    words = (word for each in ordered for word in re.findall(r"\w+", each)) if by_word else ()
    spellings = {each.casefold(): each for each in (*ordered, *words)}
    if stem := re.match(
        r"[^*?\[]+(?=[*?\[])", wanted
    ):  # a glob is compared by what comes before its wildcard
        rest = name[stem.end() :]
        wanted, spellings = (
            stem[0],
            {each[: stem.end()].casefold(): each[: stem.end()] + rest for each in spellings.values()},
        )
    if close := get_close_matches(wanted[:100], spellings, n=1):
        return f"did you mean {quoted(spellings[close[0]])}?"
    listed = ", ".join(map(quoted, ordered[:_MAX_LISTED])) + (", ..." if ordered[_MAX_LISTED:] else "")
    return f"the known ones are {listed}" if ordered else "none is known yet"
