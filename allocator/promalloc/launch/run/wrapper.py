"""How wrapper.sh gets to a node: a fixed command line reads it, and the job, from standard input.

So a login shell sees none of the user's text, and its own rules for quoting do not matter.
"""

import os
import shlex
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from promalloc.launch.plan import assignments
from promalloc.launch.run.tasks import Task
from promalloc_exporter.names import LEASE_ARGUMENT_PREFIX

# Exit codes that neither ssh nor a shell gives.
ALL_GONE = 90
UNHEARD = 91


class Timing(NamedTuple):
    grace: int
    link_timeout: int


def command_line(lease: str) -> list[str]:
    return ["/bin/sh", "-c", 'read -r line && eval "$line"', "promalloc", LEASE_ARGUMENT_PREFIX + lease]


def first_line(task: Task, marker: str, directory: str, timing: Timing, path: str | None) -> bytes:
    """`path` goes before the node's own PATH."""
    settings = {"tag": task.tag, "marker": marker, "directory": directory, **timing._asdict()}
    settings |= {"all_gone": ALL_GONE, "unheard": UNHEARD}
    exports = [f'PATH={shlex.quote(path)}:"$PATH"'] if path else []
    exports += map(shlex.quote, assignments(task.env))
    script = "\n".join(
        [
            *(f"{name}={shlex.quote(str(value))}" for name, value in settings.items()),
            f"set_environment() {{ export {' '.join(exports)}; }}",
            f"set -- {shlex.join(task.argv)}",
            _script(),
        ]
    )
    one_line = shlex.quote(script).replace("\n", "'\"$newline\"'")
    return os.fsencode(f"newline=$(printf '\\n.'); newline=${{newline%.}}; eval {one_line}\n")


@cache
def _script() -> str:
    return files(__package__).joinpath("wrapper.sh").read_text()
