"""What `promalloc run` starts, and what it prints. Members start through a real sshd."""

import json
import subprocess

import psutil
import pytest

from promalloc.launch.granted_lease import parse_lease
from promalloc.launch.run.parts import job_parts
from promalloc.launch.run.spec import LAUNCHER_NAMES, JobSpec
from promalloc.launch.run.variables import reserved_reason
from promalloc.site.demo import Process
from promalloc_exporter import names
from tests.launch.stand_ins import HOSTILE, Call
from tests.support.cluster import node
from tests.support.exporter import running_exporter
from tests.support.running import processes_of, runs, served
from tests.support.waiting import wait_until


def calls(run):
    labelled = (line.split(" ", 1) for line in run.out.splitlines())
    return {label: Call(*json.loads(text)) for label, text in labelled}


def test_torchrun_needs_no_flags(run, cluster, stand_ins):
    job = run("--workers 2 --gpus 8", "torchrun", "train.py", env={"PATH": stand_ins.path}).ends_with(0)
    lease, seen = cluster.get(f"/leases/{job.lease}"), calls(job)
    for rank in "01":
        call = seen[f"[{rank}]"]
        assert call.argv == ["torchrun", "train.py"] and "SSH_CONNECTION" in call.env
        assert call.env.items() >= {
            ("PET_NNODES", "2"),
            ("PET_NODE_RANK", rank),
            ("PET_NPROC_PER_NODE", "8"),
            ("PET_RDZV_BACKEND", "static"),
            ("PET_MASTER_ADDR", lease["head"]["address"]),
            ("PET_MASTER_PORT", str(lease["head"]["port"])),
            ("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"),
            ("PROMALLOC_LEASE", job.lease),
        }
    assert (lease["state"], lease["ttl_seconds"]) == ("released", 120)
    assert cluster.gpus("gpu-1") == ["free"] * 8
    assert processes_of(job.lease) == []


def test_arguments_variables_and_the_directory_arrive_as_they_are(run, stand_ins, tmp_path):
    words = [HOSTILE, "", "two\nlines\n", "--", "--help", "$newline", "\udcff", "x" * 100_000]
    directory = tmp_path / HOSTILE
    directory.mkdir()
    flags = ["--cpus", "1", "--env", f"GIVEN={HOSTILE}\n", "--env", "PASSED"]
    env = {"PATH": stand_ins.path, "PASSED": HOSTILE, "SSH_AUTH_SOCK": "/mine"}
    call = Call(*json.loads(run(flags, "program", *words, env=env, cwd=directory).ends_with(0).out))
    assert call.argv == ["program", *words]
    assert (call.env["GIVEN"], call.env["PASSED"]) == (f"{HOSTILE}\n", HOSTILE)
    assert call.env["PWD"] == str(directory) and "SSH_AUTH_SOCK" not in call.env
    assert list(tmp_path.rglob("pwned")) == []


def test_this_machine_needs_no_ssh_and_its_job_gets_no_token(make_cluster, stand_ins, tmp_path):
    cluster = make_cluster(node(HOSTILE, address="127.0.0.1"))
    env = {"PATH": stand_ins.path, "PROMALLOC_SSH": "false", "PROMALLOC_TOKEN": "s3cret", "INHERITED": "1"}
    with served(cluster) as url, runs(tmp_path, PROMALLOC_URL=url, **env) as run:
        job = run("--cpus 1", "program").ends_with(0)
        assert Call(*json.loads(job.out)).env["INHERITED"] == "1"
        assert "s3cret" not in job.out + job.err
        run("--cpus 1 --always-ssh", "program").ends_with(125)


def test_ray_members_share_a_secret_that_is_in_no_command_line(run, stand_ins):
    stand_ins.write("ray", '#!/bin/sh\necho "secret $RAY_AUTH_TOKEN"; exec sleep 600\n')
    job = run("--workers 2 --gpus 1 --launcher ray", "ray", env={"PATH": stand_ins.path})
    [secret] = set(job.wait_for(r"secret (\w{32,})\n", 3))
    assert not any(
        secret in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])
    )


def test_a_head_command_runs_until_the_workers_have_finished(run):
    flags = ["--head", "--cpus", "1", "--head-command", "echo $PROMALLOC_HEAD_PORT; touch up; sleep 600"]
    job = run(flags, "sh", "-c", "until [ -e up ]; do sleep 0.05; done; echo $MASTER_PORT").ends_with(0)
    assert {line.split()[0] for line in job.out.splitlines()} == {"[head]", "[0]"}
    assert all(line.split()[1].isdecimal() for line in job.out.splitlines())
    assert processes_of(job.lease) == []


def test_lines_are_whole_and_labelled_on_their_own_stream(run):
    job = run("--workers 2 --cpus 1", "sh", "-c", "seq 20000; echo warning >&2; printf unfinished")
    lines = job.ends_with(0).out.splitlines()
    for label in ("[0] ", "[1] "):
        own = [line.removeprefix(label) for line in lines if line.startswith(label)]
        assert own == [*map(str, range(1, 20001)), "unfinished"]
    assert sorted(job.err.splitlines()[1:]) == ["[0] warning", "[1] warning"]


