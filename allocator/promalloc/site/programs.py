"""This machine's exporter and Prometheus, both on loopback."""

import ctypes
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from promalloc.model.addresses import local_address
from promalloc.site.credentials import web_config
from promalloc.web.auth.token_file import private
from promalloc_exporter.names import DEFAULT_PORT

PROMETHEUS_PORT = 10837
_PR_SET_PDEATHSIG = 1
_START_TIMEOUT = 60


class ChildFailed(Exception):
    pass


class Child:
    def __init__(self, name: str, process: subprocess.Popen[bytes], port: int, log_file: Path) -> None:
        self.name = name
        self.address = f"127.0.0.1:{port}"
        self._process = process
        self._port = port
        self._log_file = log_file

    def check(self) -> None:
        if self._process.poll() is not None:
            last_line = self._log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ChildFailed(f"{self.name} has stopped; {self._log_file} ends with: {last_line}")

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while time.monotonic() < deadline:
            self.check()
            with suppress(OSError), socket.create_connection(("127.0.0.1", self._port), timeout=1):
                return
            time.sleep(0.05)
        raise ChildFailed(f"{self.name} does not listen after {_START_TIMEOUT} s: see {self._log_file}")


@contextmanager
def child(name: str, command: Sequence[str], port: int, log_file: Path) -> Iterator[Child]:
    # Its own session keeps Ctrl-C from it, so that we choose the order of stopping. On Linux the kernel
    # stops it if we are killed.
    die_with_parent = (
        partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
        if sys.platform == "linux"
        else None
    )
    with log_file.open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
    try:
        running = Child(name, process, port, log_file)
        running.wait_until_listening()
        yield running
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])


class Secrets(NamedTuple):
    """With tokens, these keep the machine's other users from reading what the allocator would not show."""

    allocator_token: str
    scrape_token_file: Path
    web_password_file: Path


def write_secret(path: Path, text: str) -> Path:
    with open(path, "w", opener=private) as file:
        file.write(text)
    return path


def exporter(directory: Path, usual_port: bool, secrets: Secrets | None) -> AbstractContextManager[Child]:
    port = free_port(DEFAULT_PORT if usual_port else 0)
    # -P keeps the current folder off the import path.
    command = [sys.executable, "-P", "-m", "promalloc_exporter", "--listen", f"127.0.0.1:{port}"]
    if secrets:
        command.append(f"--scrape-token-file={secrets.scrape_token_file}")
    return child("The exporter", command, port, directory / "exporter.log")


def prometheus(
    program: str,
    directory: Path,
    targets: Sequence[str],
    usual_port: bool,
    allocator: socket.socket | None = None,
    secrets: Secrets | None = None,
    tls: bool = False,
) -> AbstractContextManager[Child]:
    """Given the allocator's listener, it scrapes that too, as the dashboards need. `tls` is that one's."""
    # At most about 100 scrapes a second, since this one machine serves them, stores them and reads them back.
    interval = "2s" if len(targets) <= 100 else f"{15 * ceil(len(targets) / 1250)}s"
    jobs: list[dict[str, Any]] = [
        {"job_name": "promalloc", "static_configs": list(map(static_config, targets))}
    ]
    if secrets:
        jobs[0]["authorization"] = {"credentials_file": str(secrets.scrape_token_file.absolute())}
    if allocator:
        address = local_address(*allocator.getsockname()[:2])
        jobs.append({"job_name": "promalloc-allocator", "static_configs": [static_config(address)]})
        if secrets:
            write_secret(directory / "prometheus.token", secrets.allocator_token)
            jobs[-1]["authorization"] = {"credentials_file": "prometheus.token"}
        if tls:  # this process holds that port, and its certificate need not name a local address
            jobs[-1] |= {"scheme": "https", "tls_config": {"insecure_skip_verify": True}}
    config = {"global": {"scrape_interval": interval}, "scrape_configs": jobs}
    config_file, port = directory / "prometheus.yml", free_port(PROMETHEUS_PORT if usual_port else 0)
    config_file.write_text(yaml.safe_dump(config))
    command = [
        program,
        f"--config.file={config_file}",
        f"--storage.tsdb.path={directory / 'prometheus'}",
        "--storage.tsdb.retention.time=2d",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    if secrets:
        web = write_secret(directory / "web.yml", web_config(secrets.web_password_file.read_text()))
        command.append(f"--web.config.file={web}")
    return child("Prometheus", command, port, directory / "prometheus.log")


def static_config(target: str) -> dict[str, Any]:
    """`target` is HOST:PORT, with a path after it where several nodes share the port."""
    address, slash, path = target.partition("/")
    return {
        "targets": [address],
        "labels": {"__metrics_path__": f"{slash}{path}/metrics", "instance": target},
    }
