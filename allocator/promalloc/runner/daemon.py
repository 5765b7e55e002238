"""The runner's process. It begins attempts, passes cancellations on, and exits when it has no work."""

import json
import logging
import os
import resource
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from logging.handlers import RotatingFileHandler
from math import inf
from pathlib import Path

from promalloc.client.errors import PromallocError
from promalloc.model.units import MIB
from promalloc.runner.folder import RunnerFolder
from promalloc.runner.notices import send_notices
from promalloc.runner.store.attempts import AttemptStore
from promalloc.runner.store.database import JobDatabase
from promalloc.runner.store.jobs import JobStore
from promalloc.runner.task.attempt import Surroundings, TaskAttempt
from promalloc.runner.task.node import NodeLinks
from promalloc.runner.task.preemption import look_for_notices

log = logging.getLogger("promalloc.runner")
LINGER_SECONDS = 5.0  # it stays this long without work, so that a loop of submits need not start it each time
_POLLS_PER_SECOND = 50  # over all attempts; each is polled at most once a second
_NOTICE_INTERVAL = 0.9  # a little under the longest pause between two steps
_STOP_SECONDS = 5.0
_MAX_OPEN_FILES = 16384


class Runner:
    def __init__(self, folder: RunnerFolder, wake_pipe: int) -> None:
        self.is_stopping = False
        self._folder, self._wake_pipe = folder, wake_pipe
        self._database = JobDatabase(folder.database)
        self.jobs, self._store = JobStore(self._database), AttemptStore(self._database)
        self._links = NodeLinks(self._database.fact("runner_id") or "", self._on_part_end)
        self._surroundings = Surroundings(self._store, self._links, folder, self._poll_interval, self.wake)
        self._attempts: dict[str, TaskAttempt] = {}
        self._unattended = self._store.under_way()  # these have no thread yet
        self._chores: dict[str, threading.Thread] = {}
        self._looked_at = -inf

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wake_pipe, b".")

    def stop(self, *_signal: object) -> None:
        self.is_stopping = True
        self.wake()

    def run(self) -> None:
        """Works until it is stopped, or has had no work for a while."""
        idle_until = time.monotonic() + LINGER_SECONDS
        while not self.is_stopping:
            try:
                self._step()
                # This comes before the look at the clock, which jumps if the runner has been suspended.
                if self._is_busy():
                    idle_until = time.monotonic() + LINGER_SECONDS
                elif time.monotonic() >= idle_until:
                    break
            except PromallocError as error:  # the disk may be full, or a suspended command has the lock
                log.warning("%s", error)
                idle_until = time.monotonic() + LINGER_SECONDS
            if select.select([self._wake_pipe], [], [], 1)[0]:
                os.read(self._wake_pipe, 1 << 16)
        self._leave_the_queue()
        self._links.close()

    def _is_busy(self) -> bool:
        return self.jobs.has_work() or any(each.is_alive() for each in self._chores.values())

    def _step(self) -> None:
        for name, values in json.loads(self._database.fact("login") or "{}").items():
            # A forwarded agent goes with its login, so the oldest that is still there is likeliest to stay.
            value = next((each for each in values if Path(each.removeprefix("FILE:")).exists()), values[-1])
            if os.environ.get(name) != value:
                os.environ[name] = value
        self._unattended += self._store.begin_attempts()
        self._take_on()
        for key in self._store.cancelled():
            if attempt := self._attempts.get(key):
                attempt.cancel()
        self._links.close(only_if_idle=True)
        if self._database.rows("SELECT 1 FROM notices WHERE is_sent IS NULL LIMIT 1"):
            self._in_background("notices", lambda: send_notices(self._database, self._folder.machine))
        if time.monotonic() > self._looked_at + _NOTICE_INTERVAL:
            self._looked_at, leases = time.monotonic(), [each.lease for each in list(self._attempts.values())]
            if any(each.reply and each.reply["preemptible"] for each in leases):
                self._in_background("preemption", lambda: look_for_notices(leases))

    def _take_on(self) -> None:
        submission_of = lru_cache(self.jobs.submission)
        while self._unattended:
            record = self._unattended[0]
            self._attempts[record.key] = attempt = TaskAttempt(
                record, submission_of(record.job), self._surroundings
            )
            threading.Thread(target=self._carry_out, args=[attempt], daemon=True).start()
            del self._unattended[0]

    def _carry_out(self, attempt: TaskAttempt) -> None:
        attempt.run()
        del self._attempts[attempt.record.key]
        self.wake()

    def _on_part_end(self, name: str) -> None:
        lease = name.partition(".")[0]
        for attempt in list(self._attempts.values()):
            if attempt.lease.id == lease:
                attempt.wake.set()

    def _poll_interval(self) -> float:
        return max(1, len(self._attempts) / _POLLS_PER_SECOND)

    def _in_background(self, name: str, chore: Callable[[], None]) -> None:
        if name not in self._chores or not self._chores[name].is_alive():
            self._chores[name] = threading.Thread(target=chore, name=name, daemon=True)
            self._chores[name].start()

    def _leave_the_queue(self) -> None:
        """Gives up the leases of the tasks that have not started, so that no GPU waits for a runner."""
        dropped = self._store.drop_queued()
        leases = [attempt.lease for key, attempt in list(self._attempts.items()) if key in dropped]
        threads = [threading.Thread(target=lease.interrupt, daemon=True) for lease in leases]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def _allow_many_links() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (min(_MAX_OPEN_FILES, hard) if hard > 0 else _MAX_OPEN_FILES, hard)
    )


def main(lock: int, wake_pipe: int) -> None:
    folder = RunnerFolder()
    handler = RotatingFileHandler(folder.log, maxBytes=MIB, backupCount=1)
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(levelname)s %(message)s")
    _allow_many_links()
    os.set_blocking(wake_pipe, False)
    runner = Runner(folder, wake_pipe)
    # Handling these also keeps local jobs from inheriting them as ignored, as from nohup.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, runner.stop)
    runner.run()
    if runner.is_stopping:
        os._exit(0)  # the lock must outlast the threads that are still at work
    os.close(wake_pipe)
    os.close(lock)
    if runner.jobs.has_work():  # a command came just now, and found the lock taken
        folder.ensure_runner()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
