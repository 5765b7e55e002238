"""Runs `promalloc up` as a newcomer would, with its state and temporary files in one folder."""

import json
import os
import re
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.allocator import COMMAND
from tests.support.ports import free_port
from tests.support.tools import tool
from tests.support.waiting import wait_until


class Up:
    def __init__(self, process, output_file):
        self.process = process
        self.children = []
        self._output_file = output_file

    @property
    def output(self):
        return self._output_file.read_text()

    def shown(self, heading):
        return re.search(rf"(?m)^{heading} +(.*)", self.output)[1]

    def has_invited(self):
        assert self.process.poll() is None, self.output
        return "nodes --url" in self.output

    def try_printed(self, start):
        """Runs the printed command that has `start` in it, and returns its output."""
        command = re.search(rf"(?m)^  (.*{start}.*)", self.output)[1]
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        return subprocess.check_output(command, shell=True, text=True, env=environment, timeout=60)

    def try_request(self):
        return json.loads(self.try_printed("curl -s"))

    def living_children(self):
        return [child for child in self.children if _is_alive(child)]


@contextmanager
def running_up(directory, *arguments, prometheus=False, command=COMMAND, port=None):
    programs, output_file = directory / "path", directory / "up.log"
    programs.mkdir(exist_ok=True)
    if prometheus and not (programs / "prometheus").exists():
        (programs / "prometheus").symlink_to(tool("prometheus"))
    (directory / "tmp").mkdir(exist_ok=True)
    own = {"PATH": programs, "XDG_STATE_HOME": directory / "state", "TMPDIR": directory / "tmp"}
    with output_file.open("wb") as output:
        process = subprocess.Popen(
            [*command, "up", "--listen", f"127.0.0.1:{port or free_port()}", *arguments],
            cwd=directory,
            env=os.environ | own | {"PYTHONPATH": ""},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    up = Up(process, output_file)
    try:
        wait_until(up.has_invited, 120)
        up.children = psutil.Process(process.pid).children(recursive=True)
        yield up
    finally:
        process.kill()
        process.wait()
        for child in up.children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
