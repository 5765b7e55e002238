"""Lays out the runner's private folder, and starts, wakes and stops the runner's process."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from promalloc.client.errors import PromallocError
from promalloc.client.settings import user_folder
from promalloc.launch.run.variables import for_a_runner

_STOP_TIMEOUT = 20


class RunnerFolder:
    """The state of this user's runner on this machine.

    Each machine has its own, so machines that share a home never share a database or a lock. The runner holds
    the lock on `pid`, and reads the named pipe `wake`.
    """

    def __init__(self) -> None:
        self.machine = os.uname().nodename
        self.path = user_folder("XDG_STATE_HOME", ".local/state") / "runner" / self.machine
        self.database = self.path / "jobs.db"
        self.log = self.path / "runner.log"
        self._pid_file, self._pipe = self.path / "pid", self.path / "wake"

    def make(self) -> None:
        """Makes the folder, and closes it to other users. Raises PromallocError if it is another user's."""
        for folder in (*reversed(self.path.parents), self.path):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, exist_ok=True)
        for folder in (self.path.parent, self.path):
            if folder.stat().st_uid != os.geteuid():
                raise PromallocError(
                    f"{folder} belongs to another user: set XDG_STATE_HOME to a folder of yours."
                )
            if folder.stat().st_mode & 0o077:
                folder.chmod(0o700)
        with suppress(FileExistsError):
            os.mkfifo(self._pipe, 0o600)

    def logs_of(self, job: int, task: int | None = None) -> Path:
        return self.path / "logs" / str(job) / ("" if task is None else str(task))

    def other_machines(self) -> list[str]:
        """Returns the other machines that have submitted jobs from this home."""
        return sorted(
            each.parent.name for each in self.path.parent.glob("*/jobs.db") if each != self.database
        )

    def runner_pid(self) -> int | None:
        """Returns the runner's process id, or None if none is running."""
        if not self._write_to_pipe(b""):
            return None
        return int(self._pid_file.read_text() or 0) or None

    def ensure_runner(self, wake: bool = True) -> None:
        """Starts the runner unless it is running. With `wake`, a running one reads the database at once."""
        if self._write_to_pipe(b"." if wake else b""):
            return
        with self._pid_file.open("a") as lock, self.log.open("ab") as log:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return  # one is starting, or is leaving and will look for work once more
            lock.truncate(0)
            # The runner inherits the lock and the pipe, so it counts as running from its first moment.
            with self._pipe.open("r+b", buffering=0) as pipe:
                inherited = lock.fileno(), pipe.fileno()
                runner = subprocess.Popen(
                    [sys.executable, "-P", "-m", "promalloc.runner.daemon", *map(str, inherited)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=for_a_runner(),
                    pass_fds=inherited,
                    start_new_session=True,
                )
            lock.write(str(runner.pid))
        _drop_job_tag(runner.pid)
        threading.Thread(target=runner.wait, daemon=True).start()  # so that it leaves no zombie in a notebook

    def stop_runner(self) -> int | None:
        """Stops the runner, and returns the id that its process had."""
        if (pid := self.runner_pid()) is None:
            return None
        deadline = time.monotonic() + _STOP_TIMEOUT
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            while self.runner_pid() == pid:
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)  # that is safe at any moment
                time.sleep(0.02)
        return pid

    def _write_to_pipe(self, data: bytes) -> bool:
        """Writes to the runner's pipe, and returns whether it has a reader."""
        try:
            pipe = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(pipe, data)
        os.close(pipe)
        return True


def _drop_job_tag(pid: int) -> None:
    """Clears the tag that a runner inherits from a job that submits, so that the job's end spares it."""
    import psutil  # slow to import, and most commands start no runner

    if psutil.LINUX:
        with suppress(psutil.NoSuchProcess):
            runner = psutil.Process(pid)
            _, hard = runner.rlimit(psutil.RLIMIT_LOCKS)
            runner.rlimit(psutil.RLIMIT_LOCKS, (hard, hard))
