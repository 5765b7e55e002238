"""Two hosts with their own names, addresses and sshd, on a bridge that leads nowhere else."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cluster import node
from tests.support.running import runs, served
from tests.support.sshd import Logins
from tests.support.tools import TOOLS, tool

HOSTS = {"gpu-1": "198.51.100.1", "gpu-2": "198.51.100.2"}


def shell(script, *inside):
    subprocess.run([*inside, "sh", "-ec", script], check=True)


@contextmanager
def host(name, address, hosts_file):
    """Yields a command that runs its arguments there."""
    setup = f'hostname {name} && mount --bind "$0" /etc/hosts && echo made && exec cat'
    command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", setup, hosts_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"made\n"
        inside = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "--mount"]
        shell(f"ip link add {name} up master switch type veth peer name eth0 netns {holder.pid}")
        shell(f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up", *inside)
        yield inside


@pytest.fixture(scope="session")
def logins(tmp_path_factory):
    routes = subprocess.check_output(["ip", "route", "show", "table", "all"])
    assert not routes, "These tests need a network namespace of their own: run make test-launchers"
    shell("ip link set lo up; ip link add switch up type bridge; ip address add 198.51.100.254/24 dev switch")
    made = Logins(tmp_path_factory.mktemp("ssh"))
    hosts_file = made.directory / "hosts"
    names = {"localhost": "127.0.0.1", **HOSTS}
    hosts_file.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    with ExitStack() as stack:
        for name, address in HOSTS.items():
            stack.enter_context(made.serving(address, stack.enter_context(host(name, address, hosts_file))))
        yield made


@pytest.fixture
def cluster(make_cluster):
    """The first GPU of gpu-1 is taken, so that the two hosts' grants differ."""
    made = make_cluster(*(node(name, 4, address=at, labels={"host": name}) for name, at in HOSTS.items()))
    made.grant(gpus=1, select={"host": "gpu-1"})
    return made


@pytest.fixture
def path(logins):
    folders = (
        logins.client.parent,
        TOOLS / "launchers/venv/bin",
        tool("mpirun").resolve().parent,
        os.defpath,
    )
    return ":".join(map(str, folders))


@pytest.fixture
def run(cluster, path, tmp_path):
    with served(cluster) as url, runs(tmp_path, PROMALLOC_URL=url, PATH=path) as start:
        yield start
