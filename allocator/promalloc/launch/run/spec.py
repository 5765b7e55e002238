"""Describes what to run and how, and refuses what could not work before any lease is taken."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from promalloc.launch.granted_lease import LaunchError
from promalloc.launch.ray import SERVICE_PORT_COUNT
from promalloc.launch.run.variables import VARIABLE_NAME, inherited_variables, reserved_reason
from promalloc.model.units import parse_duration, quoted

LAUNCHER_NAMES = ("env", "ray", "mpi")
DEFAULT_GRACE, DEFAULT_LINK_TIMEOUT, _DEFAULT_WARN_BEFORE = 30, 60, 60
_WARNING_SIGNALS = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU")


class JobSpec(NamedTuple):
    """A job, apart from its request. The runner stores it as JSON, so field names are part of that format."""

    command: Sequence[str]
    head_command: str | None = None
    env: Mapping[str, str] = {}  # those that the user named
    inherited: Mapping[str, str] = {}  # the caller's own variables, which all others override
    directory: str = "."
    launcher: str = "env"
    ssh: Sequence[str] = ("ssh",)
    always_ssh: bool = False
    grace: int = DEFAULT_GRACE
    link_timeout: int = DEFAULT_LINK_TIMEOUT
    signal: str | None = None  # such as USR1; it is sent `warn_before` seconds before the time limit
    warn_before: int = _DEFAULT_WARN_BEFORE
    umask: int | None = None
    # For the parts that a runner starts on its own machine: the variables of the login that submitted the
    # job, and whether its directory was there then.
    local_login: Mapping[str, str] = {}
    is_directory_local: bool = False

    def seconds_to_warning(self, max_runtime: float, seconds_left: float) -> int:
        """Returns how long from now the signal is due. A short job still gets half of its time."""
        return max(0, round(seconds_left - min(self.warn_before, max_runtime / 2)))


def job_spec(
    command: Sequence[str],
    env: Mapping[str, str | None],
    clean_env: bool = False,
    warning: str | None = None,
    **options: Any,
) -> JobSpec:
    """Returns a job that runs with this process's directory and variables, or raises LaunchError.

    In `env`, None copies this process's value. `warning` is the value of --signal. The options are fields of
    JobSpec, and None leaves one out.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("launcher", "env") not in LAUNCHER_NAMES:
        raise LaunchError(f"The launcher must be one of {', '.join(LAUNCHER_NAMES)}.")
    if given.get("launcher") != "env" and Path(command[0]).name in ("mpirun", "mpiexec"):
        raise LaunchError("promalloc starts mpirun itself: write --launcher mpi -- PROGRAM")
    if warning:
        given["signal"], given["warn_before"] = _parse_warning(warning)
    variables = _named_variables(env, given.get("launcher", "env"))
    if any("\0" in each for each in (*command, *variables.values())):
        raise LaunchError("An argument or a variable cannot contain a NUL character.")
    inherited = {} if clean_env else inherited_variables()
    return JobSpec(
        command, env=variables, inherited=inherited, directory=_working_directory(), umask=_umask(), **given
    )


def request_for(job: JobSpec, request: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the request with the launcher's defaults added, or raises LaunchError if the two conflict."""
    if request.get("dry_run"):
        raise LaunchError("A dry run starts nothing: use allocate --dry-run.")
    if job.head_command and not (job.launcher == "env" and request.get("head")):
        raise LaunchError("--head-command needs a head in the request, and the env launcher.")
    ports = {"ports": SERVICE_PORT_COUNT} if job.launcher == "ray" else {}
    return {**ports, "grace": f"{max(1, job.grace)}s", **request}


def _umask() -> int | None:
    """Reads the umask without setting it, which other threads would notice. Only Linux can do that."""
    with suppress(OSError):
        return int(re.findall(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[0], 8)
    return None


def _named_variables(given: Mapping[str, str | None], launcher: str) -> dict[str, str]:
    variables = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1")}
    for name, value in given.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise LaunchError("--env: write NAME or NAME=VALUE, with a name of letters, digits and _.")
        if reason := reserved_reason(name, launcher):
            raise LaunchError(f"--env cannot set {name}: {reason}.")
        if value is None and name not in os.environ:
            raise LaunchError(f"--env: {name} is not set here. Export it, or write {name}=VALUE.")
        variables[name] = os.environ[name] if value is None else value
    return variables


def _parse_warning(text: str) -> tuple[str, int]:
    """Parses NAME[@TIME]. As in Slurm, NAME may be a number or follow `B:`, and a bare TIME is seconds."""
    name, _, before = text.strip().partition("@")
    name = name.upper().removeprefix("B:").removeprefix("SIG")
    name = {str(signal.Signals[f"SIG{each}"].value): each for each in _WARNING_SIGNALS}.get(name, name)
    if name not in _WARNING_SIGNALS:
        raise LaunchError(f"--signal: {quoted(name)} is not one of {', '.join(_WARNING_SIGNALS)}.")
    try:
        seconds = parse_duration(re.sub("^[0-9]+$", r"\g<0>s", before)) if before else _DEFAULT_WARN_BEFORE
    except ValueError as error:
        raise LaunchError(f"--signal: {error}.") from None
    return name, ceil(seconds)


def _working_directory() -> str:
    """Returns the working directory with symlinks unresolved, since they may differ on other nodes."""
    try:
        named = Path(os.environ.get("PWD", ""))
        return str(named if named.is_absolute() and named.exists() and named.samefile(".") else Path.cwd())
    except OSError as error:
        raise LaunchError(f"The working directory cannot be used: {error.strerror}") from None
