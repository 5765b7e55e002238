"""Runs a real `promalloc serve` on loopback, and the client commands against it."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import requests

from tests.support.ports import free_port
from tests.support.waiting import wait_until

COMMAND = (sys.executable, "-m", "promalloc")
# Short waits, so that a test on a real clock sees every state within seconds.
QUICK_RULES = "version: 1\ntelemetry: {stale_after: 4s, steady_for: 0s, warm_up: 2s}\n"


class Allocator:
    """Runs inside `with`. Stopped or killed, it starts again on the same port and database."""

    def __init__(
        self,
        directory: Path,
        *arguments: str,
        rules: str = QUICK_RULES,
        database: Path | str | None = None,
        inside: Sequence[str] = (),
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.database = database or directory / "leases.db"
        self.rules_file = directory / "rules.yaml"
        self.rules_file.write_text(rules)
        self.arguments = list(arguments)
        self._inside = inside  # a program that starts it, such as prlimit
        self.process: subprocess.Popen[bytes] | None = None
        self._log_file = directory / "allocator.log"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def start(self) -> None:
        """Returns once it answers, which may be before it has telemetry."""
        assert self.process is None, "the allocator is already running"
        own = ["--listen", self.address, "--db", str(self.database), "--rules", str(self.rules_file)]
        with self._log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._inside, *COMMAND, "serve", *own, *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._answers, 180, what="the allocator to answer")
        except BaseException:
            self.kill()
            raise

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int | None:
        if self.process is None:
            return None
        self.process.send_signal(how)
        status, self.process = self.process.wait(30), None
        return status

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def call(self, method: str, path: str, **options: Any) -> requests.Response:
        with requests.Session() as http:
            http.trust_env = False
            return http.request(method, self.url + path, timeout=30, **options)

    def get(self, path: str) -> Any:
        reply = self.call("GET", path)
        assert reply.ok, reply.text
        return reply.json()

    def ask(self, **request: Any) -> requests.Response:
        return self.call("POST", "/allocate", json=request)

    def grant(self, **request: Any) -> Any:
        reply = self.ask(**request)
        assert reply.ok, reply.text
        return reply.json()

    def wait_for_nodes(self, ready: int) -> None:
        wait_until(lambda: self.get("/cluster")["ready_nodes"] == ready, 60, what=f"{ready} ready nodes")

    def cli(self, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"PROMALLOC_URL": self.url} | options.pop("env", {})
        return subprocess.run(
            [*COMMAND, *arguments], env=environment, capture_output=True, text=True, timeout=120, **options
        )

    def _answers(self) -> bool:
        assert self.process and self.process.poll() is None, f"the allocator exited:\n{self.log}"
        try:
            return self.call("GET", "/-/healthy").ok
        except requests.ConnectionError:
            return False
