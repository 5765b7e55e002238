"""Terminals, forwarded ports, leases that the user already holds, and the warning before the time limit."""

import json
import os
import pty
import re
import select
import socket
import sys
import termios
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.launch.stand_ins import HOSTILE, Call
from tests.support.allocator import COMMAND
from tests.support.ports import free_port
from tests.support.running import processes_of, served
from tests.support.waiting import wait_until

UNTIL_TOLD = "until [ -e go ]; do sleep 0.05; done"


class Screen:
    """A command on a terminal of its own, at which the test types."""

    def __init__(self, arguments, env, directory):
        self.ours, self.theirs = pty.openpty()
        termios.tcsetwinsize(self.ours, (30, 100))
        self.settings, self.text, self._seen = termios.tcgetattr(self.theirs), "", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        command = ["env", "--default-signal", "setsid", "--ctty", *COMMAND, *arguments]
        self.process = psutil.Popen(command, env=os.environ | env, cwd=directory, **streams)

    def type(self, keys, expect=None):
        os.write(self.ours, keys.encode())
        return expect and self.expect(expect)

    def expect(self, pattern):
        def shown():
            while select.select([self.ours], [], [], 0)[0]:
                self.text += os.read(self.ours, 1 << 16).decode()
            return re.compile(pattern).search(self.text, self._seen)

        try:
            found = wait_until(shown)
        except AssertionError:
            raise AssertionError(f"{pattern!r} is not in {self.text[self._seen :]!r}") from None
        self._seen = found.end()
        return found

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        for descriptor in (self.ours, self.theirs):
            with suppress(OSError):
                os.close(descriptor)


@pytest.fixture(params=["local", "ssh"])
def screen(request, cluster, logins, tmp_path):
    for each in cluster.nodes.values() if request.param == "local" else ():
        each.address = "127.0.0.1"
    cluster.scrape()
    with served(cluster) as url, ExitStack() as stack:

        def start(*arguments):
            env = {
                "PROMALLOC_URL": url,
                "PROMALLOC_SSH": str(logins.client),
                "SHELL": "/bin/sh",
                "PS1": "$ ",
                "MINE": "s3cret",
            }
            made = Screen(arguments, env, tmp_path)
            stack.callback(made.close)
            made.lease = made.expect(r"lease (\w+) on")[1]
            return made

        yield start


def test_a_shell_has_a_real_terminal(screen, cluster, tmp_path):
    shell = screen("shell", "--gpus", "2")
    shell.expect(r"[$#] ")
    shell.type('echo "<$CUDA_VISIBLE_DEVICES $MINE $PWD>"; stty size\r', rf"<0,1 s3cret {tmp_path}>\s+30 100")
    assert not any(
        "s3cret" in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])
    )
    termios.tcsetwinsize(shell.ours, (41, 77))
    shell.type("until stty size | grep 41; do sleep 0.1; done\r", "41 77")
    for key, answer in (("\x03", "status 130"), ("\x1a", "Stopped")):
        shell.type("sh -c 'echo u''p; exec sleep 600'\r", r"up\r")
        shell.type(key, r"[$#] ")
        shell.type("echo status $?; jobs\r", answer)
    shell.type("bg; exit 3\r")
    assert shell.process.wait(30) == 3
    assert termios.tcgetattr(shell.theirs) == shell.settings
    assert processes_of(shell.lease) == [] and cluster.gpus("gpu-1") == ["free"] * 8
    assert cluster.get(f"/leases/{shell.lease}")["exit_code"] == 3


def test_a_debugger_works_on_rank_0_beside_another_worker(screen):
    program = "import os; x = 6\nif os.environ['RANK'] == '0': breakpoint()\nprint('x is', x)"
    job = screen("run", "--pty", "--workers", "2", "--cpus", "1", "--", sys.executable, "-c", program)
    job.expect(r"\(Pdb\) ")
    job.type("x = 7 * x\r", r"\(Pdb\) ")
    job.type("c\r", "x is 42")
    assert job.process.wait(30) == 0 and "[1] x is 6\r" in job.text


def test_closing_the_terminal_ends_the_shell_and_its_lease(screen, cluster):
    shell = screen("shell", "--gpus", "1")
    shell.type("sleep 600 & echo u''p\r", r"up\r")
    os.close(shell.ours)
    shell.process.wait(30)
    assert processes_of(shell.lease) == [] and cluster.state_of({"lease": shell.lease}) == "released"
    assert list(Path("/tmp").glob("promalloc-*/job")) == []


def test_a_forwarded_port_leads_to_the_job_and_goes_with_it(run, tmp_path):
    here, there = free_port(), free_port()
    program = f"import socket; s = socket.create_server(('127.0.0.1', {there}))"
    program += "; print('up'); s.accept()[0].send(b'hi')"
    job = run(f"--cpus 1 --forward {here}:{there}", sys.executable, "-c", f"{program}; input()", stdin=-1)
    job.wait_for("up")
    with socket.create_connection(("127.0.0.1", here)) as connection:
        assert connection.recv(2) == b"hi"
    assert f"--forward OTHER_PORT:{here}" in run(f"--cpus 1 --forward {here}", "true").ends_with(1).err
    job.process.communicate(b"\n")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", here))


def test_a_lease_that_the_user_holds_is_used_and_kept(run, cluster):
    lease = cluster.grant(gpus=3, user="ann", ttl="4h")["lease"]
    for given in (lease, lease[:7]):
        job = run(f"--lease {given}", "printenv", "CUDA_VISIBLE_DEVICES", env={"LOGNAME": "ann"})
        assert job.ends_with(0).out == "0,1,2\n"
    assert "leave out the request" in run(f"--lease {lease} --gpus 1", "true").ends_with(2).err
    [kept] = cluster.get("/leases")["leases"]
    assert (kept["state"], kept["ttl_seconds"], kept["exit_code"]) == ("active", 4 * 3600, None)


def test_a_job_is_warned_before_its_limit_and_again_before_a_raised_one(run, cluster):
    job = run(
        "--cpus 1 --max-runtime 6s --signal usr1@3s", "sh", "-c", f"trap 'echo warned' USR1; {UNTIL_TOLD}"
    )
    job.wait_for("warned")
    assert cluster.http.post(f"/leases/{job.lease}/renew", json={"max_runtime": "10s"}).status_code == 200
    job.wait_for("warned", 2)
    assert "reached its max_runtime of 10 s" in job.ends_with(125).err
    assert cluster.get(f"/leases/{job.lease}")["end_reason"] == "its job reached its max_runtime"


@pytest.mark.parametrize("flags", ["--cpus 1", "--cpus 1 --clean-env"])
def test_a_job_gets_the_same_variables_wherever_it_lands(run, cluster, stand_ins, flags):
    env = {"MINE": HOSTILE, "LD_LIBRARY_PATH": "/opt/lib", "TMPDIR": "/tmp", "PROMALLOC_TOKEN": "s3cret"}

    def seen():
        job = run(flags, str(stand_ins.programs / "program"), env=env).ends_with(0)
        return {name: value for name, value in Call(*json.loads(job.out)).env.items() if name in env}

    remote = seen()
    for each in cluster.nodes.values():
        each.address = "127.0.0.1"
    cluster.scrape()
    assert remote == ({} if "clean" in flags else {"MINE": HOSTILE, "LD_LIBRARY_PATH": "/opt/lib"})
    assert seen() == remote | {"TMPDIR": "/tmp"}  # that belongs to this machine
