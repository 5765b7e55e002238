"""Kills, stops and freezes the servers at seeded points of the run."""

import threading
import time
from contextlib import ExitStack
from functools import partial
from random import Random

from tests.faults.freeze import freeze_database
from tests.support.allocator import Allocator
from tests.support.waiting import wait_until

# Each of these happens once in so many operations, and at least once in a run.
_OPERATIONS_PER_RESTART = 8000
_OPERATIONS_PER_FREEZE = 20_000


class Outages:
    """Restarts may overlap. A freeze overlaps nothing, so that it alone explains what goes wrong in it."""

    def __init__(self, servers, settings, recorder, finished):
        self.records = []
        self._servers, self._settings, self._recorder, self._finished = servers, settings, recorder, finished
        self._restarted = servers.by_name() if settings.restarts else {}
        self._in_outage = {name: threading.Lock() for name in self._restarted}
        self._restarts = max(1, settings.operations // _OPERATIONS_PER_RESTART)
        self._freezes = max(1, settings.operations // _OPERATIONS_PER_FREEZE) if settings.freezes else 0
        self.planned_restarts = self._restarts * len(self._restarted)
        self.planned = self.planned_restarts + self._freezes

    def tasks(self):
        """Returns the functions that cause the outages. Each needs a thread of its own."""
        restarts = [partial(self._restart, name, server) for name, server in self._restarted.items()]
        return [*restarts, self._freeze]

    def _restart(self, name, server):
        random = Random(f"{self._settings.seed} {name}")
        for number in self._when_due(self._restarts, random):
            how = "kill" if isinstance(server, Allocator) or number % 2 == 0 else "stop"
            with self._in_outage[name]:
                if isinstance(server, Allocator):
                    assert server.process.poll() is None, f"{name} exited by itself:\n{server.log[-2000:]}"
                start = time.time()
                getattr(server, how)()
                self._finished.wait(random.uniform(0, 2))
                wait_until(lambda: _try_to_start(server), 400, what=f"{name} to start", interval=1)
                self.records.append({"server": name, "how": how, "start": start, "end": time.time()})

    def _freeze(self):
        for number in self._when_due(self._freezes, Random(f"{self._settings.seed} freeze")):
            with ExitStack() as stack:
                for lock in self._in_outage.values():
                    stack.enter_context(lock)
                start = time.time()
                frozen = freeze_database(self._servers, f"freeze{number}", self._recorder, self._finished)
                outage = {"server": self._settings.database, "how": "freeze", "frozen": frozen}
                self.records.append(outage | {"start": start, "end": time.time()})

    def _when_due(self, times, random):
        """Yields once in each of `times` equal parts of the run, at a random point."""
        for number in range(times):
            due = (number + random.uniform(0.1, 0.8)) * self._settings.operations / times
            if not self._recorder.wait_for(due, self._finished):
                return
            yield number


def _try_to_start(server):
    """Returns False for an allocator that found the database down. A service manager would retry it too."""
    try:
        server.start()
    except AssertionError:
        if not isinstance(server, Allocator):
            raise
        return False
    return True
