"""Chooses which tasks to try next, and stores each step of an attempt, so that a new runner can go on."""

import json
import secrets
import sqlite3
import time
from collections import Counter

from promalloc.client.errors import Json
from promalloc.launch.run.parts import new_secret
from promalloc.runner.store.database import JobDatabase
from promalloc.runner.store.jobs import add_notice, end_job_if_done
from promalloc.runner.store.records import AttemptRecord, TaskState, Verdict

QUEUE_WINDOW = 8  # tasks of one shape that may be in the allocator's queue at once
MAX_ATTEMPTS = 2000  # under way at once; each takes two threads
MAX_FAILED_LOGINS = 3
_NEXT_TASK = (
    "SELECT number, runs, params, resumes FROM tasks INDEXED BY tasks_by_state"
    " WHERE job = ? AND state = 'queued' AND attempt IS NULL ORDER BY number LIMIT 1"
)
_THIS_TASK = "job = :job AND number = :task AND attempt = :key"


class AttemptStore:
    def __init__(self, database: JobDatabase) -> None:
        self._database = database

    def under_way(self) -> list[AttemptRecord]:
        rows = self._database.rows(
            "SELECT attempts.*, params, resumes FROM attempts"
            " JOIN tasks ON tasks.job = attempts.job AND number = task"
        )
        return [_record(row) for row in rows]

    def cancelled(self) -> list[str]:
        """Returns the keys of the attempts whose task has been cancelled."""
        query = "SELECT key FROM attempts CROSS JOIN tasks ON tasks.job = attempts.job AND number = task"
        return [row[0] for row in self._database.rows(f"{query} WHERE is_cancelled")]

    def begin_attempts(self) -> list[AttemptRecord]:
        """Begins an attempt for each task that has room. The job with the fewest under way goes first."""
        begun: list[AttemptRecord] = []
        with self._database.transaction() as db:
            jobs = db.execute("SELECT id, shape, max_running FROM jobs WHERE ended_at IS NULL").fetchall()
            shape_of = {job["id"]: job["shape"] for job in jobs}
            by_job, queued = Counter[int](), Counter[str]()
            for job, is_queued in db.execute("SELECT job, lease IS NULL FROM attempts"):
                by_job[job] += 1
                queued[shape_of[job]] += is_queued
            while jobs and by_job.total() < MAX_ATTEMPTS:
                jobs.sort(key=lambda job: (by_job[job["id"]], job["id"]), reverse=True)
                while jobs:
                    job, shape, max_running = jobs[-1]
                    has_room = queued[shape] < QUEUE_WINDOW and by_job[job] < (max_running or MAX_ATTEMPTS)
                    if has_room and (task := db.execute(_NEXT_TASK, [job]).fetchone()):
                        begun.append(_begin(db, job, task))
                        by_job[job] += 1
                        queued[shape] += 1
                        break
                    jobs.pop()
        return begun

    def note(self, attempt: AttemptRecord, reason: str | None, lease: str | None = None) -> None:
        """Stores what the task is waiting for, or what is wrong with it, for `promalloc jobs`."""
        with self._database.transaction() as db:
            _update_task(db, attempt, reason=reason, **({"lease": lease} if lease else {}))

    def notify(self, attempt: AttemptRecord, kind: str, text: str) -> None:
        with self._database.transaction() as db:
            add_notice(db, attempt.job, kind, text)

    def launch(self, attempt: AttemptRecord) -> bool:
        """Stores the attempt's lease, and marks its task as running. Returns whether it may start."""
        assert attempt.lease
        nodes = list(dict.fromkeys(member["node"] for member in attempt.lease["members"]))
        with self._database.transaction() as db:
            if not db.execute(
                f"SELECT 1 FROM tasks WHERE {_THIS_TASK} AND NOT is_cancelled", _ids(attempt)
            ).fetchone():
                return False
            stored = json.dumps(attempt.lease), json.dumps(attempt.boots), attempt.key
            db.execute("UPDATE attempts SET lease = ?, boots = ? WHERE key = ?", stored)
            started = {"lease": attempt.lease["lease"], "nodes": json.dumps(nodes), "started_at": time.time()}
            _update_task(db, attempt, state="running", runs=attempt.restarts + 1, reason=None, **started)
            add_notice(db, attempt.job, "started", f"has started on {nodes[0]}")
        return True

    def set_verdict(self, attempt: AttemptRecord) -> None:
        self._database.rows(
            "UPDATE attempts SET verdict = ? WHERE key = ?", json.dumps(attempt.verdict), attempt.key
        )

    def finish(self, attempt: AttemptRecord, usage_summary: Json | None) -> None:
        """Applies the attempt's verdict to its task, which either ends or is queued again."""
        assert attempt.verdict
        with self._database.transaction() as db:
            db.execute("DELETE FROM attempts WHERE key = ?", [attempt.key])
            query = f"SELECT tasks.*, retries FROM tasks JOIN jobs ON id = job WHERE {_THIS_TASK}"
            if (task := db.execute(query, _ids(attempt)).fetchone()) is None:
                return
            changes = _after(task, attempt, attempt.verdict)
            _update_task(db, attempt, attempt=None, usage_summary=json.dumps(usage_summary), **changes)
            end_job_if_done(db, attempt.job)
            [goes_on] = db.execute("SELECT ended_at IS NULL FROM jobs WHERE id = ?", [attempt.job]).fetchone()
            if goes_on and changes["state"] in (TaskState.FAILED, TaskState.LOST):
                text = f"goes on, but its task {attempt.task} did not succeed: {changes['reason']}"
                add_notice(db, attempt.job, "failed", text)

    def drop_queued(self) -> set[str]:
        """Ends the attempts that have started nothing, and returns their keys. Their tasks stay queued."""
        with self._database.transaction() as db:
            rows = db.execute("SELECT job, task, key FROM attempts WHERE lease IS NULL AND verdict IS NULL")
            dropped, reset = [dict(row) for row in rows], "attempt = NULL, lease = NULL, reason = NULL"
            state = "state = CASE WHEN is_cancelled THEN 'cancelled' ELSE state END"
            db.executemany(f"UPDATE tasks SET {reset}, {state} WHERE {_THIS_TASK}", dropped)
            db.executemany("DELETE FROM attempts WHERE key = :key", dropped)
            for job in {each["job"] for each in dropped}:
                end_job_if_done(db, job)
        return {each["key"] for each in dropped}


