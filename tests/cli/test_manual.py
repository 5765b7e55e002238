"""Tests the reference pages of the commands and the Python client."""

import re
import shlex

from promalloc.cli.main import main
from tests.support.manual import code_blocks, read_pages

MANUAL = read_pages("reference/cli", "reference/python")


def examples(language):
    return "".join(code_blocks(MANUAL, language))


def test_the_commands_work_in_order(cluster, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "request.yaml").write_text(examples("yaml"))
    lease = None
    for line in examples("sh").splitlines():
        shown = run(*(lease if word == "LEASE" else word for word in shlex.split(line)[1:])).stdout
        if found := re.match(r"Lease (\w+)", shown):
            lease = found[1]
    leases = cluster.get("/leases?state=all")["leases"]
    assert [(each["job"], each["state"]) for each in leases] == [
        ("train", "released"),
        ("pretrain", "active"),
    ]


def test_the_python_example_holds_a_gpu_or_says_why_not(cluster, capsys):
    [example] = [each for each in code_blocks(MANUAL, "python") if "with Client()" in each]
    exec(example, {})
    assert capsys.readouterr().out == "gpu-1 0\n"
    cluster.scrape()
    cluster.grant(gpus=4, workers=2)
    exec(example, {})
    assert capsys.readouterr().out.startswith("busy ")


def test_every_command_is_described():
    assert [name for name in main.list_commands(None) if not re.search(rf"\| .*`{name}\b", MANUAL)] == []
