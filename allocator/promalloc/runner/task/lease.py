"""Gets, renews and releases the lease of one attempt. Outages only delay it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from promalloc.client.api import Client
from promalloc.client.errors import Json, PromallocError, Refused
from promalloc.client.held_lease import renewal_delay, retry_delay
from promalloc.model.units import parse_duration
from promalloc.runner.store.records import Submission, TaskState, Verdict

# A queued lease expires soon after its runner has gone, as when a laptop sleeps, and so is granted nothing.
QUEUED_TTL = "30s"
RUNNING_TTL = "2m"
_TRANSIENT_CODES = ("store_unavailable", "telemetry_stale", "rate_limited", "internal_error", "queue_full")
_RETRY_SECONDS = 1.0
_CALL_TIMEOUT = 15
_FRESH_SECONDS, _MIN_UNRENEWED_SECONDS, _MAX_START_DELAY = 1.0, 20.0, 30.0


class _Interrupted(Exception):
    pass


def client_for(submission: Submission) -> Client:
    access = submission.access
    return Client(access.url, access.token, _CALL_TIMEOUT, access.ca_file, use_settings=False)


def queued_request(submission: Submission) -> Json:
    own = submission.request.get("ttl")
    return {**submission.request, "ttl": min(own or QUEUED_TTL, QUEUED_TTL, key=parse_duration)}


def is_transient(error: PromallocError) -> bool:
    return not isinstance(error, Refused) or error.code in _TRANSIENT_CODES


class TaskLease:
    def __init__(
        self, submission: Submission, key: str, resumes: str | None, on_news: Callable[[], None]
    ) -> None:
        self.client = client_for(submission)
        self.ttl = parse_duration(submission.request.get("ttl") or RUNNING_TTL)
        self.id: str | None = None
        self.reply: Json | None = None  # to the grant, or to the newest renewal
        self.end: Json | None = None  # the lease, once it is known to have ended
        self.problem: str | None = None
        self.is_past_limit = False
        self.stop_at: float | None = None  # once it is preempted: the end of its grace, by the wall clock
        self._resumes = resumes
        self._submission, self._key, self._on_news = submission, key, on_news
        self._renewed_at = 0.0  # by the wall clock, which goes on while this machine sleeps
        self._first_deadline = 0.0  # by the same clock; the lease expires no earlier
        self._is_done = threading.Event()
        self._is_interrupted = self._is_renewing = False

    @property
    def max_runtime(self) -> float:
        return (self.reply and self.reply["max_runtime_seconds"]) or inf

    @property
    def seconds_left(self) -> float:
        age: float = self.reply["running_seconds"] if self.reply else 0
        return max(0, self.max_runtime - age - (time.time() - self._renewed_at))

    def wait_for_grant(self, note: Callable[[str | None, str | None], None]) -> Json | Verdict:
        """Returns the active lease, or why there will be none. `note` gets the reason and the lease's id."""

        asked_at = time.time()  # before the call that will bring the grant

        def progress(lease: Json) -> None:
            nonlocal asked_at
            self.id, asked_at = lease["lease"], time.time()
            if self._is_interrupted:
                raise _Interrupted
            blocker = (lease["queue"] or {}).get("blocked_by")
            note(blocker and blocker["detail"], self.id)

        request: Json = queued_request(self._submission) | {"wait": True, "resumes": self._resumes}
        while True:
            try:
                lease = self.client.allocate(idempotency_key=self._key, progress=progress, **request)
            except _Interrupted:
                return Verdict(TaskState.QUEUED)
            except PromallocError as error:
                if not is_transient(error):
                    return self._after_refusal(error)
                note(str(error), None)
                if self._is_interrupted:
                    return Verdict(TaskState.QUEUED)
                time.sleep(_RETRY_SECONDS)
            else:
                self.id, self.reply, self._renewed_at = lease["lease"], lease, time.time()
                self._first_deadline = asked_at - lease["running_seconds"] + lease["ttl_seconds"]
                return lease

    def start_window(self) -> float | None:
        """Returns for how many seconds a part may start, or None if the lease may not last that long.

        A grant that has only just arrived needs no renewal to prove that.
        """
        left = min(self._first_deadline - time.time(), self.seconds_left)
        if time.time() > self._renewed_at + _FRESH_SECONDS or left < _MIN_UNRENEWED_SECONDS:
            left = self.ttl if self.renew() else 0
        return min(left / 2, _MAX_START_DELAY) or None

    def interrupt(self) -> None:
        """Ends the wait for a grant. Call it only once the database keeps the attempt from starting."""
        self._is_interrupted = True
        if self.id:
            with suppress(PromallocError):
                self.client.release(self.id, stopped=True, cause="cancelled")

    def keep_renewing(self, first_delay: float) -> None:
        if not self._is_renewing:
            self._is_renewing = True
            threading.Thread(target=self._keep_renewing, args=[first_delay], daemon=True).start()

    def renew(self) -> bool:
        """Renews the lease once, and returns whether it is now sure to last for one more ttl."""
        assert self.id
        try:
            self.reply, self._renewed_at = self.client.renew(self.id, f"{self.ttl:.3f}s"), time.time()
        except PromallocError as error:
            code = error.code if isinstance(error, Refused) else None
            self.is_past_limit = code == "denied"
            if code == "denied":  # it may have been preempted while the runner was away
                with suppress(PromallocError):
                    self.take_notice(self.client.get_lease(self.id))
            elif code == "not_found":
                self.end = {"state": "expired", "end_reason": None}
            elif code == "lease_ended":
                with suppress(PromallocError):
                    self.end = self.client.get_lease(self.id)
                    self.take_notice(self.end)
            self.problem = f"its lease cannot be renewed: {error}"
            return False
        self.problem = None
        self.take_notice(self.reply)
        return True

    def take_notice(self, lease: Json) -> None:
        """Notes that the lease has been told to leave, if this reply says so."""
        if lease["preempt_at"] and self.stop_at is None:
            self.stop_at = time.time() + (0 if lease["ended_at"] else lease["grace_left_seconds"])
            self._on_news()

    def release(self, verdict: Verdict, timeout: float) -> Json | None:
        """Stops the renewals, and returns the ended lease. If that takes too long, the lease just expires."""
        self._is_done.set()
        deadline = time.monotonic() + timeout
        while self.id:
            try:
                return self.client.release(self.id, verdict.is_cleaned_up, verdict.exit_code, verdict.cause)
            except PromallocError as error:
                if not is_transient(error) or time.monotonic() > deadline:
                    break
                time.sleep(_RETRY_SECONDS)
        return None

    def _keep_renewing(self, delay: float) -> None:
        while not self._is_done.wait(delay) and not self.end:
            delay = renewal_delay(self.ttl, self.seconds_left) if self.renew() else retry_delay(self.ttl)
            self._on_news()

    def _after_refusal(self, error: PromallocError) -> Verdict:
        if not (isinstance(error, Refused) and error.code in ("lease_ended", "not_found")):
            return Verdict(TaskState.FAILED, f"its request was refused: {error}")
        if self.id and not self._is_interrupted:
            with suppress(PromallocError):
                if self.client.get_lease(self.id)["state"] != "expired":
                    return Verdict(TaskState.CANCELLED, "its lease was released")
        return Verdict(TaskState.QUEUED)
