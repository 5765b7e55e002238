"""Programs that only record how they were called, and text that a shell would act on."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

HOSTILE = "a b'\"; touch pwned; $(touch pwned) `touch pwned` * \\ é"
_RECORDER = """\
#!{python} -IS
import json, os, sys
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)]))
"""


class Call(NamedTuple):
    argv: list[str]
    env: dict[str, str]

    @property
    def flags(self):
        return dict(word[2:].split("=", 1) for word in self.argv if word.startswith("--") and "=" in word)


class StandIns:
    def __init__(self, directory):
        self._directory = directory
        self.programs = directory / "stand-ins"
        self.programs.mkdir()
        for name in ("torchrun", "ray", "mpirun", "docker", "python", "python3", "program"):
            self.write(name, _RECORDER.format(python=sys.executable))
        self.path = f"{self.programs}:{os.defpath}"

    def write(self, name, text):
        (self.programs / name).write_text(text)
        (self.programs / name).chmod(0o755)

    def call(self, argv, **env):
        printed = subprocess.check_output(argv, cwd=self._directory, env={"PATH": self.path, **env})
        assert not (self._directory / "pwned").exists()
        return Call(*json.loads(printed))

    def run(self, member, name, *added):
        """Runs the shell form of a member's command, which must do what `argv` and `env` say."""
        [command] = [each for each in member["commands"] if each["name"] == name]
        call = self.call(["sh", "-c", f'{command["shell"]} "$@"', "sh", *added])
        assert call.argv == [*command["argv"], *added]
        assert member["env"].items() <= call.env.items()
        return call
