"""Delivers wrapper.sh and the part to a node.

The command line is fixed, and reads both from standard input. The login shell never sees the user's text, so
its quoting rules do not matter.
"""

import os
import re
import shlex
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from promalloc.launch.plan import assignments
from promalloc.launch.run.parts import JobPart
from promalloc_exporter.names import LEASE_ARGUMENT_PREFIX

# The wrapper's exit codes once no process is left. Neither ssh nor a shell uses them.
CLEAN_EXIT = 90
TIMED_OUT = 91  # the heartbeats stopped
KILLED = 2  # added to either if SIGKILL was needed

READ_AND_RUN = 'read -r line && eval "$line"'


class RunTimeouts(NamedTuple):
    """The values of --grace and --link-timeout, in seconds."""

    grace: int
    link_timeout: int


def command_line(lease: str) -> list[str]:
    """Returns the shell command to start on a node. Its last argument tells the exporter the lease."""
    return ["/bin/sh", "-c", READ_AND_RUN, "promalloc", LEASE_ARGUMENT_PREFIX + lease]


def first_line(part: JobPart, directory: str, timeouts: RunTimeouts, is_local: bool) -> bytes:
    """Returns the one line of shell code that defines the part and runs wrapper.sh."""
    settings = {
        "tag": part.tag,
        "marker": part.marker,
        "signal_filter": part.signal_filter,
        "directory": directory,
    }
    settings |= {**timeouts._asdict(), "clean_exit": CLEAN_EXIT, "timed_out": TIMED_OUT, "killed": KILLED}
    exports: list[str] = []
    if is_local:
        # The wrapper's variables are in lower case, and would replace inherited ones of the same name.
        inherited = {name: value for name, value in os.environ.items() if re.fullmatch("[a-z][a-z_]*", name)}
        exports += map(shlex.quote, assignments(inherited))
    elif path := os.environ.get("PATH"):
        exports.append(f'PATH={shlex.quote(path)}:"$PATH"')
    exports += map(shlex.quote, assignments(part.env))
    script = "\n".join(
        [
            *(f"{name}={shlex.quote(str(value))}" for name, value in settings.items()),
            f"set_environment() {{ export {' '.join(exports)}; }}",
            f"set -- {shlex.join(part.argv)}",
            _script(),
        ]
    )
    one_line = shlex.quote(script).replace("\n", "'\"$newline\"'")
    return os.fsencode(f"newline=$(printf '\\n.'); newline=${{newline%.}}; eval {one_line}\n")


@cache
def _script() -> str:
    return files(__package__).joinpath("wrapper.sh").read_text()