def test_one_workers_output_is_passed_on_unchanged(run, tmp_path):
    data = bytes(range(256)) * 1000 + b"x" * 200_000
    (tmp_path / "data").write_bytes(data)
    job = run("--cpus 1", "cat", "data", "-", stdout=subprocess.PIPE)
    assert job.process.communicate()[0] == data
    job.ends_with(0)


def test_the_exporter_credits_a_job_that_has_cleared_its_environment(run):
    job = run("--cpus 1", "env", "-i", "/bin/sh", "-c", "echo up $$; exec sleep 600")
    [pid] = job.wait_for(r"up (\d+)")
    with running_exporter("dgx-h100", lines=[f"gpu.0.compute_processes={pid}:1024"]) as exporter:
        metrics = exporter.scrape_until(lambda seen: seen.series(names.USAGE_GPU_PROCESSES))
    assert metrics.value(names.USAGE_GPU_PROCESSES, lease=job.lease) == 1


def test_many_logins_do_not_overrun_one_sshd(run):
    job = run("--workers 24 --cpus 1 --colocate", "sh", "-c", "echo $RANK")
    assert sorted(job.ends_with(0).out.splitlines()) == sorted(f"[{rank}] {rank}" for rank in range(24))


@pytest.mark.parametrize("launcher", LAUNCHER_NAMES)
def test_every_variable_that_a_launcher_sets_is_reserved(cluster, launcher):
    parts = job_parts(parse_lease(cluster.grant(workers=2, gpus=1)), JobSpec(["true"], launcher=launcher), "")
    free = {name for part in parts for name in part.env if not reserved_reason(name, launcher)}
    assert free <= {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"}


def test_a_local_job_inherits_no_rank_and_keeps_variables_named_like_the_wrapper_s(run, cluster, stand_ins):
    for each in cluster.nodes.values():
        each.address = "127.0.0.1"
    cluster.scrape()
    env = {"PATH": stand_ins.path, "LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "7", "line": "mine"}
    seen = Call(*json.loads(run("--gpus 4 --env tag=v1", "program", env=env).ends_with(0).out)).env
    assert not seen.keys() & {"LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"}
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["line"], seen["tag"]) == ("0,1,2,3", "mine", "v1")
    assert seen["PROMALLOC_RUN"].isdecimal()


def test_an_intruder_is_reported_once(run, cluster, tmp_path):
    job = run("--gpus 8 --node gpu-1 --ttl 1s", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.05; done")
    job.wait_for("up")
    cluster.nodes["gpu-1"].gpus[3].processes.append(Process("eve", 1 << 30))
    cluster.scrape(after=0.5)
    wait_until(lambda: "GPU 3 of gpu-1 belongs to this lease, but user eve has 1 process" in job.err)
    for _ in range(2):
        cluster.now += 1
        wait_until(lambda: cluster.service.store.lease(job.lease).expires_at > cluster.now + 0.5)
    (tmp_path / "go").touch()
    assert job.ends_with(0).err.count("user eve") == 1


def test_a_missing_program_is_named(run):
    assert "no-such-program" in run("--cpus 1", "no-such-program").ends_with(127).err


def test_nothing_starts_unless_every_node_answers(run, cluster, logins, stand_ins, tmp_path):
    stand_ins.write("ssh", f'#!/bin/sh\ncase "$*" in *100.2*) exit 255;; esac\nexec {logins.client} "$@"\n')
    job = run(f"--workers 2 --gpus 8 --ssh {stand_ins.programs}/ssh", "touch", "started").ends_with(125)
    assert "on gpu-2: it cannot be reached: check that `ssh 198.51.100.2` works" in job.err
    assert not (tmp_path / "started").exists()
    assert cluster.gpus("gpu-1") == ["free"] * 8


@pytest.mark.parametrize(
    ("flags", "status", "advice"),
    [
        ("--gpus 1 train.py", 2, "after --"),
        ("--env 1X=2 -- true", 2, "NAME=VALUE"),
        ("--gpus 1 --env CUDA_VISIBLE_DEVICES=3 -- true", 2, "cannot set CUDA_VISIBLE_DEVICES"),
        ("--gpus 1 --env NVIDIA_VISIBLE_DEVICES -- true", 2, "cannot set NVIDIA_VISIBLE_DEVICES"),
        ("--grace soon -- true", 2, "--grace"),
        ("--ssh ' -- true", 2, "--ssh"),
        ("--head-command true -- true", 2, "needs a head"),
        ("-- mpirun solver", 2, "--launcher mpi"),
        ("--gpus 9 -- true", 1, "never_fits"),
        ("--cpus 1 --ssh no-such-ssh -- true", 125, "no-such-ssh cannot be run"),
        ("--memory 1MiB --launcher ray -- true", 1, "256MiB"),
    ],
)
def test_bad_input_gets_advice_and_holds_nothing(run, cluster, flags, status, advice):
    said = run(flags).ends_with(status).err
    assert advice in said and "Traceback" not in said
    assert cluster.get("/leases")["leases"] == []
