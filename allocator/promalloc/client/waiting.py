"""Waits until a queued lease is granted."""

import logging
import time
from math import inf

from promalloc.client.errors import Json, PromallocError, Refused, Unreachable
from promalloc.client.held_lease import RENEWALS_PER_TTL, LeaseCallback, attempt_timeout, retry_delay
from promalloc.client.transport import Transport

log = logging.getLogger(__name__)
SHORT_TTL = 120  # seconds, so that a killed client's lease expires soon
_MAX_POLL_SECONDS = 5  # a long poll ignores changes of position, so this sets how often they show
_SHORT_DELAY_SECONDS = 0.25
_TRANSIENT_CODES = ("store_unavailable", "telemetry_stale", "rate_limited", "internal_error")


class QueueWaiter:
    """Polls a queued lease, and renews it so that it keeps its place.

    With `may_shorten`, it lowers the ttl to SHORT_TTL while the lease is queued, so that the place of a
    killed client expires soon. The lease has its original ttl again once it is granted.
    """

    def __init__(self, transport: Transport, lease: Json, may_shorten: bool) -> None:
        self._transport = transport
        self._lease = lease
        self._path = f"/leases/{lease['lease']}"
        self._original_ttl: float = lease["ttl_seconds"]
        self._shortened = may_shorten and lease["state"] == "queued" and self._original_ttl > SHORT_TTL
        self._ttl = SHORT_TTL if self._shortened else self._original_ttl
        self._renew_at = -inf if self._shortened else time.monotonic() + self._ttl / RENEWALS_PER_TTL

    def wait_until_active(self, deadline: float, progress: LeaseCallback | None) -> Json:
        """Returns the active lease. On a timeout or any other exception, it cancels the lease."""
        was_queued = self._lease["state"] == "queued"  # a repeated key can return a running lease
        try:
            while self._lease["state"] != "active" or self._has_short_ttl():
                if progress and self._lease["state"] == "queued":
                    progress(self._lease)
                if time.monotonic() >= deadline:
                    raise self._timeout_error()
                self._step(deadline)
        except BaseException:
            if was_queued and not self._lease["ended_at"]:
                self._cancel()
            raise
        return self._lease

    def _step(self, deadline: float) -> None:
        try:
            if self._lease["state"] == "queued":
                self._poll_until(min(self._renew_at, deadline))
            if self._lease["state"] not in ("queued", "active"):
                self._renew(None)  # the allocator's refusal says why it has ended
            elif self._has_short_ttl():
                self._renew(self._original_ttl)
        except (Refused, Unreachable) as error:
            if isinstance(error, Refused) and error.code not in _TRANSIENT_CODES:
                raise
            self._renew_at = -inf
            _sleep_until(min(time.monotonic() + retry_delay(self._ttl), deadline))

    def _has_short_ttl(self) -> bool:
        """Returns whether the ttl is still shortened, because a renewal arrived just after the grant."""
        return bool(self._shortened and self._lease["ttl_seconds"] == SHORT_TTL)

    def _poll_until(self, until: float) -> None:
        """Makes one long poll that ends by `until`, or renews the lease if that time is near."""
        started = time.monotonic()
        if until - started < 1:  # the API takes whole seconds only
            _sleep_until(min(until, started + _SHORT_DELAY_SECONDS))
            self._renew_queued()
            return
        seconds = int(min(until - started, _MAX_POLL_SECONDS))
        timeout = seconds + attempt_timeout(self._transport, self._ttl)
        reply = self._transport.call(
            "GET", self._path, query={"wait": str(seconds), "state": "queued"}, timeout=timeout
        )
        self._lease = reply.body
        if self._lease["state"] == "queued":  # an allocator with too many long polls replies at once
            _sleep_until(min(until, started + min(seconds, reply.retry_after or 1)))

    def _renew_queued(self) -> None:
        try:
            self._renew(SHORT_TTL if self._shortened else None)
        except Refused as refusal:
            if refusal.code != "denied" or not self._shortened:
                raise
            self._shortened, self._ttl = False, self._original_ttl  # a rule forbids the short ttl

    def _renew(self, ttl: float | None) -> None:
        started, timeout = time.monotonic(), attempt_timeout(self._transport, self._ttl)
        body = {"ttl": f"{ttl:.3f}s"} if ttl else None
        self._lease = self._transport.call("POST", f"{self._path}/renew", body, timeout=timeout).body
        self._renew_at = started + self._ttl / RENEWALS_PER_TTL

    def _cancel(self) -> None:
        try:
            timeout = min(self._transport.timeout, _MAX_POLL_SECONDS)
            self._transport.call("DELETE", self._path, timeout=timeout)
        except PromallocError as error:
            log.warning("Lease %s was not cancelled, and will expire: %s", self._lease["lease"], error)

    def _timeout_error(self) -> Refused:
        queue = self._lease["queue"] or {}
        blocker = (queue.get("blocked_by") or {}).get("detail", "")
        detail = f"Lease {self._lease['lease']} did not start in time, and is cancelled. {blocker}".strip()
        return Refused({"code": "wait_timeout", "detail": detail, "lease": self._lease["lease"]})


def _sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))
