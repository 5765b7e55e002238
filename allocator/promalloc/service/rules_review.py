"""Tries rules files on the present cluster and on past requests, and records each edit as an event."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import NamedTuple

from promalloc.cluster.node_table import NodeTable
from promalloc.cluster.state import ClusterState
from promalloc.model.batches import batches
from promalloc.model.event import Event, EventKind
from promalloc.model.policy import Policy
from promalloc.model.snapshot import Signal
from promalloc.model.token import Role, Token
from promalloc.model.units import counted, quoted
from promalloc.rules.document import RulesError, RulesProblem
from promalloc.rules.file import problem_lines
from promalloc.rules.loader import load_policy
from promalloc.rules.reader import Reader
from promalloc.rules.review.logic import Finding, located, logic_warnings
from promalloc.rules.review.names import NameCheck, People
from promalloc.rules.review.reach import ReachChange, reach_changes
from promalloc.rules.review.replay import Replay, RequestChange
from promalloc.rules.review.rulings import Judge
from promalloc.scheduler.checkpoint import checkpoint
from promalloc.service.errors import ApiError
from promalloc.service.event_log import EventLog
from promalloc.service.ledger import Ledger
from promalloc.service.nodes.refresher import Refresher
from promalloc.store import history, usage

log = logging.getLogger(__name__)

MAX_REQUESTS = 1_000_000
_LEASES_PER_READ = 200
MAX_SECONDS = 240.0  # for the requests of one diff


class RulesDiff(NamedTuple):
    sections: list[str]  # of the file, that differ
    nodes: list[ReachChange]
    requests: list[RequestChange]
    stored: int  # requests in the period
    examined: int
    affected: int


class RulesReview:
    """Checks a draft of the rules against the live cluster, and reports what the draft would change.

    It runs in its caller's thread and only reads the state, so it does not delay the writer.
    """

    def __init__(self, ledger: Ledger, refresher: Callable[[], Refresher], events: EventLog) -> None:
        # The HTTP app sets this if there is a token file.
        self.file_tokens: Callable[[], Iterable[Token]] = tuple
        self._ledger, self._refresher, self._events = ledger, refresher, events
        self._turn = threading.Lock()
        self._noted: tuple[bytes | None, Policy] | None = None

    def check(self, content: bytes) -> list[RulesProblem]:
        """Returns the warnings about a file. Raises ApiError if it is not valid."""
        with self._one_at_a_time():
            policy = _loaded(content, reader := Reader())
            trial = self._refresher().try_signals(policy.signals)
            table = NodeTable(self._ledger.state.cluster.table.specs, policy)
            of_signals = _signal_warnings(table, trial.signals, trial.problems)
            return located(chain(self._warnings(table), of_signals), reader)

    def diff(self, content: bytes, seconds: float) -> RulesDiff:
        """Returns what a file would change, for the nodes now and for the requests of the last `seconds`."""
        with self._one_at_a_time():
            policy, state, now = _loaded(content, Reader()), self._ledger.state, self._ledger.clock()
            current = state.cluster
            edited = {
                name: each for name, each in policy.signals.items() if each != state.policy.signals.get(name)
            }
            signals = {name: each for name, each in current.signals.items() if name not in edited}
            signals |= self._refresher().try_signals(edited).signals
            table = NodeTable(current.table.specs, policy)
            cluster = ClusterState(table, current.statuses, signals, state.allocations, state.drains)
            old, new = Judge(current, now), Judge(cluster.with_bookings(state.bookings), now)
            nodes, replay = list(reach_changes(old, new, self._people())), Replay(old, new)
            stored = self._replay(replay, now - seconds)
            sections = _differing_sections(state.policy, policy)
            return RulesDiff(sections, nodes, replay.changes(), stored, replay.examined, replay.affected)

    def note_edit(self) -> None:
        """Records the rules file's content if it is new, and logs what looks wrong in an edit."""
        rules, table, before = self._refresher().rules, self._ledger.state.cluster.table, self._noted
        content, policy, problems = rules.content, rules.policy, rules.problems
        if (before and before[0] == content) or table.policy is not policy or self._ledger.store_problem:
            return
        if problems:
            action, reason = "rejected", problem_lines(rules.path, problems)[0]
        elif before:
            warnings = [text for _, text in self._warnings(table)]
            for text in warnings:
                log.warning("The new rules are in force, but %s", text)
            edited = ", ".join(_differing_sections(before[1], policy)) or "no setting"
            action, reason = (
                "loaded",
                f"{rules.path}: {edited} changed, with {counted(len(warnings), 'warning')}",
            )
        else:
            action, reason = "loaded", f"{rules.path}, at the allocator's start"
        version = hashlib.sha256(content or b"").hexdigest()[:12]
        self._events.observe(
            Event(self._ledger.clock(), EventKind.RULES, action, "rules", None, version, reason)
        )
        self._noted = content, policy

    def _warnings(self, table: NodeTable) -> Iterator[Finding]:
        return chain(logic_warnings(table.policy), NameCheck(table, self._people()).warnings())

    def _people(self) -> People:
        ledger, state = self._ledger, self._ledger.state
        stored = (each.token for each in state.tokens.values() if not each.is_revoked)
        tokens = (each for each in chain(self.file_tokens(), stored) if each.role in (Role.USER, Role.ADMIN))
        pairs = {(token.user, team) for token in tokens for team in token.teams or [""]}
        pairs.update((lease.request.user, lease.request.team or "") for lease in state.leases())
        return People(pairs.union(ledger.read(partial(ledger.store.read, usage.known_owners))))

    def _replay(self, replay: Replay, since: float) -> int:
        """Gives the replay the leases since a time, until time runs out. Returns how many there are."""
        ledger, give_up_at = self._ledger, time.monotonic() + MAX_SECONDS
        ids = self._ids_since(since)
        start, wanted = replay.needs_leases_from(since), set(ids)
        for some in batches(self._ids_since(start) if start < since else ids, _LEASES_PER_READ):
            if time.monotonic() > give_up_at:
                break
            for asked, lease in ledger.read(
                partial(ledger.store.read, partial(history.with_requests, ids=some))
            ):
                checkpoint()
                if lease.id in wanted:
                    replay.add(asked, lease)
                else:
                    replay.add_earlier(lease)
        return len(ids)

    def _ids_since(self, moment: float) -> Sequence[str]:
        query = partial(history.ids_since, moment=moment, limit=MAX_REQUESTS)
        return self._ledger.read(partial(self._ledger.store.read, query))

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        if not self._turn.acquire(timeout=5):
            raise ApiError("rate_limited", "Another rules file is being tried: ask again when that is done.")
        try:
            yield
        finally:
            self._turn.release()


def _loaded(content: bytes, reader: Reader) -> Policy:
    try:
        return load_policy(content, reader)
    except RulesError as error:
        problems = "; ".join(f"line {line}: {message}" for line, message in error.problems[:10])
        raise ApiError("invalid_request", f"The rules are not valid: {problems}") from None


def _signal_warnings(
    table: NodeTable, signals: Mapping[str, Signal], problems: Mapping[str, str]
) -> Iterator[Finding]:
    for name, query in table.policy.signals.items():
        if name in problems:
            yield query, f"signal {quoted(name)} fails: {problems[name]}"
            continue
        owners = (gpu.uuid for gpu in table.gpus) if signals[name].per_gpu else table.row_of
        if signals[name].values.keys().isdisjoint(owners):
            yield (
                query,
                f"signal {quoted(name)} has a value for no node or GPU: check its metric's name and labels",
            )


def _differing_sections(old: Policy, new: Policy) -> list[str]:
    names = (name for name in Policy.__struct_fields__ if getattr(old, name) != getattr(new, name))
    return [{"accepted_subnets": "discovery"}.get(name, name) for name in names]
