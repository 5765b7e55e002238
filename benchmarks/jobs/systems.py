"""Starts each system with 8 slots on this machine, and yields a function that submits tasks to it."""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.exporters import equal_nodes
from benchmarks.rig import Program
from promalloc import Jobs
from promalloc.site.demo import simulated_exporters
from tests.support.allocator import Allocator
from tests.support.sshd import Logins

SLOTS = 8
PROMALLOC = str(Path(sys.executable).with_name("promalloc"))
SLURM_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "sinfo")
Submit = Callable[[str, int], object]  # is given a script for sh, and the number of tasks that run it

_SLURM_CONF = """\
ClusterName=bench
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MaxArraySize=10001
NodeName={host} NodeAddr=127.0.0.1 CPUs={slots}
PartitionName=all Nodes=ALL Default=YES
"""


def system_program(name: str) -> Path | None:
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return Path(found) if found else None


@contextmanager
def promalloc_site(folder: Path) -> Iterator[None]:
    """Runs an allocator and an sshd, and points this process's job commands at them."""
    (folder / "ssh").mkdir()
    logins = Logins(folder / "ssh", "127.0.0.1")
    with (
        simulated_exporters([replace(equal_nodes(1)[0], address="127.0.0.1")]) as targets,
        Allocator(folder / "allocator", "--scrape", *targets, rules="version: 1") as allocator,
        logins.serving("127.0.0.1"),
    ):
        allocator.wait_for_nodes(1)
        settings = {"PROMALLOC_URL": allocator.url, "PROMALLOC_SSH": str(logins.client)}
        folders = {"XDG_STATE_HOME": str(folder / "state"), "XDG_CONFIG_HOME": str(folder / "config")}
        with patch.dict(os.environ, settings | folders):
            try:
                yield
            finally:
                Jobs().stop_runner()


def promalloc(*options: str) -> Submit:
    """Use the result inside `promalloc_site`."""

    def submit(script: str, tasks: int) -> int:
        command = [PROMALLOC, "submit", "--gpus=1", f"--array=1-{tasks}", *options, "--", "sh", "-c", script]
        return int(subprocess.check_output(command))

    return submit


@contextmanager
def slurm(folder: Path) -> Iterator[Submit]:
    conf, key = folder / "slurm.conf", folder / "munge.key"
    conf.write_text(_SLURM_CONF.format(host=os.uname().nodename.split(".")[0], folder=folder, slots=SLOTS))
    key.write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    for name in ("state", "spool"):
        (folder / name).mkdir()

    def client(*command: str) -> str:
        return subprocess.check_output(command, env=os.environ | {"SLURM_CONF": str(conf)}, text=True)

    def submit(script: str, tasks: int) -> str:
        array = [f"--array=1-{tasks}"] if tasks > 1 else []
        return client("sbatch", f"--output={folder}/%j.out", *array, "--wrap", script)

    with ExitStack() as stack:

        def start(name: str, *arguments: str) -> Program:
            return stack.enter_context(Program(folder, system_program(name) or Path(name), *arguments))

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        munged = start("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
        munged.wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D", "-c", "-f", str(conf))
        start("slurmd", "-D", "-f", str(conf)).wait_for(lambda: client("sinfo", "-ho", "%t") == "idle\n")
        yield submit


@contextmanager
def hyperqueue(folder: Path) -> Iterator[Submit]:
    from hyperqueue import Job, LocalCluster  # an optional extra
    from hyperqueue.cluster import WorkerConfig

    with LocalCluster(str(folder), WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()

        def submit(script: str, tasks: int) -> object:
            job = Job(default_workdir=folder)
            for _ in range(tasks):
                job.program(["sh", "-c", script])
            return client.submit(job)

        yield submit


def xargs(script: str, tasks: int) -> None:
    subprocess.run(["xargs", f"-P{SLOTS}", "-n1", "sh", "-c", script], input=b"sh\n" * tasks, check=True)
