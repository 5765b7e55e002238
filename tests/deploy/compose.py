"""Parses the Compose files with the real docker-compose."""

import json
import subprocess
from functools import cache
from typing import Any

from tests.support.tools import REPOSITORY, tool

BASE = ("docker-compose.yml",)
WITH_GPUS = (*BASE, "docker-compose.gpu.yml")

Service = dict[str, Any]


@cache
def services(files: tuple[str, ...] = BASE) -> dict[str, Service]:
    command = [tool("docker-compose"), *(f"--file={file}" for file in files), "config", "--format=json"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    found: dict[str, Service] = json.loads(done.stdout)["services"]
    return found


def option(service: Service, name: str) -> str:
    """Returns the value of `NAME=VALUE` in the service's command."""
    (value,) = (word.partition("=")[2] for word in service["command"] if word.startswith(f"{name}="))
    return str(value)


def mount_holding(service: Service, path: str) -> dict[str, Any]:
    """Returns the mount that contains a path in the container."""
    holding = [mount for mount in service["volumes"] if f"{path}/".startswith(f"{mount['target']}/")]
    assert len(holding) == 1, f"{path} lies in {len(holding)} mounts"
    return dict(holding[0])