def _after(task: sqlite3.Row, attempt: AttemptRecord, verdict: Verdict) -> Json:
    """Returns the task's new columns after this verdict."""
    changes: Json = {name: getattr(verdict, name) for name in ("state", "reason", "exit_code", "result")}
    has_retries = task["retries_used"] < task["retries"] and not task["is_cancelled"]
    may_run_again = has_retries and attempt.lease and verdict.is_cleaned_up
    if verdict.state is TaskState.QUEUED and not verdict.is_cleaned_up:
        changes |= {"state": TaskState.LOST, "reason": "some of its processes may still be running"}
    elif verdict.was_preempted and attempt.lease:
        changes["resumes"] = attempt.lease["lease"]
    elif verdict.state is TaskState.QUEUED:
        failed_logins = task["failed_logins"] + (verdict.cause == "launch_failed")
        changes |= {"runs": attempt.restarts, "failed_logins": failed_logins, "lease": None}
        if failed_logins >= MAX_FAILED_LOGINS:
            changes["state"] = TaskState.FAILED
    elif verdict.state in (TaskState.FAILED, TaskState.LOST) and may_run_again:
        reason = f"it will be tried again, since {verdict.reason}"
        changes |= {"state": TaskState.QUEUED, "retries_used": task["retries_used"] + 1, "reason": reason}
    if changes["state"] is TaskState.QUEUED and task["is_cancelled"]:
        changes |= {"state": TaskState.CANCELLED, "reason": None}
    return changes | {"ended_at": None if changes["state"] is TaskState.QUEUED else time.time()}


def _begin(db: sqlite3.Connection, job: int, task: sqlite3.Row) -> AttemptRecord:
    number, runs, params, resumes = task
    attempt = AttemptRecord(
        secrets.token_hex(16), new_secret(), job, number, json.loads(params), runs, resumes=resumes
    )
    db.execute(
        "INSERT INTO attempts (key, secret, job, task, restarts) VALUES (?, ?, ?, ?, ?)",
        [attempt.key, attempt.secret, job, number, runs],
    )
    db.execute("UPDATE tasks SET attempt = :key WHERE job = :job AND number = :task", _ids(attempt))
    return attempt


def _update_task(db: sqlite3.Connection, of: AttemptRecord, /, **columns: object) -> None:
    assignments = ", ".join(f"{name} = :{name}" for name in columns)
    db.execute(f"UPDATE tasks SET {assignments} WHERE {_THIS_TASK}", columns | _ids(of))


def _ids(attempt: AttemptRecord) -> Json:
    return {"job": attempt.job, "task": attempt.task, "key": attempt.key}


def _record(row: sqlite3.Row) -> AttemptRecord:
    params, lease, boots, verdict = (
        json.loads(row[name] or "null") for name in ("params", "lease", "boots", "verdict")
    )
    verdict = verdict and Verdict(TaskState(verdict[0]), *verdict[1:])
    return AttemptRecord(
        row["key"],
        row["secret"],
        row["job"],
        row["task"],
        params,
        row["restarts"],
        lease,
        boots or (),
        verdict,
        row["resumes"],
    )
