"""Carries out one attempt at a task, in a thread of its own.

    get a lease -> prepare the nodes -> store that -> start -> watch -> store the verdict -> release -> finish

The database says which steps are done, and every step is safe to repeat. So after a crash, or any error, the
attempt just runs again from the top.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import inf
from typing import NamedTuple

from promalloc.client.errors import Json, PromallocError
from promalloc.launch.granted_lease import LaunchError, parse_lease
from promalloc.launch.lease_warnings import usage_warnings
from promalloc.launch.run.parts import job_parts
from promalloc.launch.run.ssh import check_loopback
from promalloc.model.units import format_duration, printable
from promalloc.runner.folder import RunnerFolder
from promalloc.runner.logs import ONLY_PART
from promalloc.runner.store.attempts import AttemptStore
from promalloc.runner.store.records import AttemptRecord, Submission, TaskState, Verdict
from promalloc.runner.sweep import for_task
from promalloc.runner.task.lease import TaskLease
from promalloc.runner.task.node import NodeError, NodeLinks
from promalloc.runner.task.part import DetachedPart, PartState
from promalloc.runner.task.verdict import judge

log = logging.getLogger(__name__)
_MAX_CONCURRENT_LOGINS = 8  # sshd drops logins beyond 10 by default, and all may share a jump host
_RETRY_SECONDS = 1.0
_CLEAN_UP_SECONDS = 60  # enough to outlast a broken link and log in again
_MPI_POLL_SECONDS = 0.1
_NOTICE_BEFORE_LIMIT = 600.0
# How long a node may be out of reach before its part counts as lost: while the task could still succeed and
# the allocator says that the node is down too, and once the task is ending anyway.
_GIVE_UP_AFTER, _GIVE_UP_WHILE_ENDING = 3600.0, 900.0


class Surroundings(NamedTuple):
    """What all attempts of one runner share."""

    store: AttemptStore
    links: NodeLinks
    folder: RunnerFolder
    poll_interval: Callable[[], float]
    on_change: Callable[[], None]  # call it when the runner may have room for another attempt, or a notice


class TaskAttempt:
    def __init__(self, record: AttemptRecord, submission: Submission, surroundings: Surroundings) -> None:
        self.record = record
        self.wake = threading.Event()
        self.lease = TaskLease(submission, record.key, record.resumes, self.wake.set)
        self._submission, self._around, self._store = submission, surroundings, surroundings.store
        self._job = for_task(
            submission.spec, record.task, record.params, submission.is_sweep, record.restarts
        )
        self._logs = surroundings.folder.logs_of(record.job, record.task)
        self._parts: list[DetachedPart] = []
        self._is_cancelled = self._has_noticed_limit = self._may_be_starting = False
        self._noted: object = None
        self._limit_sent: float | None = None
        self._warned_of: set[tuple[object, ...]] = set()
        self._daemons_started: set[str] = set()

    def cancel(self) -> None:
        """Tells the attempt that the database has its task as cancelled."""
        if not self._is_cancelled:
            self._is_cancelled = True
            self.wake.set()
            if not (self.record.lease or self._may_be_starting):
                threading.Thread(target=self.lease.interrupt, daemon=True).start()

    def run(self) -> None:
        while True:
            try:
                return self._run()
            except Exception:
                log.exception("Task %s.%s met an error, and goes on", self.record.job, self.record.task)
                self._note("the runner met an error: `promalloc runner status` says where its log is", None)
                time.sleep(5 * _RETRY_SECONDS)

    def _run(self) -> None:
        if self.record.lease:
            self._resume(self.record.lease)
        if not self.record.verdict:
            verdict = (None if self.record.lease else self._launch()) or self._watch()
            judged = self.record._replace(verdict=verdict._replace(reason=_text(verdict.reason)))
            self._store.set_verdict(judged)
            self.record = judged
        assert self.record.verdict
        ended = self.lease.release(self.record.verdict, self._job.link_timeout)
        deadline = time.monotonic() + max(self._job.link_timeout, _CLEAN_UP_SECONDS)
        reachable = [each for each in self._parts if not each.problem]
        while (reachable := self._for_each(reachable, DetachedPart.remove)) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        self._store.finish(self.record, ended["usage_summary"] if ended and self.record.lease else None)

    def _launch(self) -> Verdict | None:
        """Gets a lease and prepares its nodes. Returns a verdict if the task is not going to start."""
        granted = self.lease.wait_for_grant(self._note)
        if isinstance(granted, Verdict):
            return granted
        self.lease.keep_renewing(granted["ttl_seconds"] / 3)
        try:
            check_loopback(parse_lease(granted), self.lease.client.urls[0])
            self._make_parts(granted)
        except LaunchError as error:
            return Verdict(TaskState.FAILED, str(error), cause="launch_failed")
        deadline, unprepared = time.monotonic() + self._job.link_timeout, self._parts
        while unprepared := self._for_each(unprepared, DetachedPart.prepare):
            self._note(unprepared[0].problem, self.lease.id)
            if self._is_cancelled or time.monotonic() > deadline:
                return Verdict(TaskState.QUEUED, unprepared[0].problem, cause="launch_failed")
            self.wake.wait(_RETRY_SECONDS)
            self.wake.clear()
        launched = self.record._replace(lease=granted, boots=[each.boot for each in self._parts])
        self._may_be_starting = True
        if not self._store.launch(launched):
            return Verdict(TaskState.QUEUED)
        self.record, self._noted = launched, None
        self._around.on_change()
        self._open_logs()
        return None

    def _resume(self, granted: Json) -> None:
        self.lease.id = granted["lease"]
        self._make_parts(granted)
        for part, boot in zip(self._parts, self.record.boots, strict=True):
            part.boot = boot
        if not self.record.verdict:
            self.lease.keep_renewing(0)
            self._open_logs()

    def _make_parts(self, granted: Json) -> None:
        lease = parse_lease(granted)
        self._parts = [
            DetachedPart(part, self._job, lease.id, number, self._around.links.to(part.member, self._job))
            for number, part in enumerate(job_parts(lease, self._job, self.record.secret))
        ]

    def _open_logs(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        for each in self._parts:
            each.copy_log_to(
                self._logs, self.record.restarts, each.part.label if self._parts[1:] else ONLY_PART
            )

    def _watch(self) -> Verdict:
        """Starts the parts and polls them, until all are over."""
        # Parts that were prepared a moment ago need no poll before they start.
        is_polled = all(each.state is PartState.PREPARED for each in self._parts)
        while True:
            self.wake.clear()
            if not is_polled:
                self._poll()
            is_polled, verdict = False, self._act()
            if verdict and all(each.is_over for each in self._parts):
                with suppress(NodeError):
                    return self._completed(verdict)
            self.wake.wait(_MPI_POLL_SECONDS if self._awaited_daemons() else self._around.poll_interval())

    def _poll(self) -> None:
        self._for_each([each for each in self._parts if not each.is_over], DetachedPart.poll)
        os.utime(self._logs)  # this tells `promalloc logs` that the copy is up to date

    def _act(self) -> Verdict | None:
        """Does what the parts' states call for. Returns the verdict once there is one."""
        members = {each["id"]: each for each in (self.lease.reply or self.record.lease or {})["members"]}
        in_lease = [each for each in self._parts if each.part.member.id in members]
        is_preempted = self.lease.stop_at is not None
        self._give_up_on_nodes(
            is_ending=bool(judge(in_lease, self._is_cancelled, self.lease.end, is_preempted))
        )
        verdict = judge(in_lease, self._is_cancelled, self.lease.end, is_preempted)
        unfinished = [each for each in self._parts if not each.is_over]
        if is_preempted and not self._is_cancelled:
            self._make_way(unfinished)
        elif verdict:
            # Services go last, so that the job can still checkpoint.
            self._stop([each for each in unfinished if not each.part.is_service] or unfinished)
        else:
            self._stop([each for each in unfinished if each not in in_lease])
            self._start(in_lease)
            with suppress(NodeError):
                self._follow_time_limit(in_lease)
                self._start_mpi_daemons()
        problems = [each.problem for each in unfinished] + [self.lease.problem]
        news = (
            "it is being cancelled"
            if self._is_cancelled
            else "it is being preempted"
            if is_preempted
            else None
        )
        self._note(next(filter(None, problems), news or self._pass_on_warnings()), None)
        return verdict

    def _pass_on_warnings(self) -> str | None:
        """Sends a notice for each new kind of warning about the lease, and returns the gravest warning."""
        warnings = usage_warnings(self.lease.reply) if self.lease.reply else {}
        for key in warnings.keys() - self._warned_of:
            self._warned_of.add(key)
            kind = f"{key[0]} {self.record.task}" if key[0] == "reclaim" else str(key[0])
            self._store.notify(
                self.record,
                kind,
                f"has a warning for task {self.record.task}. {warnings[key].removesuffix('.')}",
            )
            self._around.on_change()
        return next(reversed(warnings.values()), None)

    def _start(self, parts: Sequence[DetachedPart]) -> None:
        prepared = [each for each in parts if each.state is PartState.PREPARED]
        if not prepared or any(each.problem for each in parts):
            return
        # The lease is checked after each node has given its time, so it outlasts the latest start.
        lease = self.lease
        if (within := lease.start_window()) is None:
            self._stop(prepared if lease.is_past_limit else [])
            return
        self._for_each(prepared, lambda each: each.start(within, lease.max_runtime, lease.seconds_left))
        if len(prepared) == len(parts):
            self._limit_sent = lease.max_runtime

    def _stop(self, parts: Sequence[DetachedPart]) -> None:
        reachable = [each for each in parts if not each.problem]
        self._for_each(reachable, DetachedPart.stop)
        if any(each.state is PartState.PREPARED and not each.problem for each in reachable):
            self.wake.set()  # no wrapper will report that it has ended

    def _make_way(self, unfinished: Sequence[DetachedPart]) -> None:
        """Gives the running parts the job's signal and the rest of its grace. Services are stopped last."""
        left = max(0, (self.lease.stop_at or 0) - time.time())
        running = [each for each in unfinished if each.state is PartState.RUNNING and not each.problem]
        self._for_each([each for each in running if each.part.gets_signals], lambda each: each.preempt(left))
        is_done = all(each.part.is_service for each in unfinished)
        self._stop([each for each in unfinished if is_done or each.state is PartState.PREPARED])

    def _follow_time_limit(self, parts: Sequence[DetachedPart]) -> None:
        """Passes a raised limit on to the wrappers, and tells the user when the limit is near."""
        max_runtime, left = self.lease.max_runtime, self.lease.seconds_left
        if max_runtime == inf or any(each.state in (PartState.UNKNOWN, PartState.PREPARED) for each in parts):
            return
        assert self.record.lease
        if max_runtime != (self._limit_sent or self.record.lease["max_runtime_seconds"]):
            for each in parts:
                each.set_time_limit(max_runtime, left)
            self._limit_sent = max_runtime
        if not self._has_noticed_limit and left <= min(_NOTICE_BEFORE_LIMIT, max_runtime / 4):
            self._has_noticed_limit = True
            more = f"For more time: promalloc renew {self.lease.id} --max-runtime TIME"
            near = f"is near its time limit: task {self.record.task} has {format_duration(round(left))} left"
            self._store.notify(self.record, "near_limit", f"{near}. {more}")
            self._around.on_change()

    def _awaited_daemons(self) -> list[DetachedPart]:
        if self._parts[0].is_over:
            return []
        return [
            each
            for each in self._parts
            if each.part.starts_mpi_daemon and each.name not in self._daemons_started
        ]

    def _start_mpi_daemons(self) -> None:
        """Passes each command that mpirun would have run by ssh to the part on that node."""
        waiting = [each for each in self._awaited_daemons() if each.state is PartState.RUNNING]
        launches = self._parts[0].mpi_launches() if waiting and "reports" in self._parts[0].files else {}
        for each in waiting:
            if command := launches.get(each.part.member.address.lower()):
                each.send_input(command)
                self._daemons_started.add(each.name)

    def _give_up_on_nodes(self, is_ending: bool) -> None:
        """Takes no reboot on the allocator's word, since setting a node's clock can look like one."""
        for each in self._parts:
            if each.is_over or not each.problem:
                continue
            silence = time.monotonic() - each.reached_at
            limit = _GIVE_UP_WHILE_ENDING if is_ending else _GIVE_UP_AFTER
            if silence > limit and (is_ending or self._is_down(each.part.member.node)):
                each.state, each.is_cleaned_up = PartState.UNREACHABLE, False

    def _is_down(self, node: str) -> bool:
        with suppress(PromallocError):
            return self.lease.client.get_node(node)["state"] in ("down", "stale", "lost")
        return False

    def _completed(self, verdict: Verdict) -> Verdict:
        first = self._parts[0]
        if any("log_has_gaps" in each.files for each in self._parts):
            gaps = "its log has gaps, because the node's disk was full"
            verdict = verdict._replace(reason=f"{verdict.reason}; {gaps}" if verdict.reason else gaps)
        return verdict._replace(
            is_cleaned_up=all(each.is_cleaned_up for each in self._parts),
            result=first.result() if first.state is PartState.ENDED else None,
        )

    def _note(self, reason: str | None, lease: str | None) -> None:
        if (reason, lease) != (self._noted or (None, None)):
            with suppress(PromallocError):  # a note is not worth a queued lease
                self._store.note(self.record, _text(reason), lease)
                self._noted = reason, lease

    def _for_each(
        self, parts: Sequence[DetachedPart], action: Callable[[DetachedPart], None]
    ) -> list[DetachedPart]:
        """Does this for the parts, several at a time, and returns those whose node could not be reached."""

        def fails(part: DetachedPart) -> bool:
            try:
                action(part)
            except NodeError as error:
                part.problem = str(error)
                return True
            return False

        if len(parts) <= 1:
            return list(filter(fails, parts))
        with ThreadPoolExecutor(_MAX_CONCURRENT_LOGINS) as pool:
            return [part for part, failed in zip(parts, pool.map(fails, parts), strict=True) if failed]


def _text(reason: str | None) -> str | None:
    return reason and printable(reason)
