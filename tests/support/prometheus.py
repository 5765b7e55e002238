"""A real Prometheus on a loopback port."""

import os
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import requests
import trustme
import yaml

from promalloc.site.programs import static_config
from tests.support.ports import free_port
from tests.support.tools import tool
from tests.support.waiting import wait_until

# `make test-prometheus3` sets this to another program that tests.support.tools knows.
PROGRAM = os.environ.get("TEST_PROMETHEUS", "prometheus")

# Prometheus takes passwords only as bcrypt hashes, so the one pair is fixed.
USER = "promalloc"
PASSWORD = "secret"
_PASSWORD_HASH = "$2b$04$IBp/iPbZiEYcseXsdsdBaeJ7MY8xNekfUrwue6dIrgp5ayRcNuspG"


@dataclass(frozen=True)
class Target:
    address: str  # HOST:PORT
    labels: Mapping[str, str] = field(default_factory=dict)
    job: str = "promalloc"

    @classmethod
    def simulated(cls, address: str, job: str = "promalloc", /, **labels: str) -> Self:
        """`address` is HOST:PORT/PATH, as `simulated_exporters` gives it."""
        config = static_config(address)
        return cls(config["targets"][0], config["labels"] | labels, job)


@dataclass(frozen=True)
class Sample:
    labels: dict[str, str]
    value: float


class QueryError(AssertionError):
    pass


class Prometheus:
    """Runs inside `with`. Stopped or killed, it starts again on the same port and data.

    A target may be given as plain `HOST:PORT`. With `basic_auth` it demands USER and PASSWORD. With `tls`
    its certificate is signed by `ca_file`. `config` adds top-level keys to its configuration.
    """

    def __init__(
        self,
        directory: Path,
        targets: Iterable[Target | str] = (),
        *,
        scrape_interval: float = 0.5,
        basic_auth: bool = False,
        tls: bool = False,
        route_prefix: str = "",
        flags: Sequence[str] = (),
        config: Mapping[str, Any] | None = None,
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}{route_prefix}"
        self.ca_file = directory / "ca.pem"
        self.log_file = directory / "prometheus.log"
        self._scrape_interval = f"{round(scrape_interval * 1000)}ms"
        self._flags = flags
        self._config = config or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.headers["Connection"] = "close"  # a kept connection would not outlive a restart
        self._write_web_config(basic_auth, tls)
        self.set_targets(targets)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        """Returns once queries are answered. The first sample comes some five seconds later."""
        assert self._process is None, "Prometheus is already running"
        command = [
            str(tool(PROGRAM)),
            f"--config.file={self.directory / 'prometheus.yml'}",
            f"--storage.tsdb.path={self.directory / 'data'}",
            f"--web.config.file={self.directory / 'web.yml'}",
            f"--web.listen-address=127.0.0.1:{self.port}",
            f"--web.external-url={self.url}",
            "--web.enable-lifecycle",
            *self._flags,
        ]
        with self.log_file.open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_until(self._is_ready, 60, what="Prometheus to be ready")
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """It neither scrapes nor answers inside the block."""
        assert self._process is not None
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def set_targets(self, targets: Iterable[Target | str]) -> None:
        """Reloads a running Prometheus; a stopped one reads the targets when it starts."""
        jobs: dict[str, list[dict[str, Any]]] = {}
        for given in targets:
            target = Target(given) if isinstance(given, str) else given
            jobs.setdefault(target.job, []).append({"targets": [target.address], "labels": {**target.labels}})
        config = {
            "global": {
                "scrape_interval": self._scrape_interval,
                "evaluation_interval": self._scrape_interval,
            },
            "scrape_configs": [{"job_name": job, "static_configs": groups} for job, groups in jobs.items()],
            **self._config,
        }
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        if self._process is not None:
            reply = self._http.post(f"{self.url}/-/reload", timeout=30)
            assert reply.ok, reply.text

    def query(self, expression: str) -> list[Sample]:
        """The result of an instant query that gives a vector."""
        reply = self._http.post(f"{self.url}/api/v1/query", data={"query": expression}, timeout=30)
        if not reply.ok:
            raise QueryError(f"{expression}: {reply.text}")
        return [Sample(row["metric"], float(row["value"][1])) for row in reply.json()["data"]["result"]]

    def wait_for(self, expression: str, timeout: float = 30) -> list[Sample]:
        """The first result of the query that is not empty."""
        return wait_until(lambda: self.query(expression), timeout, what=expression)

    def _write_web_config(self, basic_auth: bool, tls: bool) -> None:
        web: dict[str, Any] = {}
        if basic_auth:
            web["basic_auth_users"] = {USER: _PASSWORD_HASH}
            self._http.auth = (USER, PASSWORD)
        if tls:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(self.ca_file)
            server = self.directory / "server.pem"
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server)
            web["tls_server_config"] = {"cert_file": str(server), "key_file": str(server)}
            self._http.verify = str(self.ca_file)
        (self.directory / "web.yml").write_text(yaml.safe_dump(web))

    def _is_ready(self) -> bool:
        assert self._process is not None
        assert self._process.poll() is None, f"Prometheus exited:\n{self.log_file.read_text()[-2000:]}"
        try:
            return self._http.get(f"{self.url}/-/ready", timeout=5).ok
        except (requests.ConnectionError, requests.Timeout):
            return False

    def _end(self, how: signal.Signals) -> None:
        if self._process is not None:
            self._process.send_signal(how)
            self._process.wait(60)
            self._process = None
