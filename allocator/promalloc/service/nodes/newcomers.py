"""Exporters that announce themselves. None is scraped or probed until it is accepted."""

import logging
import threading
from contextlib import suppress
from typing import NamedTuple

from promalloc.model.addresses import unmapped_ip
from promalloc.model.units import quoted
from promalloc.service.errors import ApiError
from promalloc.service.ledger import Ledger
from promalloc.service.nodes.events import Events
from promalloc.store.errors import StoreError
from promalloc.store.transaction import Announcement, Decision

log = logging.getLogger(__name__)
MAX_WAITING = 1000
MAX_PER_HOST = 8  # so that one machine can fill neither the list nor the database
SILENCE = 600.0  # after which one that waits is dropped
RECORD_EVERY = 30.0  # so that announcing in a loop does not keep the write lock busy


class Newcomer(NamedTuple):
    address: str
    node: str
    state: str
    since: float
    heard_at: float | None = None


class Newcomers:
    """Those that wait are in the database too, so that any allocator can accept them."""

    def __init__(self, ledger: Ledger, events: Events) -> None:
        self._ledger = ledger
        self._events = events
        self._lock = threading.Lock()

    def announce(self, node: str, host: str, port: int) -> Newcomer:
        ip = unmapped_ip(host)
        if ip.is_link_local or ip.is_multicast or ip.is_unspecified:
            raise ApiError("invalid_request", f"{ip} is no address for a node: announce from a routable one.")
        prefix = f"[{ip}]:" if ip.version == 6 else f"{ip}:"
        address, now = f"{prefix}{port}", self._ledger.clock()
        with self._lock:
            on_host = {each.address: _decided(each) for each in self._ledger.store.targets(prefix)}
            if address in on_host:
                return on_host[address]
            in_subnet = any(ip in subnet for subnet in self._ledger.table.policy.accepted_subnets)
            if in_subnet and len(on_host) < MAX_PER_HOST:
                return self._decide(Newcomer(address, node, "pending", now), True, "its subnet is accepted")
            waiting = self._still_waiting()
            if not (before := waiting.get(address)):
                _check_room(waiting, prefix)
            elif before.node == node and now < (before.heard_at or 0) + RECORD_EVERY:
                return before
            announcement = Announcement(address, node, before.since if before else now, now)
            with self._ledger.write() as transaction:
                transaction.put_announcement(announcement, silent_since=now - SILENCE)
            if not before:
                self._events.add("newcomer", node, None, "pending", address)
                log.info("%r at %s waits to be accepted", node, address)
            return _pending(announcement)

    def overhear(self, node: str, host: str, port: int) -> None:
        """An announcement that has nobody to be answered to."""
        if 0 < len(node) <= 253 and node.isprintable() and port:
            with suppress(ApiError, StoreError, ValueError):
                self.announce(node, host, port)

    def decide(self, name: str, accept: bool) -> Newcomer:
        """`name` is an address, or a node's name if only one newcomer gives it."""
        everyone = self.all()
        found = [each for each in everyone if each.address == name] or [
            each for each in everyone if each.node == name
        ]
        if not found:
            raise ApiError(
                "not_found", f"No exporter has announced itself as {quoted(name)}: see /newcomers."
            )
        if found[1:]:
            addresses = ", ".join(each.address for each in found[:8])
            raise ApiError(
                "invalid_request", f"Several call themselves {quoted(name)}: give one of {addresses}."
            )
        with self._lock:
            return self._decide(found[0], accept, "by an operator")

    def all(self) -> list[Newcomer]:
        with self._lock:
            decided = {each.address: _decided(each) for each in self._ledger.store.targets()}
            return list((self._still_waiting() | decided).values())

    def accepted_targets(self) -> list[str]:
        return self._ledger.store.accepted_targets()

    def _decide(self, newcomer: Newcomer, accept: bool, why: str) -> Newcomer:
        decision = Decision(newcomer.address, newcomer.node, accept, self._ledger.clock())
        if (decided := _decided(decision)).state == newcomer.state:
            return newcomer
        with self._ledger.write() as transaction:
            transaction.put_target(decision)
        self._events.add(
            "newcomer", newcomer.node, newcomer.state, decided.state, f"{newcomer.address}, {why}"
        )
        log.info("%r at %s is %s", newcomer.node, newcomer.address, decided.state)
        return decided

    def _still_waiting(self) -> dict[str, Newcomer]:
        heard = self._ledger.store.announcements(heard_after=self._ledger.clock() - SILENCE)
        return {each.address: _pending(each) for each in heard}


def _check_room(waiting: dict[str, Newcomer], prefix: str) -> None:
    if len(waiting) >= MAX_WAITING:
        raise ApiError("rate_limited", f"{MAX_WAITING} newcomers already wait: accept or reject some.")
    if sum(address.startswith(prefix) for address in waiting) >= MAX_PER_HOST:
        raise ApiError("rate_limited", f"{MAX_PER_HOST} newcomers from this host already wait.")


def _pending(announcement: Announcement) -> Newcomer:
    return Newcomer(
        announcement.address, announcement.node, "pending", announcement.since, announcement.heard_at
    )


def _decided(decision: Decision) -> Newcomer:
    state = "accepted" if decision.accepted else "rejected"
    return Newcomer(decision.address, decision.node, state, decision.decided_at)
