"""Decides whether a task has succeeded, failed or must run again, from the states of its processes.

It keeps no state of its own, so a restarted runner comes to the same verdict.
"""

import signal
from collections.abc import Sequence

from promalloc.client.errors import Json
from promalloc.runner.store.records import TaskState, Verdict
from promalloc.runner.task.part import DetachedPart, PartState

_LOSSES = {
    PartState.REBOOTED: "{} has rebooted",
    PartState.VANISHED: "its wrapper on {} was killed",
    PartState.MISSING: "its folder on {} was deleted",
    PartState.UNREACHABLE: "{} has been out of reach for too long, and may still be running it",
}
_PREEMPTED = Verdict(TaskState.QUEUED, "it was preempted, and will run again", was_preempted=True)
_NOT_STARTED = (PartState.PREPARED, PartState.ABANDONED)


def judge(
    parts: Sequence[DetachedPart], is_cancelled: bool, ended_lease: Json | None, is_preempted: bool
) -> Verdict | None:
    """Returns the attempt's verdict, or None if it should go on. Some parts may still have to be stopped."""
    awaited = [each for each in parts if not each.part.is_service]
    if awaited and all(each.cause == "exited" and each.exit_code == 0 for each in awaited):
        return Verdict(TaskState.SUCCEEDED, exit_code=0)
    for each in parts:
        if each.cause == "time_limit":
            return Verdict(TaskState.FAILED, "it reached its max_runtime", each.exit_code, "time_limit")
    for each in parts:
        if each.state in _LOSSES:
            return Verdict(TaskState.LOST, _LOSSES[each.state].format(each), cause="node_lost")
    # A job may exit with any code once it has saved its state, so it is run again whatever that was.
    if any(each.cause == "preempted" for each in parts) and not is_cancelled:
        return _PREEMPTED
    for each in parts:
        if each.cause == "exited" and each.exit_code:
            return Verdict(TaskState.FAILED, _failure(each, is_alone=len(parts) == 1), each.exit_code)
    if is_cancelled:
        return Verdict(TaskState.CANCELLED, cause="cancelled")
    if is_preempted:
        return _PREEMPTED
    return _after_lease(parts, ended_lease) if ended_lease else _if_interrupted(parts, awaited)


def _failure(part: DetachedPart, is_alone: bool) -> str:
    who = "it" if is_alone else f"[{part.part.label}] on {part}"
    if part.exit_code == 128 + signal.SIGKILL:
        return f"{who} was killed by SIGKILL, which usually means that the node ran out of memory"
    return f"{who} exited with {part.exit_code}"


def _after_lease(parts: Sequence[DetachedPart], lease: Json) -> Verdict | None:
    if lease["state"] != "expired":
        return Verdict(TaskState.CANCELLED, "its lease was released")
    if all(each.state in _NOT_STARTED for each in parts):
        return Verdict(TaskState.QUEUED)
    if lease["end_reason"]:
        return Verdict(TaskState.FAILED, f"its lease has ended: {lease['end_reason']}")
    if any(each.state in _NOT_STARTED or each.cause == "stopped" for each in parts):
        return Verdict(TaskState.LOST, "its lease expired before all of its workers had started")
    # The lease expired while the runner was away, and no exporter saw the job. Ending it would lose its work.
    return None


def _if_interrupted(parts: Sequence[DetachedPart], awaited: Sequence[DetachedPart]) -> Verdict | None:
    """Judges parts that an earlier runner stopped, for a reason that can no longer be seen."""
    if all(each.state is PartState.ABANDONED for each in parts):
        return Verdict(TaskState.QUEUED)
    if all(each.is_over for each in awaited) or any(each.state is PartState.ABANDONED for each in parts):
        return Verdict(TaskState.CANCELLED, "it was stopped", cause="cancelled")
    return None
