"""Runs the exporter and Prometheus as child processes on loopback, for `promalloc up`."""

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
from promalloc.store.private_files import private
from promalloc_exporter.names import DEFAULT_PORT

PROMETHEUS_PORT = 10837
_PR_SET_PDEATHSIG = 1
_START_TIMEOUT = 60


class ChildFailed(Exception):
    """A child process exited, or did not start listening in time."""


class Child:
    """A running child process that listens on a local port."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], port: int, log_file: Path) -> None:
        self.name = name
        self.address = f"127.0.0.1:{port}"
        self._process = process
        self._port = port
        self._log_file = log_file

    def check(self) -> None:
        """Raises ChildFailed if the process has exited."""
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
        raise ChildFailed(f"{self.name} is not listening after {_START_TIMEOUT} s: see {self._log_file}")


@contextmanager
def child(name: str, command: Sequence[str], port: int, log_file: Path) -> Iterator[Child]:
    """Starts a process, yields it once it listens on `port`, and stops it when the block ends."""
    # A new session shields the child from Ctrl-C, so that we control the order of shutdown. On Linux, the
    # kernel also stops the child if we are killed.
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
    """Returns the preferred port if it is free, and otherwise any free port."""
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])


class Secrets(NamedTuple):
    """The credentials that keep other local users from reading metrics, when the allocator needs tokens."""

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
    """Runs a Prometheus that scrapes `targets` for the length of the `with` block.

    Given the allocator's listening socket, it scrapes the allocator too, for the dashboards. `tls` says
    whether the allocator serves HTTPS.
    """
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
        if tls:  # skipping verification is safe: we own that port, and the certificate may not name it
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
    """Returns the `static_configs` entry for HOST:PORT, or HOST:PORT/PATH if nodes share a port."""
    address, slash, path = target.partition("/")
    return {
        "targets": [address],
        "labels": {"__metrics_path__": f"{slash}{path}/metrics", "instance": target},
    }
