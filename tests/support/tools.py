"""Finds the programs that the tests drive, and fetches those that are not on the PATH.

`python -m tests.support.tools [NAME]...` fetches them into `.tools/`. Nothing here needs root.
"""

import fcntl
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / ".tools"


class MissingToolError(RuntimeError):
    pass


def _run(*command: str | Path, cwd: Path | None = None) -> None:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=200, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MissingToolError(f"{command[0]}: {error}") from error
    if done.returncode != 0:
        raise MissingToolError(f"{command[0]}: {(done.stderr or done.stdout).strip()[-500:]}")


def _unpack_debian(package: str, name: str) -> Path:
    root = TOOLS / "debian"
    program = root / "usr/bin" / name
    if program.exists():
        return program
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "lists/partial").mkdir(parents=True)
        # Lists of our own: the system's may be empty, and only root can update them.
        apt = ["apt-get", "-q", f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}"]
        _run(*apt, "update")
        _run(*apt, "download", package, cwd=work)
        for archive in work.glob("*.deb"):
            _run("dpkg-deb", "--extract", archive, root)
    return program


def _install_conda_forge(package: str, name: str) -> Path:
    prefix = TOOLS / "conda-forge" / package
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, package)
    return prefix / "bin" / name


Fetch = Callable[[str, str], Path]

# The packages that may hold each program, in the order to try them.
SOURCES: dict[str, list[tuple[Fetch, str]]] = {
    "prometheus": [(_unpack_debian, "prometheus"), (_install_conda_forge, "prometheus")],
    "promtool": [
        (_unpack_debian, "prometheus"),
        (_unpack_debian, "promtool"),
        (_install_conda_forge, "prometheus"),
    ],
    "prometheus-alertmanager": [(_unpack_debian, "prometheus-alertmanager")],
    "amtool": [(_unpack_debian, "prometheus-alertmanager")],
    "prometheus-node-exporter": [(_unpack_debian, "prometheus-node-exporter")],
    "victoria-metrics": [(_unpack_debian, "victoria-metrics")],
    "docker-compose": [(_install_conda_forge, "docker-compose")],
    "sshd": [(_install_conda_forge, "openssh")],
    "mpirun": [(_install_conda_forge, "openmpi")],
}
_ONLY_WHEN_ASKED = {"mpirun"}


def _fetch(name: str) -> Path:
    failures = []
    for fetch, package in SOURCES[name]:
        try:
            program = fetch(package, name)
            _run(program, "-V" if name == "sshd" else "--version")
        except MissingToolError as error:
            failures.append(f"\n  package {package}: {error}")
        else:
            return program
    raise MissingToolError(
        f"The tests need `{name}`. Put it on the PATH, or install micromamba so that they can fetch it. "
        f"Tried:{''.join(failures)}"
    )


@cache
def tool(name: str) -> Path:
    """The path of a program in SOURCES."""
    if installed := shutil.which(name):
        return Path(installed)
    link = TOOLS / "bin" / name
    link.parent.mkdir(parents=True, exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test workers fetch once
        if not link.exists():
            program = _fetch(name)
            link.unlink(missing_ok=True)
            link.symlink_to(".." / program.relative_to(TOOLS))
    return link


if __name__ == "__main__":
    try:
        for wanted in sys.argv[1:] or [name for name in SOURCES if name not in _ONLY_WHEN_ASKED]:
            print(f"{wanted}: {tool(wanted)}")
    except MissingToolError as missing:
        sys.exit(str(missing))
