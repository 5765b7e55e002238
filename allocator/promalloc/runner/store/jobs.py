"""Stores jobs, and changes them as their user asks. It also ends a job once its last task has ended."""

import json
import sqlite3
import time
from collections.abc import Sequence

from promalloc.client.errors import Json, PromallocError
from promalloc.model.units import counted
from promalloc.runner.store.database import JobDatabase
from promalloc.runner.store.records import AllocatorAccess, Submission, TaskState
from promalloc.runner.sweep import Sweep

_UNFINISHED = "state IN ('waiting', 'queued', 'running')"
_UNSUCCESSFUL = "state IN ('failed', 'cancelled', 'lost')"
# A job is in the first of these states that any of its tasks is in.
_PRECEDENCE = ("running", "queued", "waiting", "failed", "lost", "cancelled", "succeeded")
_JOB_COLUMNS = "id, name, command, request, submitted_at, ended_at"
_PRUNED_AT_ONCE = 20
_WHICH = "job = :job AND (:task IS NULL OR number = :task)"
_RESET = (
    "UPDATE tasks SET state = :state, is_cancelled = 0, retries_used = 0, failed_logins = 0,"
    " ended_at = NULL, exit_code = NULL, reason = NULL, result = NULL, resumes = NULL"
)


class NoSuchJob(PromallocError):
    """The job, or the task, is not in this machine's job database."""


class JobStore:
    def __init__(self, database: JobDatabase) -> None:
        self._database = database

    def add(self, submission: Submission, sweep: Sweep, after: Sequence[int]) -> int:
        """Stores a job with all its tasks, and returns its id."""
        request = submission.request
        row = (
            request.get("job"),
            json.dumps(submission.spec.command),
            json.dumps(request),
            json.dumps([submission.access.url, request | {"job": None}], sort_keys=True),
            *(submission.max_running, submission.retries, bool(submission.notify), time.time()),
            json.dumps(submission.as_json()),
        )
        with self._database.transaction() as db:
            parents = _unfinished(db, after)
            job = db.execute("INSERT INTO jobs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, NULL, ?)", row).lastrowid
            db.executemany("INSERT INTO dependencies VALUES (?, ?)", [(job, each) for each in parents])
            state = TaskState.WAITING if parents else TaskState.QUEUED
            tasks = ((job, number, state, json.dumps(params)) for number, params in sweep.tasks())
            db.executemany("INSERT INTO tasks (job, number, state, params) VALUES (?, ?, ?, ?)", tasks)
        assert job
        return job

    def cancel(self, job: int, task: int | None) -> int:
        """Cancels a job's unfinished tasks, or one, and returns how many. The runner ends those under way."""
        which = f"{_WHICH} AND {_UNFINISHED}"
        values = {"job": job, "task": task, "now": time.time()}
        with self._database.transaction() as db:
            _check_exists(db, job, task)
            count = db.execute(f"UPDATE tasks SET is_cancelled = 1 WHERE {which}", values).rowcount
            ended = "state = 'cancelled', ended_at = :now, reason = NULL"
            db.execute(f"UPDATE tasks SET {ended} WHERE {which} AND attempt IS NULL", values)
            end_job_if_done(db, job)
        return count

    def retry(self, job: int, task: int | None, access: AllocatorAccess) -> int:
        """Queues the tasks that ended without success again, and returns how many.

        The jobs that were cancelled because this one did not succeed wait for it again.
        """
        which = {"job": job, "task": task}
        with self._database.transaction() as db:
            _check_exists(db, job, task)
            if db.execute(
                f"SELECT 1 FROM tasks WHERE {_WHICH} AND {_UNFINISHED} AND is_cancelled", which
            ).fetchone():
                raise PromallocError(f"Job {job} is still being cancelled: run `promalloc wait {job}` first.")
            state = "waiting" if _unfinished(db, _parents(db, job)) else "queued"
            count = db.execute(
                f"{_RESET} WHERE {_WHICH} AND {_UNSUCCESSFUL}", which | {"state": state}
            ).rowcount
            reopened = [job] if count else []
            while reopened:
                _reopen(db, parent := reopened.pop(), access)
                reopened += _revive_children(db, parent)
        return count

    def submission(self, job: int) -> Submission:
        with self._database.transaction("DEFERRED") as db:
            return _submission(db, job)

    def has_work(self) -> bool:
        query = (
            "SELECT 1 FROM jobs WHERE ended_at IS NULL UNION ALL SELECT 1 FROM notices WHERE is_sent IS NULL"
        )
        return bool(self._database.rows(f"{query} LIMIT 1"))

    def has_ended(self, job: int, task: int | None) -> bool:
        with self._database.transaction("DEFERRED") as db:
            _check_exists(db, job, task)
            if task is None:
                return not _has_task(db, job, _UNFINISHED)
            return not db.execute(
                f"SELECT 1 FROM tasks WHERE job = ? AND number = ? AND {_UNFINISHED}", [job, task]
            ).fetchone()

    def jobs(self, job: int | None = None, task: int | None = None) -> list[Json]:
        """Describes every job, or one job, oldest first. `task` only has to exist."""
        with self._database.transaction("DEFERRED") as db:
            if job is not None:
                _check_exists(db, job, task)
            which = ("WHERE id = ?", [job]) if job is not None else ("ORDER BY id", [])
            rows = db.execute(f"SELECT {_JOB_COLUMNS} FROM jobs {which[0]}", which[1]).fetchall()
            return [_job_view(db, row) for row in rows]

    def tasks(self, job: int, task: int | None = None) -> list[Json]:
        which = ("AND number = ?", [task]) if task is not None else ("ORDER BY number", [])
        rows = self._database.rows(f"SELECT * FROM tasks WHERE job = ? {which[0]}", job, *which[1])
        return [_task_view(row) for row in rows]

    def ended_before(self, moment: float) -> list[int]:
        query = "SELECT id FROM jobs WHERE ended_at < ? ORDER BY id LIMIT ?"
        return [row[0] for row in self._database.rows(query, moment, _PRUNED_AT_ONCE)]

    def remove(self, job: int, ended_before: float) -> bool:
        """Deletes a job unless it has just been retried, and returns whether it did."""
        with self._database.transaction() as db:
            return bool(
                db.execute("DELETE FROM jobs WHERE id = ? AND ended_at < ?", [job, ended_before]).rowcount
            )


