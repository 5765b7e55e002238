"""Renews a lease in the background, retries during outages, and reports when the lease is lost."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, Self

from promalloc.client.errors import Json, PromallocError, Refused
from promalloc.client.transport import Transport

log = logging.getLogger(__name__)
RENEWALS_PER_TTL = 3
_SUSPENDED_SECONDS = 2
_POLL_SECONDS, _MIN_POLL_INTERVAL = 20, 2
_FATAL_CODES = ("lease_ended", "not_found", "denied")
_RETRYABLE_CODES = ("store_unavailable", "rate_limited")

LeaseCallback = Callable[[Json], object]


class HeldLease:
    """A lease that is renewed in the background until it is released.

    `lost` is set once the job has to stop, and `lost_reason` then says why. If it has been told to leave,
    `preempted` is set too, and `seconds_left` is what remains of its grace. `reply` is the lease's newest
    JSON, and `head` and `members` are parts of it. With `keep`, `release` only stops the renewals.
    """

    def __init__(
        self,
        transport: Transport,
        reply: Json,
        stopped: bool = False,
        renewed: LeaseCallback | None = None,
        keep: bool = False,
        ask_again: "Callable[..., HeldLease] | None" = None,
    ) -> None:
        self.id: str = reply["lease"]
        self.reply = reply
        self.head: Json = reply["head"]
        self.members: list[Json] = reply["members"]
        self.keep = keep
        self.max_runtime: float = reply["max_runtime_seconds"] or inf
        self.lost = threading.Event()
        self.lost_reason: str | None = None
        self.preempted = threading.Event()
        self._ask_again = ask_again
        self._stop_at = inf  # the end of its grace
        self._is_watching = False
        self._transport = transport
        self._stopped = stopped
        self._renewed = renewed
        self._pid = os.getpid()
        self._done = threading.Event()
        self._lost_lock = threading.Lock()
        self._ttl: float = reply["ttl_seconds"]
        self._held_since = self._renewed_at = time.monotonic()
        self._ends_at = self._runtime_deadline(reply)
        self._failure_code: str | None = None  # the last error that was logged
        self._refused_since = inf
        # The threads and the exit handler refer to this object, so garbage collection never ends the lease.
        atexit.register(self.release)
        threading.Thread(target=self._keep_renewing, daemon=True).start()
        if self.max_runtime < inf:
            threading.Thread(target=self._watch_max_runtime, daemon=True).start()
        self._follow_preemption(reply)

    @property
    def seconds_left(self) -> float:
        """The seconds until the lease reaches its max_runtime, or infinity if it has none."""
        return max(0, min(self._ends_at, self._stop_at) - time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release(self._stopped)

    def release(
        self,
        stopped: bool = False,
        retry_for: float = 0,
        exit_code: int | None = None,
        cause: str | None = None,
    ) -> None:
        """Stops renewing and ends the lease. Pass `stopped` if the job's processes have exited.

        If the allocator is unavailable, it retries for `retry_for` seconds. A failure is logged and not
        raised, because the lease expires by itself. `exit_code` and `cause` say how the job ended.
        """
        if self._done.is_set() or os.getpid() != self._pid:  # a forked child does not own the lease
            return
        self._done.set()
        atexit.unregister(self.release)
        deadline = time.monotonic() + retry_for
        while not self.keep:
            try:
                self._transport.call(
                    "DELETE", f"/leases/{self.id}", query=end_query(stopped, exit_code, cause)
                )
            except PromallocError as error:
                retryable = not isinstance(error, Refused) or error.code in _RETRYABLE_CODES
                if retryable and time.monotonic() < deadline:
                    time.sleep(0.5)
                    continue
                log.warning("Lease %s was not released, and will expire: %s", self.id, error)
            return

    def requeue(self, stopped: bool = False, **changes: Any) -> "HeldLease":
        """Releases the lease, waits in the queue with the same request, and returns the new lease.

        After a preemption it keeps its age in the queue. `changes` are arguments of `Client.lease`.
        """
        if self._ask_again is None:
            raise PromallocError(f"Lease {self.id} was not asked for here, so its request is not known.")
        self.release(stopped or self._stopped, retry_for=self._ttl)
        return self._ask_again(**changes)

    def _follow_preemption(self, reply: Json) -> None:
        if reply["preempt_at"] and not self.preempted.is_set():
            self.reply, left = reply, 0 if reply["ended_at"] else reply["grace_left_seconds"]
            self._stop_at = time.monotonic() + left
            self.preempted.set()
            self._mark_lost(f"it is preempted, as {reply['preempt_reason']}. It has {left:.0f} s to stop.")
        elif reply["preemptible"] and not self._is_watching:
            self._is_watching = True
            threading.Thread(target=self._watch_for_notice, daemon=True).start()

    def _watch_for_notice(self) -> None:
        """Makes one long poll after another, since a renewal would bring the notice too late."""
        query, timeout = (
            {"wait": str(_POLL_SECONDS)},
            _POLL_SECONDS + attempt_timeout(self._transport, self._ttl),
        )
        while not (self._done.is_set() or self.preempted.is_set()):
            started = time.monotonic()
            with suppress(PromallocError):
                reply = self._transport.call("GET", f"/leases/{self.id}", query=query, timeout=timeout).body
                if not self._done.is_set():
                    self._follow_preemption(reply)
                if reply["ended_at"]:
                    return
            self._done.wait(
                started + _MIN_POLL_INTERVAL - time.monotonic()
            )  # a busy allocator answers at once

    def _keep_renewing(self) -> None:
        delay = renewal_delay(self._ttl, self.seconds_left)
        while not self._done.wait(delay) and not self.lost.is_set():
            timeout = attempt_timeout(self._transport, self._ttl)
            try:
                reply = self._transport.call("POST", f"/leases/{self.id}/renew", timeout=timeout).body
            except PromallocError as error:
                self._handle_failure(error)
                delay = retry_delay(self._ttl)
            else:
                self._handle_renewal(reply)
                delay = renewal_delay(self._ttl, self.seconds_left)

    def _handle_renewal(self, reply: Json) -> None:
        if self._failure_code:
            log.warning("Lease %s is being renewed again.", self.id)
        self.reply, self.head, self.members = reply, reply["head"], reply["members"]
        self._ttl = reply["ttl_seconds"]
        self._renewed_at, self._ends_at = time.monotonic(), self._runtime_deadline(reply)
        self.max_runtime = reply["max_runtime_seconds"] or inf  # only now, since `run` then reads the new end
        self._failure_code, self._refused_since = None, inf
        self._follow_preemption(reply)
        try:
            if self._renewed:
                self._renewed(reply)
        except Exception:
            log.exception("The `renewed` callback of lease %s failed", self.id)

    def _handle_failure(self, error: PromallocError) -> None:
        """Marks the lease as lost if the error is final. Otherwise it logs each new kind of error once."""
        code, now = error.code if isinstance(error, Refused) else "unreachable", time.monotonic()
        if code in _FATAL_CODES:
            self._mark_lost(str(error))
            return
        outlook = "The job can go on, and renewal keeps trying."
        if code == "unauthenticated":
            # Unlike an outage, this is not temporary, and it hides whether the lease has ended.
            self._refused_since = min(self._refused_since, now if self._failure_code else self._renewed_at)
            left = self._refused_since + self._ttl - now
            if left <= 0:
                self._mark_lost(f"its token was refused until its ttl of {self._ttl:g} s had passed.")
                return
            left = min(left, self.seconds_left)
            outlook = f"Unless the token is accepted again, the job ends within {left:.0f} s."
        if code != self._failure_code and not self._done.is_set():
            log.warning("Lease %s cannot be renewed: %s. %s", self.id, str(error).rstrip("."), outlook)
        self._failure_code = code

    def _runtime_deadline(self, reply: Json) -> float:
        """Returns when max_runtime ends on the local monotonic clock, which stands still while we sleep."""
        granted_at: float = min(self._held_since, time.monotonic() - reply["running_seconds"])
        return granted_at + (reply["max_runtime_seconds"] or inf)

    def _watch_max_runtime(self) -> None:
        """Marks the lease as lost when it reaches its max_runtime.

        This needs its own thread, because a renewal may hang past the limit.
        """
        while not self._done.wait(min(1, self.seconds_left)):
            if time.monotonic() > self._ends_at + _SUSPENDED_SECONDS:
                self._done.wait(_SUSPENDED_SECONDS)  # the limit may have been raised while we were suspended
            if not self.seconds_left:
                self._mark_lost(f"it reached its max_runtime of {self.max_runtime:.12g} s.")
                return

    def _mark_lost(self, reason: str) -> None:
        with self._lost_lock:
            if not self._done.is_set() and not self.lost.is_set():
                self.lost_reason = reason
                what = "must end" if self.preempted.is_set() else "is lost"
                log.warning("Lease %s %s: %s", self.id, what, reason)
                self.lost.set()


def end_query(stopped: bool, exit_code: int | None, cause: str | None) -> dict[str, str | None]:
    """Returns the query of DELETE /leases/ID."""
    code = None if exit_code is None else str(exit_code)
    return {"stopped": str(stopped).lower(), "exit_code": code, "cause": cause}


def renewal_delay(ttl: float, seconds_left: float) -> float:
    """Returns the delay after a renewal. It shrinks before the time limit, so that a late raise is seen."""
    return min(ttl / RENEWALS_PER_TTL, max(seconds_left / 2, 0.5))


def attempt_timeout(transport: Transport, ttl: float) -> float:
    """Returns the timeout for one attempt, short enough to try another allocator within the ttl."""
    return min(transport.timeout, max(1, ttl / 6))


def retry_delay(ttl: float) -> float:
    """Returns the delay after a failed renewal, well within the grace period that follows an outage."""
    return min(ttl / 10, 5)
