"""Carries the job commands over ssh to another machine's runner, as the setting `runner_host` asks."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from promalloc.client.errors import Json, PromallocError, Refused, Unreachable
from promalloc.launch.run.variables import without_withheld
from promalloc.runner.local import LocalJobs

_MARKER = b"promalloc-reply "  # login scripts may print too
_SSH_OPTIONS = ("BatchMode=yes", "RemoteCommand=none", "ConnectTimeout=15", "ServerAliveInterval=15")
# A login that runs a command often lacks a virtual environment. With a shared home, ours is there too.
_START_PROXY = 'PATH="$PATH:$HOME/.local/bin:$0"; exec promalloc runner proxy'


class RemoteJobs:
    """Sends each call as a line of JSON through one ssh connection, and opens that again if it broke."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._lock = threading.Lock()
        self._ssh: subprocess.Popen[bytes] | None = None
        self._errors: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._has_answered = False

    def call(self, method: str, *arguments: object) -> object:
        line = json.dumps([method, *arguments]).encode() + b"\n"
        with self._lock:
            # A submit that is sent twice could make two jobs, so a reading call first proves the connection.
            if method == "submit":
                self._exchange(b'["status"]\n', tries=2)
            reply = self._exchange(line, tries=1 if method == "submit" else 2)
        if "problem" in reply:
            raise Refused(reply["problem"])
        if "error" in reply:
            raise PromallocError(f"On {self._host}: {reply['error']}")
        return reply["result"]

    def _exchange(self, line: bytes, tries: int) -> Json:
        for _ in range(tries if self._has_answered else 1):
            ssh = self._ssh = self._ssh or self._connect()
            assert ssh.stdin and ssh.stdout
            try:
                with suppress(BrokenPipeError):
                    ssh.stdin.write(line)
                    ssh.stdin.flush()
                for reply in ssh.stdout:
                    if _MARKER in reply and reply.endswith(b"\n"):
                        self._has_answered = True
                        return dict(json.loads(reply.partition(_MARKER)[2]))
            except BaseException:
                self._disconnect()  # after Ctrl-C, this call's reply would be taken for the next one's
                raise
            self._disconnect()
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip().splitlines()[-1:] or [
            "the connection broke"
        ]
        unsure = " The job may have been submitted: see `promalloc jobs`." if tries == 1 else ""
        raise Unreachable(
            f"The runner on {self._host} cannot be reached: {said[0].rstrip('.')}. Check that "
            f"`ssh {self._host} promalloc --version` works with no prompt.{unsure}"
        )

    def _connect(self) -> subprocess.Popen[bytes]:
        ssh = shlex.split(os.environ.get("PROMALLOC_SSH") or "ssh")
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        command = shlex.join(["exec", "/bin/sh", "-c", _START_PROXY, str(Path(sys.executable).parent)])
        self._errors.truncate(0)
        try:
            return subprocess.Popen(
                [*ssh, "-T", *options, "--", self._host, command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=without_withheld(os.environ),
            )
        except OSError as error:
            raise PromallocError(f"{ssh[0]} cannot be run: {error.strerror}") from None

    def _disconnect(self) -> None:
        ssh, self._ssh = self._ssh, None
        if ssh:
            ssh.kill()
            with suppress(BrokenPipeError), ssh:  # closes its pipes
                pass


def serve_calls() -> None:
    """Answers the calls on standard input, for a `RemoteJobs` on another machine."""
    jobs = LocalJobs()
    for line in sys.stdin.buffer:
        try:
            reply = {"result": jobs.call(*json.loads(line))}
        except Refused as refusal:
            reply = {"problem": refusal.problem}
        except PromallocError as error:
            reply = {"error": str(error)}
        sys.stdout.buffer.write(_MARKER + json.dumps(reply).encode() + b"\n")
        sys.stdout.buffer.flush()