def end_job_if_done(db: sqlite3.Connection, first: int) -> None:
    """Ends a job whose tasks have all ended. The jobs that wait for it then start, or are cancelled."""
    jobs, now = [first], time.time()
    while jobs:
        job = jobs.pop()
        if _has_task(db, job, _UNFINISHED):
            continue
        if not db.execute(
            "UPDATE jobs SET ended_at = ? WHERE id = ? AND ended_at IS NULL", [now, job]
        ).rowcount:
            continue
        counts = _counts(db, job)
        add_notice(db, job, "ended", _ending(db, job, counts))
        children = [row[0] for row in db.execute("SELECT job FROM dependencies WHERE parent = ?", [job])]
        if _state(counts) == TaskState.SUCCEEDED:
            db.execute("DELETE FROM dependencies WHERE parent = ?", [job])
            db.executemany(
                "UPDATE tasks SET state = 'queued' WHERE job = :child AND state = 'waiting'"
                " AND NOT EXISTS (SELECT 1 FROM dependencies WHERE job = :child)",
                [{"child": each} for each in children],
            )
            continue
        db.executemany(
            "UPDATE tasks SET state = 'cancelled', ended_at = ?, reason = ?"
            " WHERE job = ? AND state = 'waiting'",
            [(now, f"job {job}, which it waited for, did not succeed", each) for each in children],
        )
        jobs += children


def _reopen(db: sqlite3.Connection, job: int, access: AllocatorAccess) -> None:
    stored = _submission(db, job)
    if set(access.url) & set(stored.access.url):  # the token may have been replaced since
        stored = stored._replace(access=access)
    db.execute(
        "UPDATE jobs SET ended_at = NULL, submission = ? WHERE id = ?", [json.dumps(stored.as_json()), job]
    )
    db.execute("DELETE FROM notices WHERE job = ? AND is_sent IS NOT NULL", [job])


def _revive_children(db: sqlite3.Connection, parent: int) -> list[int]:
    """Lets the jobs that were cancelled for want of a parent wait again, unless another parent has failed."""
    revived = []
    for [child] in db.execute("SELECT job FROM dependencies WHERE parent = ?", [parent]).fetchall():
        if all(_has_task(db, each, _UNFINISHED) for each in _parents(db, child)):
            update = f"{_RESET} WHERE job = :job AND state = 'cancelled' AND NOT is_cancelled"
            revived += [child] if db.execute(update, {"job": child, "state": "waiting"}).rowcount else []
    return revived


