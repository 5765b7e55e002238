"""Prints submitted jobs and their tasks for people."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean

from promalloc.cli.output import abbreviated, from_now, say, table
from promalloc.cli.usage_summary import show_usage_summary
from promalloc.client.errors import Json
from promalloc.model.units import counted, format_size, rough_duration

_MAX_ROWS = 40
_MAX_NAME_LENGTH, _MAX_NOTE_LENGTH = 20, 28
# If not all tasks are shown, these come first.
_INTEREST = ("failed", "lost", "running", "queued", "succeeded", "waiting", "cancelled")


def show_jobs(jobs: Sequence[Json], show_all: bool) -> None:
    if not jobs:
        say("No jobs. `promalloc submit` makes one.")
        return
    newest = {job["id"] for job in jobs[-_MAX_ROWS:]}
    shown = [job for job in jobs if show_all or job["id"] in newest or not job["ended_at"]]
    table(("ID", "JOB", "STATE", "DONE", "AGE", "NOTE"), map(_job_row, shown), optional=("AGE",))
    if len(shown) < len(jobs):
        say(f"--all adds {counted(len(jobs) - len(shown), 'older job')}.", err=True)


def show_job(job: Json, show_all: bool) -> None:
    """Prints a job with its request, its tasks, and what they used."""
    tasks, name = job["task_list"], f" ({job['job']})" if job["job"] else ""
    say(f"Job {job['id']}{name} is {job['state']}: {_counts(job['tasks'])}.", "bold")
    say(f"Command: {shlex.join(job['command'])}")
    asked = (f"{field}={value}" for field, value in job["request"].items() if field != "job")
    say(f"Asked for: {', '.join(asked) or 'nothing in particular'}")
    say(f"Submitted {from_now(job['submitted_at'])}.")
    if job["failed_notices"]:
        say(f"{counted(job['failed_notices'], 'notice')} could not be sent: check --notify.", "yellow")
    shown = sorted(tasks, key=lambda task: _INTEREST.index(task["state"]))[: None if show_all else _MAX_ROWS]
    shown.sort(key=lambda task: task["task"])
    say()
    headings = ("TASK", "STATE", "EXIT", "TIME", "NODE", "RAM", "VRAM", "LOAD", "PARAMETERS")
    last = None if any(task["params"] for task in shown) else -1
    rows = (_task_row(task)[:last] for task in shown)
    table(headings[:last], rows, optional=("NODE", "RAM", "VRAM", "LOAD"))
    if len(shown) < len(tasks):
        say(f"--all adds {counted(len(tasks) - len(shown), 'task')}.")
    say()
    _show_reasons(job, shown)
    if len(tasks) == 1 and tasks[0]["lease"]:
        restarts = f", after {counted(tasks[0]['restarts'], 'restart')}" if tasks[0]["restarts"] else ""
        say(f"Lease: {tasks[0]['lease']}{restarts}")
    # A task that failed early says little about what the job needs.
    ended = [task for task in tasks if task["state"] == "succeeded"] or tasks
    show_usage_summary(_highest([task["usage_summary"] for task in ended if task["usage_summary"]]), True)


def describe_end(ended: Json) -> str:
    """Says how a job or a task ended, in words that follow its id."""
    state = {"lost": "was lost", "cancelled": "was cancelled"}.get(ended["state"], ended["state"])
    if sum(ended.get("tasks", {}).values()) > 1:
        return f"{state}: {_counts(ended['tasks'])}."
    return f"{state}: {ended['reason'].rstrip('.')}." if ended["reason"] else f"{state}."


def _show_reasons(job: Json, tasks: Sequence[Json]) -> None:
    if job["state"] == "waiting":
        say(f"It starts {job['reason']}.")
    by_reason: dict[str, list[str]] = {}
    for task in tasks:
        if task["reason"]:
            by_reason.setdefault(task["reason"], []).append(str(task["task"]))
    for reason, numbers in by_reason.items():
        say(f"Task {abbreviated(numbers)}: {reason}")


def _job_row(job: Json) -> tuple[object, ...]:
    counts, total = job["tasks"], sum(job["tasks"].values())
    others = {state: count for state, count in counts.items() if state in ("running", "failed", "lost")}
    return (
        job["id"],
        _cut(job["job"] or shlex.join(job["command"]), _MAX_NAME_LENGTH),
        job["state"],
        f"{counts['succeeded']}/{total}",
        _duration(job["submitted_at"], None),
        _cut((total > 1 and _counts(others)) or job["reason"] or "", _MAX_NOTE_LENGTH),
    )


def _task_row(task: Json) -> tuple[object, ...]:
    use = task["usage_summary"] or {}
    peaks, load = (use.get("peak_memory_bytes"), use.get("peak_vram_bytes")), use.get("mean_gpu_utilization")
    has_run = task["started_at"] and task["state"] not in ("queued", "waiting")
    others = f" +{len(task['nodes']) - 1}" if task["nodes"][1:] else ""
    return (
        task["task"],
        task["state"],
        task["exit_code"],
        _duration(task["started_at"], task["ended_at"]) if has_run else None,
        task["nodes"][0] + others if has_run else None,
        *(None if peak is None else format_size(peak) for peak in peaks),
        None if load is None else f"{load:.0%}",
        " ".join(f"{name}={shlex.quote(value)}" for name, value in task["params"].items()),
    )


def _highest(summaries: Sequence[Json]) -> Json | None:
    """Returns one summary for several tasks, with the highest of each size and the mean load."""
    if not summaries:
        return None
    known = {name: [each[name] for each in summaries if each[name] is not None] for name in summaries[0]}
    return {
        name: (fmean if name == "mean_gpu_utilization" else max)(values) if values else None
        for name, values in known.items()
    }


def _counts(by_state: Json) -> str:
    return ", ".join(f"{count} {state}" for state, count in by_state.items() if count)


def _duration(start: str, end: str | None) -> str:
    """Formats the time between two timestamps, or since the first, in at most two units."""
    until = datetime.fromisoformat(end) if end else datetime.now(UTC)
    return rough_duration((until - datetime.fromisoformat(start)).total_seconds())


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
