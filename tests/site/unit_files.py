"""Reads ExecStart as systemd does, for the syntax that the units use."""

import re
import shlex


def command_of(unit):
    (line,) = re.findall(r"(?m)^ExecStart=(.*)", unit)
    assert not re.search(r"[%$]", re.sub(r"%%|\$\$", "", line)), f"systemd would expand a part of {line}"
    return [word.replace("%%", "%").replace("$$", "$") for word in shlex.split(line)]
