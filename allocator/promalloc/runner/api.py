"""The Python interface to submitted jobs. The job commands use it too."""

import base64
import logging
import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import ceil, inf
from pathlib import Path
from typing import Any

from promalloc.client.errors import Json, PromallocError
from promalloc.client.settings import setting
from promalloc.launch.granted_lease import LaunchError
from promalloc.launch.run.spec import JobSpec, job_spec, request_for
from promalloc.model.units import parse_duration, quoted
from promalloc.runner.local import LocalJobs
from promalloc.runner.logs import LogChunk, LogFormatter
from promalloc.runner.remote import RemoteJobs
from promalloc.runner.sweep import Sweep, checked_sweep, likely_mistakes

log = logging.getLogger("promalloc.runner")
JobId = int | str  # a job, as 3, or one of its tasks, as "3.14"
MAX_RETRIES = 1000
_NOT_REQUEST_FIELDS = {"idempotency_key", "timeout", "progress", "resumes"}  # the runner sets these
_FIRST_DELAY, _MAX_DELAY = 0.01, 0.2


class Jobs:
    """Submits jobs to your runner, and reads how they went. It is thread-safe, and returns plain JSON.

    `url`, `token` and `ca_file` are those of `Client`. With `runner_host`, or the setting of that name, the
    jobs are those of the runner on that machine.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        runner_host: str | None = None,
    ) -> None:
        self._url, self._token, self._ca_file = url, token, ca_file
        host = runner_host or setting("runner_host")
        # The settings may be on a home that the runner's host shares.
        own_name = os.uname().nodename.lower()
        is_elsewhere = host and host.lower() not in (own_name, own_name.split(".")[0])
        self._backend = RemoteJobs(host) if host and is_elsewhere else LocalJobs()

    def submit(
        self,
        command: Sequence[str | os.PathLike[str] | float],
        /,
        *,
        array: Iterable[int] | None = None,
        params: Mapping[str, Iterable[object]] = {},
        max_running: int | None = None,
        after: int | Iterable[int] = (),
        retries: int = 0,
        notify: Sequence[str] = (),
        env: Mapping[str, str | None] = {},
        clean_env: bool = False,
        launcher: str | None = None,
        head_command: str | None = None,
        signal: str | None = None,
        grace: str | None = None,
        ssh: Sequence[str] | None = None,
        always_ssh: bool = False,
        **request: Any,
    ) -> int:
        """Stores a job, and returns its id. It runs in this process's directory and environment.

        The named arguments are the options of `promalloc submit`. The others are request fields.
        """
        if not command or any(isinstance(each, str) for each in (command, ssh, *params.values())):
            raise PromallocError(
                "Give the command, `ssh` and each parameter's values as lists, such as ['ls', '-l']."
            )
        if (numbers := list(array or ())) == [] and array is not None:
            raise PromallocError("The array has no numbers, so there is nothing to run.")
        if reserved := sorted(request.keys() & _NOT_REQUEST_FIELDS):
            raise PromallocError(f"{reserved[0]} is not a field of a request.")
        try:
            options: Json = {"launcher": launcher, "head_command": head_command, "always_ssh": always_ssh}
            options |= {
                "ssh": ssh or _ssh_from_environment(),
                "grace": grace and ceil(parse_duration(str(grace))),
            }
            variables = {name: value if value is None else str(value) for name, value in env.items()}
            spec = job_spec(list(map(str, command)), variables, clean_env, signal, **options)
            request = request_for(spec, request)
        except (LaunchError, ValueError) as error:
            raise PromallocError(str(error)) from None
        values = {name: list(map(str, each)) for name, each in params.items()}
        sweep = checked_sweep(numbers, values, spec.launcher)
        notify = [notify] if isinstance(notify, str) else notify
        parents = [after] if isinstance(after, int) else list(after)
        submitted = self.submit_spec(spec, request, sweep, max_running, parents, retries, notify)
        for warning in submitted["warnings"]:
            log.warning("%s", warning)
        return int(submitted["id"])

    def submit_spec(
        self,
        spec: JobSpec,
        request: Json,
        sweep: Sweep,
        max_running: int | None,
        after: Sequence[int],
        retries: int,
        notify: Sequence[str],
    ) -> Json:
        """Stores a job that has been checked, and returns its `id` and `warnings`. This method is private."""
        if not 0 <= retries <= MAX_RETRIES or (max_running is not None and max_running < 1):
            raise PromallocError(f"retries must be from 0 to {MAX_RETRIES}, and max_running at least 1.")
        job = {
            "spec": spec._asdict(),
            "request": {
                name: value for name, value in request.items() if name != "wait" and value is not None
            },
            "access": self._access(),
            "is_sweep": bool(sweep.array or sweep.params),
            "retries": retries,
            "max_running": max_running,
            "notify": list(notify or (setting("notify") or "").split()),
        }
        submitted: Json = self._call("submit", job, sweep._asdict(), [parse_id(each)[0] for each in after])
        submitted["warnings"] += likely_mistakes(spec.command, sweep)
        return submitted

    def list(self) -> Sequence[Json]:
        """Returns every job, oldest first, without its `task_list`."""
        return list(self._call("jobs"))

    def get(self, job: JobId, with_tasks: bool = True) -> Json:
        """Returns a job, with its tasks in `task_list`. For an id such as "3.14", that has only task 14."""
        return dict(self._call("job", *parse_id(job), with_tasks))

    def wait(self, job: JobId, timeout: float | None = None, with_tasks: bool = True) -> Json:
        """Waits until a job or a task has ended, and returns what `get` does. It may raise TimeoutError."""
        deadline, delay = inf if timeout is None else time.monotonic() + timeout, _FIRST_DELAY
        while not self._call("has_ended", *parse_id(job)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{job} has not ended yet, and goes on")
            time.sleep(delay)
            delay = min(1.2 * delay, _MAX_DELAY)
        return self.get(job, with_tasks)

    def log(self, job: JobId) -> str:
        """Returns what a job or a task has printed so far, as `promalloc logs` shows it."""
        return b"".join(self.stream_log(job)).decode(errors="replace")

    def stream_log(self, job: JobId, follow: bool = False) -> Iterator[bytes]:
        """Yields a log piece by piece. A sweep's tasks come one after another, each under a heading."""
        found = self.get(job)
        tasks, job_id = found["task_list"], found["id"]
        if not follow:
            self._call("refresh_logs", job_id, [each["task"] for each in tasks if each["state"] == "running"])
        last = b"\n"
        for task in tasks:
            heading = f"==> {job_id}.{task['task']} <==\n".encode() if tasks[1:] else b""
            if not (follow or task["started_at"]):
                continue
            for piece in filter(None, self._task_log(job_id, task["task"], follow)):
                if heading:
                    yield heading if last.endswith(b"\n") else b"\n" + heading
                heading, last = b"", piece
                yield piece

    def cancel(self, job: JobId) -> int:
        """Cancels a job or a task, and returns the number of tasks. It does not wait for them to end."""
        return int(self._call("cancel", *parse_id(job)))

    def retry(self, job: JobId) -> int:
        """Queues the tasks that did not succeed again, and returns how many."""
        return int(self._call("retry", *parse_id(job), self._access()))

    def runner_status(self) -> Json:
        return dict(self._call("status"))

    def stop_runner(self) -> int | None:
        """Stops the runner, and returns the id that its process had. Running tasks go on."""
        pid: int | None = self._call("stop")
        return pid

    def _task_log(self, job: int, task: int, follow: bool) -> Iterator[bytes]:
        formatter = LogFormatter()
        while True:
            # The end is looked for first, since the whole log is there by then.
            is_last_round = not follow or self._call("has_ended", job, task)
            while chunks := self._call("read_log", job, task, formatter.offsets):
                for name, offset, data in chunks:
                    yield from formatter.format(LogChunk(name, offset, base64.b64decode(data)))
            if is_last_round:
                break
            time.sleep(_MAX_DELAY)
        yield from formatter.flush()

    def _access(self) -> Json:
        """Returns the allocator's settings. The CA's file is read, since the runner may be elsewhere."""
        ca_file = self._ca_file or setting("ca_file")
        try:
            ca = Path(ca_file).expanduser().read_text(errors="replace") if ca_file else None
        except OSError as error:
            raise PromallocError(f"The CA's file {ca_file} cannot be read: {error.strerror}.") from None
        return {"url": self._url or setting("url"), "token": self._token or setting("token"), "ca": ca}

    def _call(self, method: str, *arguments: object) -> Any:
        return self._backend.call(method, *arguments)


def parse_id(given: JobId) -> tuple[int, int | None]:
    """Returns the numbers of the job and, if the id names one, of the task."""
    match = re.fullmatch(r"([0-9]{1,15})(?:[._]([0-9]{1,15}))?", str(given).strip())
    if not match:
        raise PromallocError(
            f"{quoted(str(given))} is not an id: write a job as 3, and one of its tasks as 3.14."
        )
    return int(match[1]), None if match[2] is None else int(match[2])


def _ssh_from_environment() -> Sequence[str] | None:
    return shlex.split(os.environ.get("PROMALLOC_SSH", "")) or None
