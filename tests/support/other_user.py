"""Runs a command as a real Unix user who is not root. Only root can use this."""

import os
import shlex
import shutil
import stat
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.tools import REPOSITORY, TOOLS


def _first_closed_folder(path):
    return next((each for each in reversed(path.parents) if not each.stat().st_mode & stat.S_IXOTH), None)


@contextmanager
def other_user(uid):
    """Yields a new home, and a command that runs its arguments as that home's user.

    They run in a mount namespace of their own, in which the user has an account, and can reach Python and the
    checkout even if those are inside root's home.
    """
    folder = Path(tempfile.mkdtemp(prefix="promalloc-user-"))
    try:
        folder.chmod(0o755)
        home, name = folder / "home", f"user{uid}"
        home.mkdir(mode=0o755)
        os.chown(home, uid, uid)
        (folder / "passwd").write_text(f"{name}:*:{uid}:{uid}::{home}:/bin/sh\n")
        needed = {Path(each).resolve() for each in (sys.base_prefix, REPOSITORY, TOOLS)}
        hidden = [path for path in sorted(needed) if _first_closed_folder(path)]
        steps = [["mount", "--bind", folder / "passwd", "/etc/passwd"]]
        for number, path in enumerate(hidden):
            (folder / str(number)).mkdir()
            steps.append(["mount", "--rbind", path, folder / str(number)])
        steps += [
            ["mount", "-t", "tmpfs", "-omode=755", "none", top]
            for top in set(map(_first_closed_folder, hidden))
        ]
        for number, path in enumerate(hidden):
            steps += [["mkdir", "-p", path], ["mount", "--rbind", folder / str(number), path]]
        script = "; ".join(shlex.join(map(str, step)) for step in steps) + '; cd "$0"; exec "$@"'
        user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        variables = [
            "env",
            "-uXDG_STATE_HOME",
            "-uXDG_CONFIG_HOME",
            f"HOME={home}",
            f"USER={name}",
            f"LOGNAME={name}",
        ]
        yield home, ["unshare", "--mount", "sh", "-ec", script, str(home), *user, *variables]
    finally:
        shutil.rmtree(folder, ignore_errors=True)
