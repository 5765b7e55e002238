"""Keeps track of exporters that announce themselves. None is scraped or probed until it is accepted."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from sqlalchemy import Connection

from promalloc.model.addresses import unmapped_ip
from promalloc.model.event import Event, EventKind
from promalloc.model.units import quoted
from promalloc.service.errors import ApiError
from promalloc.service.ledger import Ledger
from promalloc.service.writer import Write
from promalloc.store import newcomers as stored
from promalloc.store.errors import StoreError
from promalloc.store.newcomers import Announcement, TargetDecision

T = TypeVar("T")
log = logging.getLogger(__name__)
MAX_WAITING = 1000
MAX_PER_HOST = 8  # so that one machine can fill neither the list nor the database
SILENCE = 600.0  # a waiting newcomer that is not heard for this long is dropped
RECORD_EVERY = 30.0  # so that announcing in a loop does not keep the write lock busy


class Newcomer(NamedTuple):
    address: str
    node: str
    state: str
    since: float
    heard_at: float | None = None


class Newcomers:
    """Keeps the newcomers in the database, so that any allocator can accept them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._accepted: list[str] | None = None  # as last read

    def announce(self, node: str, host: str, port: int) -> Newcomer:
        """Records an exporter's announcement, and returns where that exporter stands."""
        ip = unmapped_ip(host)
        if ip.is_link_local or ip.is_multicast or ip.is_unspecified:
            raise ApiError("invalid_request", f"{ip} is no address for a node: announce from a routable one.")
        prefix = f"[{ip}]:" if ip.version == 6 else f"{ip}:"
        address, now = f"{prefix}{port}", self._ledger.clock()
        in_subnet = any(ip in subnet for subnet in self._ledger.state.policy.accepted_subnets)

        def before_and_after(connection: Connection) -> tuple[Newcomer | None, Newcomer]:
            on_host = {each.address: _decided(each) for each in stored.decisions(connection, prefix)}
            if address in on_host:
                return on_host[address], on_host[address]
            if in_subnet and len(on_host) < MAX_PER_HOST:
                return None, Newcomer(address, node, "accepted", now)
            waiting = self._waiting(connection)
            if not (before := waiting.get(address)):
                _check_room(waiting, prefix)
            elif before.node == node and now < (before.heard_at or 0) + RECORD_EVERY:
                return before, before
            return before, Newcomer(address, node, "pending", before.since if before else now, now)

        def command(write: Write) -> Newcomer:
            connection = write.transaction.connection
            before, after = before_and_after(connection)
            if after.state == "pending":
                stored.put_announcement(
                    connection, Announcement(address, node, after.since, now), now - SILENCE
                )
                if not before:
                    _record(write, None, after, None, None)
            elif not before:
                self._decide(after._replace(state="pending"), True, None, write)
            return after

        # Most announcements are repeats, which need no write.
        before, after = self._read(before_and_after)
        return after if before == after else self._ledger.write(command, prefix)

    def overhear(self, node: str, host: str, port: int) -> None:
        """Records an announcement that was heard by multicast, and so gets no answer."""
        if 0 < len(node) <= 253 and node.isprintable() and port:
            with suppress(ApiError, StoreError, ValueError):
                self.announce(node, host, port)

    def decide(self, name: str, accept: bool, actor: str) -> Newcomer:
        """Accepts or rejects the newcomer at this address, or the only one with this node name."""
        everyone = self.all()
        found = [each for each in everyone if each.address == name] or [
            each for each in everyone if each.node == name
        ]
        if not found:
            detail = f"No exporter has announced itself as {quoted(name)}: see /newcomers."
            raise ApiError("not_found", detail)
        if found[1:]:
            addresses = ", ".join(each.address for each in found[:8])
            detail = f"Several call themselves {quoted(name)}: give one of {addresses}."
            raise ApiError("invalid_request", detail)
        return self._ledger.write(partial(self._decide, found[0], accept, actor))

    def all(self) -> list[Newcomer]:
        def query(connection: Connection) -> list[Newcomer]:
            decided = {each.address: _decided(each) for each in stored.decisions(connection)}
            return list((self._waiting(connection) | decided).values())

        return self._read(query)

    def accepted_targets(self) -> list[str]:
        """Returns the accepted exporters' addresses. While the database is away, the last list stands."""
        try:
            self._accepted = self._ledger.read(self._ledger.store.accepted_targets, timeout=2)
        except StoreError:
            if self._accepted is None:
                raise
        return self._accepted

    def _decide(self, newcomer: Newcomer, accept: bool, actor: str | None, write: Write) -> Newcomer:
        decision = TargetDecision(newcomer.address, newcomer.node, accept, self._ledger.clock())
        if (decided := _decided(decision)).state == newcomer.state:
            return newcomer
        stored.put_decision(write.transaction.connection, decision)
        _record(
            write, newcomer.state, decided, "by an operator" if actor else "its subnet is accepted", actor
        )
        return decided

    def _waiting(self, connection: Connection) -> dict[str, Newcomer]:
        heard = stored.announcements(connection, heard_after=self._ledger.clock() - SILENCE)
        return {each.address: _pending(each) for each in heard}

    def _read(self, query: Callable[[Connection], T]) -> T:
        return self._ledger.read(partial(self._ledger.store.read, query))


def _record(write: Write, before: str | None, newcomer: Newcomer, why: str | None, actor: str | None) -> None:
    address, node, state = newcomer[:3]
    action, reason = state if before else "announced", f"{address}, {why}" if why else address
    write.record(
        Event(write.clock(), EventKind.NEWCOMER, action, address, before, state, reason, actor, node)
    )
    news = f"is {state}" if before else "waits to be accepted"
    write.after_commit.append(partial(log.info, "%r at %s %s", node, address, news))


def _check_room(waiting: dict[str, Newcomer], prefix: str) -> None:
    if len(waiting) >= MAX_WAITING:
        raise ApiError("rate_limited", f"{MAX_WAITING} newcomers already wait: accept or reject some.")
    if sum(address.startswith(prefix) for address in waiting) >= MAX_PER_HOST:
        raise ApiError("rate_limited", f"{MAX_PER_HOST} newcomers from this host already wait.")


def _pending(announcement: Announcement) -> Newcomer:
    return Newcomer(
        announcement.address, announcement.node, "pending", announcement.since, announcement.heard_at
    )


def _decided(decision: TargetDecision) -> Newcomer:
    state = "accepted" if decision.accepted else "rejected"
    return Newcomer(decision.address, decision.node, state, decision.decided_at)
