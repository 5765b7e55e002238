"""Options as people bring them from Slurm."""

import json

import pytest

from promalloc.model.request import Group, Request
from promalloc.model.units import GIB

BOTH_NODES = (("node", ("gpu-1", "gpu-2")),)


def request_of(cluster, result):
    return cluster.service.store.lease(json.loads(result.stdout)["lease"]).request


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (
            "--mem 8G --time 2:00:00 --gpus h100:2",
            {"memory": 8 * GIB, "max_runtime": 7200, "gpus": 2000, "gpu_model": ("h100",)},
        ),
        ("--memory 8g --max-runtime 1-12:00:00", {"memory": 8 * 10**9, "max_runtime": 36 * 3600}),
        ("--memory 8GB -t UNLIMITED --gres gpu", {"memory": 8 * 10**9, "gpus": 1000}),
        ("--mem=8GB --tmp 1G -J x -n 1", {"memory": 8 * GIB, "disk": GIB, "job": "x"}),
        ("--gres=gpu:h100:2 -N 2 --ntasks-per-node 1", {"gpus": 2000, "gpu_model": ("h100",), "workers": 2}),
        ("--gres gpu:H100 --mem-per-gpu 2G", {"gpus": 1000, "gpu_model": ("H100",), "memory": 2 * GIB}),
        ("-G 2 --cpus-per-gpu 3 --mem-per-cpu 512M", {"gpus": 2000, "cpus": 6000, "memory": 3 * GIB}),
        (
            "--node gpu-2 -c 4 --select pool=training",
            {"cpus": 4000, "select": (("node", ("gpu-2",)), ("pool", ("training",)))},
        ),
        ("-w gpu-[1-2] --gpus-per-node 3", {"gpus": 3000, "workers": 2, "select": BOTH_NODES}),
        ("--node gpu-1 --node gpu-2 --nodes 1 --gpus 3", {"gpus": 3000, "select": BOTH_NODES}),
        ("--nodes 2 --gpus 1", {"gpus": 1000, "workers": 2}),
        (
            "--group name=a,gpus=h100:1,mem=1G",
            {"groups": (Group("a", gpus=1000, gpu_model=("h100",), memory=GIB),)},
        ),
    ],
)
def test_slurm_s_options_make_the_same_request_as_ours(cluster, run, flags, fields):
    result = run("allocate", *flags.split(), "--user", "u", "--json")
    assert request_of(cluster, result) == Request(user="u", **fields)


def test_a_file_takes_them_too_and_a_flag_overrides_either_name(cluster, run, tmp_path):
    text = "gres: gpu:h100:2\nmem: 8G\ntime: 2:00:00\ncpus-per-task: 4\njob_name: x\nnodelist: [gpu-1, gpu-2]"
    result = run("allocate", "-", "--mem-per-cpu", "1G", "--user", "u", "--json", input=text)
    assert request_of(cluster, result) == Request(
        gpus=2000,
        gpu_model=("h100",),
        cpus=4000,
        memory=4 * GIB,
        workers=2,
        select=BOTH_NODES,
        job="x",
        user="u",
        max_runtime=7200,
    )
    (tmp_path / "request").write_text("time: 30")
    assert "Write 30m or 30s" in run("allocate", tmp_path / "request", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--time 2:00", "Write 2m or 2h"),
        ("--time 2:30", "Write 2m30s or 2h30m"),
        ("--time 30", "Write 30m or 30s"),
        ("--mem 8000", "8000MiB, as in Slurm, or 8000GiB"),
        ("--mem 0", "all of a node's memory, as in Slurm, or none"),
        ("--nodes 2 --gpus 4", "--gpus-per-node 2 for the first, or --gpus-per-node 4 for the second"),
        ("--nodelist gpu-1,gpu-2 --gpus h100:4", "4 GPUs in all, as in Slurm, or 4 on each node"),
        ("--mem 8G --memory 4G", "--memory and --mem both set"),
        ("--mem 8G --mem-per-cpu 1G -c 2", "--mem and --mem-per-cpu both set"),
        ("--gpus 1 --gres gpu:2", "--gpus and --gres both set"),
        ("--gpus a100:2 --gpu-model h100", "--gpu-model and --gpus both set"),
        ("--time 1h --max-runtime 2h", "--max-runtime and --time both set"),
        ("--nodes 2 --workers 3", "--workers and --nodes both set"),
        ("--node gpu-1 --select node=gpu-2", "both name nodes"),
        ("--no-wait --wait-timeout 1m", "contradict"),
        ("--mem-per-cpu 1G", "needs --cpus"),
        ("--gpus a100", "such as 2, 0.5 or a100:2"),
        ("--gres mps:50", "write gpu:2"),
        ("--gres gpu:a100:1,gpu:h100:1", "not one kind of GPU"),
        ("--nodes 2-4", "one whole number"),
        ("--ntasks 4", "give --workers"),
        ("-w n[1-999999999]", "more than 64 nodes"),
        ("-w n[2-1]", "lower end first"),
        ("-p gpu", "--select pool=training"),
    ],
)
def test_two_readings_and_conflicts_are_refused_before_any_call(run, flags, advice):
    assert advice in run("allocate", *flags.split(), status=2).stderr
