"""Ends each server, and starts it again, at seeded points of the run. Outages may overlap."""

import time
from random import Random

from tests.support.allocator import Allocator
from tests.support.waiting import wait_until

_OPERATIONS_PER_ROUND = 8000


def rounds_for(operations):
    """How often each server is ended."""
    return max(1, operations // _OPERATIONS_PER_ROUND)


def servers_of(rig):
    allocators = {f"allocator-{number}": each for number, each in enumerate(rig.allocators)}
    return allocators | {"postgres": rig.postgres, "prometheus": rig.prometheus}


def disrupt(name, server, seed, operations, recorder, finished):
    """The server's outages, once they are over."""
    chance, rounds, outages = Random(f"{seed} {name}"), rounds_for(operations), []
    for number in range(rounds):
        due = (number + chance.uniform(0.1, 0.8)) * operations / rounds
        while recorder.operations < due:
            if finished.wait(0.02):
                return outages
        how = "kill" if isinstance(server, Allocator) or number % 2 == 0 else "stop"
        if isinstance(server, Allocator):
            assert server.process.poll() is None, f"{name} exited by itself:\n{server.log[-2000:]}"
        started = time.time()
        getattr(server, how)()
        finished.wait(chance.uniform(0, 2))
        wait_until(lambda: _starts(server), 400, what=f"{name} to start", interval=1)
        outages.append({"server": name, "how": how, "start": started, "end": time.time()})
    return outages


def _starts(server):
    """An allocator exits if it finds the database down; a service manager would start it again."""
    try:
        server.start()
    except AssertionError:
        if not isinstance(server, Allocator):
            raise
        return False
    return True
