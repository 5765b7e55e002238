"""Keeps the lease of `promalloc run` alive, even while Ctrl-Z has suspended the command.

A suspended process can neither renew nor send heartbeats. So before it suspends itself, it starts this module
as a subprocess that does both until the command resumes.
"""

import json
import logging
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from math import inf

from promalloc.client.api import Client
from promalloc.client.errors import Json
from promalloc.client.held_lease import HeldLease
from promalloc.client.transport import Transport
from promalloc.launch.run.link import HEARTBEAT_SECONDS


class RunLease:
    """Adapts a `HeldLease` to the `SupervisedLease` protocol."""

    def __init__(self, client: Client, held: HeldLease, say: Callable[[str], None]) -> None:
        self._client = client
        self._held = held
        self._say = say
        self._lost_while_stopped = False

    @property
    def max_runtime(self) -> float:
        return self._held.max_runtime

    @property
    def seconds_left(self) -> float:
        return self._held.seconds_left

    def is_lost(self) -> bool:
        return self._held.lost.is_set() or self._lost_while_stopped

    def is_preempted(self) -> bool:
        return self._held.preempted.is_set()

    def has_member(self, member: str) -> bool:
        return any(each["id"] == member for each in self._held.members)

    @contextmanager
    def renew_in_subprocess(self, pipes: Mapping[int, bool]) -> Iterator[None]:
        age = self.max_runtime - self.seconds_left if self.max_runtime < inf else 0
        state = {
            "urls": self._client.urls,
            "reply": self._held.reply | {"running_seconds": age},
            "keep": self._held.keep,
            "pipes": list(pipes.items()),
        }
        # -P keeps the job's directory off the import path. A new session shields the child from Ctrl-Z.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=list(pipes),
            start_new_session=True,
            text=True,
        ) as renewer:
            assert renewer.stdin and renewer.stdout
            print(json.dumps(state), file=renewer.stdin, flush=True)
            yield
            renewer.stdin.close()
            if reason := renewer.stdout.read().strip():
                self._say(f"Lease {self._held.id} was lost while this command was stopped: {reason}")
                self._lost_while_stopped = True


def _renew_until_resumed(state: Json) -> None:
    """Renews and sends heartbeats until stdin closes. If the lease is lost, it prints the reason."""
    logging.disable()
    held = HeldLease(Transport(state["urls"], None, 30), state["reply"], keep=state["keep"])
    pipes, reason = dict(state["pipes"]), None
    has_started = any(pipes.values())
    while any(pipes.values()) or not has_started:
        pipes = {pipe: is_awaited for pipe, is_awaited in pipes.items() if _send(pipe, b"beat\n")}
        if not reason and (reason := held.lost_reason):
            print(reason, flush=True)
            for pipe in pipes:
                _send(pipe, b"stop\n")
        if select.select([sys.stdin], [], [], HEARTBEAT_SECONDS)[0]:
            # The command has resumed, or was killed and its job is ending. Skip the release at exit.
            os._exit(0)
    # The job has ended, so stop its service parts. The exit handler then releases the lease.
    for pipe in pipes:
        _send(pipe, b"stop\n")


def _send(pipe: int, line: bytes) -> bool:
    """Writes a line to a wrapper, and returns False if the wrapper has exited.

    A full pipe is skipped, so that it cannot block the heartbeats to the other wrappers.
    """
    with suppress(BrokenPipeError):
        if select.select([], [pipe], [], 0)[1]:
            os.write(pipe, line)
        return True
    return False


if __name__ == "__main__":
    _renew_until_resumed(json.loads(sys.stdin.readline()))
