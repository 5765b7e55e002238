"""Writes the shell code that runs a part on its node.

The command line is fixed, and reads that code from standard input. The login shell never sees the user's
text, so its quoting rules do not matter, and no value appears in a list of processes.
"""

import os
import re
import shlex
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from promalloc.launch.plan import assignments
from promalloc.launch.run.parts import JobPart
from promalloc.launch.run.spec import JobSpec
from promalloc_exporter.names import LEASE_ARGUMENT_PREFIX

# The wrapper's exit codes once no process is left. Neither ssh nor a shell uses them.
CLEAN_EXIT = 90
TIMED_OUT = 91  # the heartbeats stopped
KILLED = 2  # added to either if SIGKILL was needed

READ_AND_RUN = 'read -r line && eval "$line"'
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"


def command_line(lease: str) -> list[str]:
    """Returns the shell command to start on a node. Its last argument tells the exporter the lease."""
    return ["/bin/sh", "-c", READ_AND_RUN, "promalloc", LEASE_ARGUMENT_PREFIX + lease]


def terminal_command_line(lease: str, part: JobPart) -> list[str]:
    """Returns the command for a second login, with a terminal, that takes the part from its wrapper."""
    script = '[ -O "$0" ] && . "$0/job"'
    return ["/bin/sh", "-c", script, _terminal_folder(part), LEASE_ARGUMENT_PREFIX + lease]


def first_line(part: JobPart, job: JobSpec, is_local: bool) -> bytes:
    """Returns the one line of shell code that defines the part and runs attached.sh."""
    common = definitions(part, job, is_local) + script(__package__, "wrapper.sh")
    settings = {"marker": part.marker, "link_timeout": job.link_timeout, "terminal": ""}
    if part.has_terminal:
        in_terminal = f"{{\n{common}{script(__package__, 'terminal.sh')}}}"
        settings |= {"terminal": _terminal_folder(part), "terminal_script": in_terminal}
    code = shell_variables(settings) + common + script(__package__, "attached.sh")
    one_line = shlex.quote(code).replace("\n", "'\"$newline\"'")
    return os.fsencode(f"newline=$(printf '\\n.'); newline=${{newline%.}}; eval {one_line}\n")


def definitions(part: JobPart, job: JobSpec, is_local: bool) -> str:
    """Returns the shell code that defines all that wrapper.sh needs, and sets "$@" to the part's command."""
    settings = {
        "tag": part.tag,
        "signal_filter": part.signal_filter,
        "warning_signal": job.signal or "",
        "directory": job.directory,
        "needs_directory": "yes" * (is_local and job.is_directory_local),
        "job_umask": "" if job.umask is None else f"{job.umask:03o}",
        "grace": job.grace,
        "clean_exit": CLEAN_EXIT,
        "timed_out": TIMED_OUT,
        "killed": KILLED,
    }
    inherited = {**job.local_login, **job.inherited} if is_local else dict(job.inherited)
    if is_local:
        inherited.setdefault("PATH", _DEFAULT_PATH)
    path = None if is_local else inherited.pop("PATH", None)
    exports = [f'PATH={shlex.quote(path)}:"$PATH"'] if path else []
    exports += map(shlex.quote, assignments({**inherited, **part.env}))
    return (
        f"{shell_variables(settings)}set_environment() {{ export {' '.join(exports)}; }}\n"
        f"set -- {shlex.join(part.argv)}\n"
    )


def shell_variables(values: Mapping[str, object]) -> str:
    return "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in values.items())


@cache
def script(package: str, name: str) -> str:
    """Reads a shell script from a package, and drops its comment lines so that less is sent to nodes."""
    return re.sub(r"(?m)^ *(#.*)?\n", "", files(package).joinpath(name).read_text())


def _terminal_folder(part: JobPart) -> str:
    return f"/tmp/{part.marker}"
