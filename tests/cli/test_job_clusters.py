import getpass
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from promalloc.core.units import GIB
from promalloc.demo.simulated import Process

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
    "flags", ["--total gpus=9,memory=8GiB --near -33,151 --mix-models", "--gpus 5 --head --job it's"]
)
def test_a_suggestion_runs_in_a_shell(cluster, run, flags):
    command = re.search("This fits now: (.*)", run("allocate", *flags.split(), status=1).stderr)[1]
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["sh", "-c", command], env=os.environ | path, check=True, capture_output=True)
    assert cluster.get("/cluster")["leases"] == 1


def test_a_member_is_given_back(cluster, run):
    lease = cluster.grant(workers=2, gpus=1)["lease"]
    shown = run("release", lease, "--member", "worker-0").stdout
    assert "is active" in shown and "Head: gpu-2" in shown and "worker-0" not in shown


def test_adopt_takes_the_caller_s_cards_and_leases_shows_use_and_idleness(cluster, run):
    assert "nothing_to_adopt" in run("adopt", status=1).stderr
    cluster.grant(gpus=1, job="hoard")
    for gpu in cluster.nodes["gpu-2"].gpus:
        gpu.processes.append(Process(getpass.getuser(), 10 * GIB))
        gpu.utilization = 0.9
    cluster.scrape(after=600)
    assert "1,3 (H100" in run("adopt", "--node", "gpu-2", "--cards", "1, 3", "--job", "mine").stdout
    shown = run("leases").stdout
    assert re.search("hoard .* idle for 10m\n.* mine .* 90% GPU, 20GiB VRAM", shown), shown
