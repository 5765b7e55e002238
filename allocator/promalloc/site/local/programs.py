"""This machine's exporter and Prometheus, both on loopback."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import ceil
from pathlib import Path
from socket import socket
from typing import Any, NamedTuple

import yaml

from promalloc.model.addresses import local_address
from promalloc.site.local.child import Child, child, free_port
from promalloc.site.web_password import web_config
from promalloc.web.auth.token_file import private
from promalloc_exporter.names import DEFAULT_PORT

PROMETHEUS_PORT = 10837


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
    allocator: socket | None = None,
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
