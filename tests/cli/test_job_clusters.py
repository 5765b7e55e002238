import getpass
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from promalloc.model.units import GIB
from promalloc.site.demo import Process

FLAGS = (
    "--group name=007,workers=2,gpus=1 --group name=load,cpus=1.5,memory=1GiB "
    "--head-with cpus=2,own-node=false --colocate --mix-models "
    "--same pool --near 52.4,-4.9 --resident m --ports 2"
)
FILE = """\
groups:
  - {name: 007, workers: 2, gpus: 1}
  - {name: load, cpus: 1.5, memory: 1GiB}
head: {cpus: 2, own_node: false}
colocate: true
mix_models: yes
same: pool
near: {latitude: 52.4, longitude: -4.9}
resident: m
ports: 2
"""


def test_flags_and_a_file_make_the_same_request(cluster, run):
    leases = [run("allocate", *FLAGS.split(), "--json"), run("allocate", "-", "--json", input=FILE)]
    first, second = (cluster.service.store.lease(json.loads(each.stdout)["lease"]).request for each in leases)
    assert first == second
    assert (first.groups[0].name, first.head.cpus, first.near, first.ports) == ("007", 2000, (52.4, -4.9), 2)


@pytest.mark.parametrize("fields", ["8", "gpus=8,gpus=4", "gpus=many"])
def test_bad_fields_are_a_usage_error(cluster, run, fields):
    assert "--total" in run("allocate", "--total", fields, status=2).stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--total gpus=9,memory=8GiB --near -33,151 --mix-models",
        "--gpus 5 --head --job it's",
        r"--group name=a\,b,gpus=5,gpu-model=H100,gpu-model=A100,select.pool=training --head-with cpus=2",
    ],
)
def test_a_suggestion_runs_in_a_shell(cluster, run, flags):
    command = re.search("This fits now: (.*)", run("allocate", *flags.split(), status=1).stderr)[1]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-c", command], env=os.environ | path, check=True, capture_output=True)
    assert cluster.get("/cluster")["leases"] == 1


def test_a_refused_run_suggests_the_same_run_with_no_secret(cluster, run, tmp_path):
    script = 'echo "$KEY"\necho "$CUDA_VISIBLE_DEVICES $1"\n'
    url = os.environ["PROMALLOC_URL"].replace("://", "://me:s3cret@")
    flags = f"--gpus 5 -J mine -t 2:00:00 --env KEY=s3cret --grace 90s --wait-timeout 1m --url {url}"
    said = run("run", *flags.split(), "--", "sh", "-c", script, "sh", "it's", status=1).stderr
    command = re.search("This fits now: (.*)", said)[1]
    assert command.startswith(
        "promalloc run --gpus 4 --job mine --max-runtime 2h --grace 1m30s --wait-timeout 1m"
    )
    assert "s3cret" not in said and "Export KEY first" in said
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "KEY": "k"}
    printed = subprocess.check_output(["bash", "-c", command], env=env, stdin=subprocess.DEVNULL, text=True)
    assert printed == "k\n0,1,2,3 it's\n"


def test_the_suggestion_for_a_dry_run_is_a_dry_run(cluster, run):
    said = run("allocate", "--gpus", 5, "--dry-run", status=1).stderr
    assert "This fits now: promalloc allocate --gpus 4 --dry-run\n" in said


def test_leases_shows_intruders_trespasses_and_overuse(cluster, run):
    where = {"select": {"node": "gpu-1"}}
    ada, bob = (
        cluster.grant(user=user, **asked, **where)
        for user, asked in (("ada", {"vram": "30GiB"}), ("bob", {"gpus": 1}))
    )
    stray = cluster.grant(user="eve", cpus=1, **where)["lease"]
    cluster.start(ada, vram=60 * GIB)
    cluster.start(bob)
    cluster.nodes["gpu-1"].gpus[1].processes.append(Process("eve", 2 * GIB, stray))
    cluster.scrape()
    listed = run("leases").stdout
    assert re.search(
        r"ada .*too much GPU memory \(2x\)\n.*bob .*intruder: eve\n.*eve .*on another lease's GPU", listed
    )
    assert "uses 2 times the GPU memory that it was granted" in run("leases", ada["lease"]).stdout
    assert (
        f"but user eve (lease {stray}) has 1 process using 2GiB on it" in run("leases", bob["lease"]).stdout
    )
    assert "on GPU 1 of gpu-1, which belongs to user bob" in run("leases", stray).stdout


def test_a_member_is_given_back(cluster, run):
    lease = cluster.grant(workers=2, gpus=1)["lease"]
    shown = run("release", lease, "--member", "worker-0").stdout
    assert "is active" in shown and "Head: gpu-2" in shown and "worker-0" not in shown


def test_adopt_takes_the_caller_s_gpus_and_leases_shows_use_and_idleness(cluster, run):
    assert "nothing_to_adopt" in run("adopt", status=1).stderr
    cluster.grant(gpus=1, job="hoard")
    for gpu in cluster.nodes["gpu-2"].gpus:
        gpu.processes.append(Process(getpass.getuser(), 10 * GIB))
        gpu.utilization = 0.9
    cluster.scrape(after=600)
    assert "1,3 (H100" in run("adopt", "--node", "gpu-2", "--cards", "1, 3", "--job", "mine").stdout
    shown = run("leases").stdout
    assert re.search("hoard .* idle for 10m\n.* mine .* 90% GPU, 20GiB VRAM", shown), shown
