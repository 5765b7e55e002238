"""The real torchrun, Ray and mpirun on CPU, across two hosts. The GPUs are made up."""

import json
import re
import shlex
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.running import is_alive, kill_processes_of, processes_of
from tests.support.tools import tool
from tests.support.waiting import wait_until

JOBS = Path(__file__).with_name("jobs")
GIB = 1 << 30
FOUR_RANKS = [
    "rank 0 on gpu-1 [1,2] sum 10",
    "rank 1 on gpu-1 [1,2] sum 10",
    "rank 2 on gpu-2 [0,1] sum 10",
    "rank 3 on gpu-2 [0,1] sum 10",
]
RAY_REPORT = {
    "resources": {
        "CPU": 4,
        "GPU": 4,
        "memory": 2 * (GIB - GIB * 3 // 10),
        "object_store_memory": 2 * (GIB * 3 // 10),
    },
    "gpus": [["gpu-1", "1"], ["gpu-1", "2"], ["gpu-2", "0"], ["gpu-2", "1"]],
}


def ranks(output):
    return sorted(re.findall(r"rank \d on .*", output))


def ray_report(output):
    return json.loads(re.search(r"report (.*)", output)[1])


def listening_ports(lease):
    """Those that another host could reach. Ray's processes rename themselves, so go by descent."""
    family = [each for parent in processes_of(lease) for each in (parent, *parent.children(recursive=True))]
    ports = set()
    for process in set(family):
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            enter = ["nsenter", f"--target={process.pid}", "--net"]
            table = subprocess.run([*enter, "ss", "-Hltnp"], capture_output=True, text=True).stdout
            own = [line.split()[3] for line in table.splitlines() if f"pid={process.pid}," in line]
            ports |= {int(address.rpartition(":")[2]) for address in own if "127.0.0.1" not in address}
    return ports


def mpi_sum():
    """mpi4py must load the library that goes with this mpirun."""
    library = tool("mpirun").resolve().parents[1] / "lib"
    return ["env", f"LD_LIBRARY_PATH={library}", "python", str(JOBS / "mpi_sum.py")]


@pytest.fixture
def follow(cluster, logins, path):
    """Starts a command of a recipe on each member that has it, as a person with ssh would."""
    settings = f"PATH={shlex.quote(path)} RAY_AUTH_MODE=token RAY_AUTH_TOKEN=only-for-this-test"
    with ExitStack() as stack:

        def start(lease, kind, name, *added):
            stack.callback(kill_processes_of, lease["lease"])
            return [
                subprocess.Popen(
                    [logins.client, member["address"], f"{settings} {command['shell']} {shlex.join(added)}"],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                for member in cluster.get(f"/leases/{lease['lease']}/launch/{kind}")["members"]
                for command in member["commands"]
                if command["name"] == name
            ]

        yield start


def output_of(processes):
    printed = "".join(process.communicate()[0] for process in processes)
    assert {process.returncode for process in processes} == {0}, printed
    return printed


def test_torchrun_through_run(run):
    job = run("--workers 2 --gpus 2", "torchrun", JOBS / "all_reduce.py").ends_with(0)
    assert ranks(job.out) == FOUR_RANKS
    assert processes_of(job.lease) == []


def test_torchrun_from_the_recipe(cluster, follow):
    workers = follow(cluster.grant(workers=2, gpus=2), "torchrun", "job", str(JOBS / "all_reduce.py"))
    assert ranks(output_of(workers)) == FOUR_RANKS


def test_two_plain_pytorch_jobs_share_the_hosts_and_do_not_meet(run):
    jobs = [run("--workers 2 --gpus 1", "python", JOBS / "all_reduce.py") for _ in range(2)]
    assert [job.ends_with(0).out.count("sum 3") for job in jobs] == [2, 2]


def test_ray_through_run(run):
    flags = "--workers 2 --gpus 2 --cpus 2 --memory 1GiB --launcher ray"
    job = run(flags, "python", JOBS / "ray_report.py").ends_with(0)
    assert ray_report(job.out) == RAY_REPORT
    assert processes_of(job.lease) == []


def test_ray_from_the_recipe_has_only_leased_ports_beside_another_cluster(cluster, follow, run):
    other = run("--cpus 1 --memory 1GiB --select host=gpu-1 --launcher ray", "sh", "-c", "echo up; sleep 600")
    other.wait_for("up\n")
    lease = cluster.grant(workers=2, gpus=2, cpus=2, memory="1GiB", ports=20)
    starts = follow(lease, "ray", "start")
    output_of(follow(lease, "ray", "wait"))
    assert (
        ray_report(output_of(follow(lease, "ray", "job", "python", str(JOBS / "ray_report.py"))))
        == RAY_REPORT
    )
    ports = listening_ports(lease["lease"])
    assert ports and ports <= {port for member in lease["members"] for port in member["ports"]}
    assert [each.poll() for each in (other.process, *starts)] == [None] * 3


def test_rays_head_offers_nothing_to_tasks(run):
    flags = "--workers 2 --gpus 2 --cpus 2 --memory 1GiB --head --launcher ray"
    report = ray_report(run(flags, "python", JOBS / "ray_report.py").ends_with(0).out)
    assert report["gpus"] == RAY_REPORT["gpus"]
    assert all(
        report["resources"][name] == RAY_REPORT["resources"][name] for name in ("CPU", "GPU", "memory")
    )


def test_colocated_workers_beside_a_head_all_reduce(run):
    job = run(
        "--workers 2 --gpus 1 --colocate --head --select host=gpu-2", "torchrun", JOBS / "all_reduce.py"
    )
    assert ranks(job.ends_with(0).out) == ["rank 0 on gpu-2 [0] sum 3", "rank 1 on gpu-2 [1] sum 3"]


def test_mpi_through_run(run):
    job = run("--workers 2 --gpus 2 --launcher mpi", *mpi_sum()).ends_with(0)
    assert ranks(job.out) == FOUR_RANKS
    assert processes_of(job.lease) == []


def test_mpi_needs_no_ssh_between_nodes_and_gives_its_input_to_rank_0(run, logins, path):
    without_ssh = path.removeprefix(f"{logins.client.parent}:")
    flags = f"--workers 2 --gpus 1 --launcher mpi --ssh {logins.client}"
    job = run(flags, "sh", "-c", 'echo "$RANK: $(cat)"', env={"PATH": without_ssh}, stdin=subprocess.PIPE)
    job.process.communicate(b"input")
    assert sorted(job.ends_with(0).out.splitlines()) == ["[mpirun] 0: input", "[mpirun] 1: "]


@pytest.mark.parametrize("ending", ["ctrl-c", "lost lease"])
def test_mpi_ranks_have_time_to_save(run, cluster, ending):
    script = "trap 'sleep 4; echo saved; exit 0' INT TERM; echo up; while :; do sleep 1; done"
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    job = run("--workers 2 --gpus 2 --ttl 1s --launcher mpi", "sh", "-c", script, preexec_fn=heed)
    job.wait_for("up\n", 4)
    if ending == "ctrl-c":
        job.process.send_signal(signal.SIGINT)
    else:
        cluster.release({"lease": job.lease})
    job.process.wait(60)
    assert job.out.count("saved") == 4, job.err
    assert processes_of(job.lease) == []


def test_mpi_ends_with_the_code_of_a_rank_that_fails(run):
    run("--workers 2 --gpus 1 --launcher mpi", "sh", "-c", "[ $RANK = 0 ] && sleep 600; exit 7").ends_with(7)


def test_mpi_from_the_recipe(cluster, follow):
    assert ranks(output_of(follow(cluster.grant(workers=2, gpus=2), "mpi", "job", *mpi_sum()))) == FOUR_RANKS


@pytest.mark.parametrize(
    ("launcher", "start", "count"),
    [("env", ["torchrun", "--no-python"], 4), ("ray", [], 1), ("mpi", [], 4)],
    ids=["torchrun", "ray", "mpi"],
)
def test_sigkill_leaves_nothing_of_a_real_launcher(run, launcher, start, count):
    def on_the_hosts():
        servers = [each for each in psutil.Process().children() if each.name() == "sshd"]
        return [process for server in servers for process in server.children(recursive=True)]

    flags = f"--workers 2 --gpus 2 --memory 1GiB --grace 2s --launcher {launcher}"
    job = run(flags, *start, "sh", "-c", "trap '' TERM; echo waiting; sleep 600")
    job.wait_for("waiting\n", count)
    processes = on_the_hosts() + processes_of(job.lease)
    assert len(processes) > count
    job.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), what="every process to go")