def _parents(db: sqlite3.Connection, job: int) -> list[int]:
    return [row[0] for row in db.execute("SELECT parent FROM dependencies WHERE job = ?", [job])]


def add_notice(db: sqlite3.Connection, job: int, kind: str, text: str) -> None:
    """Stores a notice for a job that has --notify, unless the job has had one of this kind."""
    query = "INSERT OR IGNORE INTO notices SELECT id, ?, ?, NULL FROM jobs WHERE id = ? AND notifies"
    db.execute(query, [kind, text, job])


def _ending(db: sqlite3.Connection, job: int, counts: dict[str, int]) -> str:
    state = {"lost": "was lost", "cancelled": "was cancelled"}.get(_state(counts), _state(counts))
    if (total := sum(counts.values())) > 1:
        by_state = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        return f"{state}. Of {counted(total, 'task')}: {by_state}"
    reason = db.execute("SELECT reason FROM tasks WHERE job = ?", [job]).fetchone()[0]
    return f"{state}: {reason}" if reason else state


def _unfinished(db: sqlite3.Connection, parents: Sequence[int]) -> list[int]:
    """Returns the parents that have not ended. Raises PromallocError if one has ended without success."""
    for parent in parents:
        _check_exists(db, parent, None)
        if not _has_task(db, parent, _UNFINISHED) and _has_task(db, parent, _UNSUCCESSFUL):
            raise PromallocError(
                f"Job {parent} did not succeed, so nothing after it would run: retry it first."
            )
    return [parent for parent in dict.fromkeys(parents) if _has_task(db, parent, _UNFINISHED)]


def _has_task(db: sqlite3.Connection, job: int, condition: str) -> bool:
    query = f"SELECT 1 FROM tasks INDEXED BY tasks_by_state WHERE job = ? AND {condition} LIMIT 1"
    return bool(db.execute(query, [job]).fetchone())


def _check_exists(db: sqlite3.Connection, job: int, task: int | None) -> None:
    if not db.execute("SELECT 1 FROM jobs WHERE id = ?", [job]).fetchone():
        raise NoSuchJob(f"There is no job {job}: see `promalloc jobs`.")
    query = "SELECT 1 FROM tasks WHERE job = ? AND number = ?"
    if task is not None and not db.execute(query, [job, task]).fetchone():
        raise PromallocError(f"Job {job} has no task {task}: see `promalloc jobs {job}`.")


def _submission(db: sqlite3.Connection, job: int) -> Submission:
    return Submission.from_json(
        json.loads(db.execute("SELECT submission FROM jobs WHERE id = ?", [job]).fetchone()[0])
    )


def _counts(db: sqlite3.Connection, job: int) -> dict[str, int]:
    found = db.execute("SELECT state, count(*) FROM tasks WHERE job = ? GROUP BY state", [job])
    return dict.fromkeys(map(str, TaskState), 0) | dict(found.fetchall())


def _state(counts: dict[str, int]) -> str:
    return next(state for state in _PRECEDENCE if counts[state])


def _job_view(db: sqlite3.Connection, row: sqlite3.Row) -> Json:
    job = row["id"]
    state = _state(counts := _counts(db, job))
    after = _parents(db, job)
    reason = db.execute(
        "SELECT reason FROM tasks INDEXED BY tasks_by_state"
        " WHERE job = ? AND state = ? AND reason IS NOT NULL LIMIT 1",
        [job, state],
    ).fetchone()
    unsent = db.execute("SELECT count(*) FROM notices WHERE job = ? AND is_sent = 0", [job]).fetchone()[0]
    return {
        "id": job,
        "job": row["name"],
        "state": state,
        "tasks": counts,
        "reason": f"after job {', '.join(map(str, after))}" if state == "waiting" else reason and reason[0],
        "command": json.loads(row["command"]),
        "request": json.loads(row["request"]),
        "submitted_at": _timestamp(row["submitted_at"]),
        "ended_at": _timestamp(row["ended_at"]),
        "failed_notices": unsent,
    }


def _task_view(row: sqlite3.Row) -> Json:
    return {
        "task": row["number"],
        "state": row["state"],
        "params": json.loads(row["params"]),
        "restarts": max(0, row["runs"] - 1),
        **{name: row[name] for name in ("lease", "exit_code", "reason", "result")},
        "nodes": json.loads(row["nodes"] or "[]"),
        "started_at": _timestamp(row["started_at"]),
        "ended_at": _timestamp(row["ended_at"]),
        "usage_summary": json.loads(row["usage_summary"] or "null"),
    }


def _timestamp(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
