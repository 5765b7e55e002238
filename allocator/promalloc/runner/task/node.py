"""The runner's link to one node: a single shell there, which serves all the tasks on that node.

So a sweep needs one login for each node, and stays within sshd's limits. The link holds no state, and a new
one finds every part again.
"""

import hashlib
import os
import secrets
import selectors
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import IO

from promalloc.launch.granted_lease import GrantedMember
from promalloc.launch.run import wrapper
from promalloc.launch.run.spec import JobSpec
from promalloc.launch.run.ssh import (
    LoginError,
    Shell,
    SshClient,
    forget_ssh_configuration,
    kill_shell,
    start_shell,
)
from promalloc.runner.logs import CHUNK_SIZE

_COMMAND_LINE = ("/bin/sh", "-c", wrapper.READ_AND_RUN, "promalloc-runner")
_RETRY_SECONDS = 1.0  # for this long after a failed login, calls fail without another
_IDLE_SECONDS = 60.0


class NodeError(Exception):
    """A node cannot be reached, or cannot run jobs. The call may or may not have taken effect."""


class NodeLink:
    """Calls the functions of node.sh, one at a time. It logs in whenever it has no shell."""

    def __init__(
        self,
        ssh_client: SshClient,
        member: GrantedMember,
        runner_id: str,
        on_end: Callable[[str], None] | None,
    ) -> None:
        """`on_end` is called with the name of each part that ends. A link that only checks has none."""
        self.is_local = ssh_client.is_local(member.address)
        self._ssh_client, self._member, self._runner_id, self._on_end = ssh_client, member, runner_id, on_end
        self._lock = threading.Lock()
        self._shell: Shell | None = None
        self._end_of_reply = f"\x01{secrets.token_hex(8)}"
        self._failure, self._retry_at, self._used_at = "", -inf, time.monotonic()

    def call(self, timeout: float, function: str, *arguments: object) -> bytes:
        """Returns what the function prints. Raises NodeError if the node is silent for `timeout` seconds."""
        with self._lock:
            if time.monotonic() < self._retry_at:
                raise NodeError(self._failure)
            try:
                if self._shell is None or self._shell.process.poll() is not None:
                    self._connect(timeout)
                return self._exchange(shlex.join([function, *map(str, arguments)]), timeout)
            except (LoginError, NodeError) as error:
                self._disconnect()
                self._failure, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS
                raise NodeError(self._failure) from None
            finally:
                self._used_at = time.monotonic()

    def close(self, only_if_idle: bool = False) -> None:
        is_due = not only_if_idle or time.monotonic() > self._used_at + _IDLE_SECONDS
        if is_due and self._lock.acquire(blocking=False):
            self._disconnect()
            self._lock.release()

    def _connect(self, timeout: float) -> None:
        self._disconnect()
        if self._failure:
            forget_ssh_configuration()  # the user may have mended it
        self._shell = shell = start_shell(self._ssh_client, self._member, _COMMAND_LINE, timeout)
        assert shell.process.stdin and shell.process.stderr
        os.set_blocking(shell.process.stdin.fileno(), False)
        if self._on_end:
            ends = os.fdopen(os.dup(shell.process.stderr.fileno()), "rb")
            threading.Thread(target=_read_ends, args=[ends, self._on_end], daemon=True).start()
        shared = wrapper.script("promalloc.launch.run", "wrapper.sh")
        login = repr((self._ssh_client, self._member.address))
        variables = {
            "runner_id": self._runner_id,
            "link_id": hashlib.sha256(login.encode()).hexdigest()[:16],
            "chunk_size": CHUNK_SIZE,
            "detached_script": shared + wrapper.script("promalloc.runner.task", "detached.sh"),
        }
        # The first shell reads its input byte by byte. One that is started with -s reads whole blocks.
        code = "exec /bin/sh -s promalloc-runner\n" + wrapper.shell_variables(variables) + shared
        self._exchange(code + wrapper.script("promalloc.runner.task", "node.sh") + ":", timeout)
        if problem := self._exchange("make_root && report_ends" if self._on_end else "make_root", timeout):
            raise NodeError(f"it cannot run jobs: {problem.decode(errors='replace').strip()}")

    def _disconnect(self) -> None:
        shell, self._shell = self._shell, None
        if shell:
            with suppress(OSError):
                kill_shell(shell.process)

    def _exchange(self, code: str, timeout: float) -> bytes:
        assert self._shell and self._shell.process.stdin and self._shell.process.stdout
        process, end = self._shell.process, self._end_of_reply.encode()
        unsent = memoryview(os.fsencode(f"{code}; printf '\\001%s' {self._end_of_reply[1:]}\n"))
        reply = bytearray()
        with selectors.PollSelector() as pipes:
            pipes.register(self._shell.process.stdin, selectors.EVENT_WRITE)
            pipes.register(self._shell.process.stdout, selectors.EVENT_READ)
            silence = 0.0
            while not reply.endswith(end):
                # Whole seconds are counted, so that time spent suspended is no silence.
                events = pipes.select(1)
                silence = 0 if events else silence + 1
                if silence >= timeout:
                    raise NodeError(f"nothing was heard from it for {timeout:g} s")
                is_broken = not events and process.poll() is not None  # a shared ssh keeps the pipes open
                for key, kind in events:
                    try:
                        if kind == selectors.EVENT_READ:
                            reply += (data := os.read(key.fd, CHUNK_SIZE))
                            is_broken |= not data
                        elif not (unsent := unsent[os.write(key.fd, unsent) :]):
                            pipes.unregister(key.fd)
                    except BrokenPipeError:
                        is_broken = True
                if is_broken:
                    raise NodeError("the link to it broke")
        return bytes(reply[: -len(end)])


def _read_ends(pipe: IO[bytes], on_end: Callable[[str], None]) -> None:
    with pipe:
        for line in pipe:
            on_end(line.decode(errors="replace").strip())


class NodeLinks:
    """Holds one link for each node and ssh command."""

    def __init__(self, runner_id: str, on_end: Callable[[str], None]) -> None:
        self._runner_id, self._on_end = runner_id, on_end
        self._links: dict[tuple[SshClient, str] | None, NodeLink] = {}  # None stands for this machine

    def to(self, member: GrantedMember, job: JobSpec) -> NodeLink:
        ssh_client = SshClient(tuple(job.ssh), job.always_ssh)
        key = None if ssh_client.is_local(member.address) else (ssh_client, member.address)
        return self._links.get(key) or self._links.setdefault(
            key, NodeLink(ssh_client, member, self._runner_id, self._on_end)
        )

    def close(self, only_if_idle: bool = False) -> None:
        for link in list(self._links.values()):
            link.close(only_if_idle)
