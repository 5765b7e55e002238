import contextlib
import errno
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from promalloc_exporter import names
from tests.support.exporter import running_exporter


@pytest.fixture
def start_exporter():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **keywords: stack.enter_context(running_exporter(*arguments, **keywords))


@pytest.fixture
def dgx(start_exporter):
    return start_exporter("dgx-h100")


@pytest.fixture
def listen():
    """Listens on a free job port, from the top of the range, since leases start at the bottom."""
    with contextlib.ExitStack() as stack:

        def start(host):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            for port in reversed(names.JOB_PORTS):
                try:
                    return stack.enter_context(socket.create_server((host, port), family=family))
                except OSError as error:
                    if error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                        pytest.skip(f"this machine has no {host}")
                    if error.errno != errno.EADDRINUSE:
                        raise
            pytest.fail("every job port is taken")

        yield start


@pytest.fixture
def start_program(tmp_path):
    """Starts a program with the given file name, which ignores its arguments and waits for input."""
    with contextlib.ExitStack() as stack:

        def start(name, *arguments, env=None):
            path = tmp_path / "bin" / name
            path.parent.mkdir(exist_ok=True)
            if not path.exists():
                path.symlink_to(shutil.which("sh"))
            command = [path, "-c", "echo ready; read line", *arguments]
            program = stack.enter_context(
                subprocess.Popen(command, env=env or {}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert program.stdout.readline() == b"ready\n"
            return program

        yield start


@pytest.fixture
def start_job():
    """Starts Python code in a process group of its own, and returns once that code has run."""
    jobs = []

    def start(code="", *arguments, lease=None):
        environment = {key: value for key, value in os.environ.items() if key != names.LEASE_VARIABLE}
        if lease is not None:
            environment[names.LEASE_VARIABLE] = lease
        program = f"import os, subprocess, sys, time\n{code}\nprint('ready', flush=True)\nsys.stdin.read()"
        job = subprocess.Popen(
            [sys.executable, "-S", "-c", program, *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        jobs.append(job)
        assert job.stdout.readline() == b"ready\n"
        return job

    yield start
    for job in jobs:
        with job:
            if job.returncode is None:
                os.killpg(job.pid, signal.SIGKILL)
