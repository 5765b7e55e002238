"""Carries out the job commands on this machine. Arguments and results are JSON, which ssh can carry."""

import base64
import hashlib
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from promalloc.client.errors import Json, PromallocError
from promalloc.client.settings import setting
from promalloc.launch.run.spec import JobSpec
from promalloc.launch.run.variables import local_login_variables
from promalloc.model.units import parse_duration
from promalloc.runner.folder import RunnerFolder
from promalloc.runner.logs import read_chunks
from promalloc.runner.store.database import JobDatabase
from promalloc.runner.store.jobs import JobStore, NoSuchJob
from promalloc.runner.store.records import AllocatorAccess, Submission
from promalloc.runner.sweep import Sweep

_DEFAULT_KEEP_JOBS = "30d"
_LOGIN_VARIABLES = {"SSH_AUTH_SOCK", "KRB5CCNAME"}  # the runner outlives a login, so it learns of later ones
_PRUNE_SECONDS = 1.0
_FRESH_LOG_TIMEOUT = 3.0


def _seconds_to_keep_jobs() -> float:
    try:
        return parse_duration(setting("keep_jobs") or _DEFAULT_KEEP_JOBS)
    except ValueError as error:
        raise PromallocError(f"keep_jobs: {error}.") from None


def _on_this_machine(job: JobSpec) -> JobSpec:
    """Adds what the runner cannot know, since it has a directory and an environment of its own."""
    program, *options = job.ssh
    return job._replace(
        ssh=[str(Path(found).absolute()), *options] if (found := shutil.which(program)) else job.ssh,
        local_login={name: value for name, value in local_login_variables().items() if name != "PATH"},
        is_directory_local=Path(job.directory).is_dir(),
    )


class LocalJobs:
    """Each call starts the runner if there is work for it, except `status` and `stop`."""

    def __init__(self) -> None:
        self._folder = RunnerFolder()
        self._has_shared_login = False

    def call(self, method: str, *arguments: object) -> object:
        try:
            return getattr(self, method)(*arguments)
        except NoSuchJob as error:
            others = ", ".join(self._folder.other_machines())
            advice = f" Jobs from {others} are known only there: set runner_host." if others else ""
            raise PromallocError(f"{error}{advice}") from None
        except OSError as error:
            raise PromallocError(
                f"{error.filename or self._folder.path} cannot be used: {error.strerror}."
            ) from None

    def submit(self, job: Json, sweep: Json, after: Sequence[int]) -> Json:
        # Imported here, since the HTTP client takes longer to load than any other job command takes to run.
        from promalloc.runner.checks import check_submission
        from promalloc.runner.notices import services

        self._prune()
        submission = Submission.from_json(job | {"access": self._access(job["access"])._asdict()})
        submission = submission._replace(spec=_on_this_machine(submission.spec))
        if submission.notify:
            services(submission.notify)
        warnings = check_submission(submission, self._database)
        new = self._store.add(submission, Sweep(**sweep), after)
        self._attend(wake=True)
        return {"id": new, "warnings": warnings}

    def jobs(self) -> list[Json]:
        self._prune()
        self._attend()
        return self._store.jobs()

    def job(self, job: int, task: int | None, with_tasks: bool) -> Json:
        self._attend()
        [found] = self._store.jobs(job, task)
        return found | {"task_list": self._store.tasks(job, task)} if with_tasks else found

    def has_ended(self, job: int, task: int | None) -> bool:
        self._attend()
        return self._store.has_ended(job, task)

    def read_log(self, job: int, task: int, offsets: Mapping[str, int]) -> list[tuple[str, int, str]]:
        chunks = read_chunks(self._folder.logs_of(job, task), offsets)
        return [(each.log, each.offset, base64.b64encode(each.data).decode()) for each in chunks]

    def refresh_logs(self, job: int, tasks: Sequence[int]) -> None:
        """Waits a little for the runner to copy what these running tasks have printed until now."""
        asked_at, deadline = time.time(), time.monotonic() + _FRESH_LOG_TIMEOUT
        for task in tasks:
            folder = self._folder.logs_of(job, task)
            while time.monotonic() < deadline and not self._store.has_ended(job, task):
                if folder.exists() and folder.stat().st_mtime > asked_at:
                    break
                time.sleep(0.02)

    def cancel(self, job: int, task: int | None) -> int:
        count = self._store.cancel(job, task)
        self._attend(wake=True)
        return count

    def retry(self, job: int, task: int | None, access: Json) -> int:
        count = self._store.retry(job, task, self._access(access))
        self._attend(wake=True)
        return count

    def status(self) -> Json:
        folder = self._folder
        return {
            "pid": folder.runner_pid(),
            "machine": folder.machine,
            "has_work": self._store.has_work(),
            "folder": str(folder.path),
        }

    def stop(self) -> int | None:
        return self._folder.stop_runner()

    @cached_property
    def _database(self) -> JobDatabase:
        self._folder.make()
        return JobDatabase(self._folder.database)

    @cached_property
    def _store(self) -> JobStore:
        return JobStore(self._database)

    def _attend(self, wake: bool = False) -> None:
        """Starts the runner if there is work for it, and hands it this login's ssh agent."""
        if not self._store.has_work():
            return
        if not self._has_shared_login:
            self._has_shared_login = True
            login = json.loads(self._database.fact("login") or "{}")
            for name in _LOGIN_VARIABLES & os.environ.keys():
                live = [each for each in login.get(name, ()) if Path(each.removeprefix("FILE:")).exists()]
                login[name] = list(dict.fromkeys([*live, os.environ[name]]))
            self._database.set_fact("login", json.dumps(login))
        self._folder.ensure_runner(wake)

    def _prune(self) -> None:
        """Deletes the jobs that ended longer ago than `keep_jobs`, with their logs, for up to a second."""
        before, deadline = time.time() - _seconds_to_keep_jobs(), time.monotonic() + _PRUNE_SECONDS
        while time.monotonic() < deadline and (old := self._store.ended_before(before)):
            for job in old:
                if self._store.remove(job, before):
                    shutil.rmtree(self._folder.logs_of(job), ignore_errors=True)

    def _access(self, given: Json) -> AllocatorAccess:
        """Returns how to reach the allocator. What the caller left out comes from this machine's settings."""
        from promalloc.client.transport import Transport

        ca_file = None
        if certificates := given.get("ca"):
            self._folder.make()
            ca_file = self._folder.path / f"ca-{hashlib.sha256(certificates.encode()).hexdigest()[:16]}.pem"
            if not ca_file.exists():
                ca_file.write_text(certificates)
        found = Transport(given.get("url"), given.get("token"), 0, ca_file)
        return AllocatorAccess(found.urls, found.token or None, found.ca_file)
