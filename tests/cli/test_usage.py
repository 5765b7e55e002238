import csv
import json
import re
import shlex

import pytest

from tests.support.tools import REPOSITORY

MANUAL = (REPOSITORY / "docs/reference/usage.md").read_text(encoding="utf-8")


def test_the_manual_shows_what_the_commands_print(cluster, run):
    busy = cluster.grant(gpus=4, user="ada", team="vision", ttl="1d")
    for gpu in cluster.nodes[busy["head"]["node"]].gpus:
        gpu.utilization = 0.75
    cluster.frozen = {cluster.grant(gpus=0.5, user="bob", ttl="1d")["head"]["node"]}
    for _ in range(30):
        cluster.scrape(after=59.999)
        cluster.run_loops("usage")
    [commands] = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)
    printed = [run(*shlex.split(line)[1:]).stdout for line in commands.splitlines()]
    assert re.findall(r"```(?:text|csv)\n(.*?)```", MANUAL, re.DOTALL) == printed[:2]
    reply = json.loads(printed[2])
    assert [name for name in [*reply, *reply["usage"][0]] if f"`{name}`" not in MANUAL] == []


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("a;=1+1", "a;'=1+1"),
        ('a,"b"', 'a,"b"'),
        ("[red]zoë-1", "[red]zoë-1"),
    ],
)
def test_a_name_stays_text(cluster, run, name, cell):
    cluster.grant(gpus=1, user=name, team=name)
    cluster.now += 36
    _, row = csv.reader(run("usage", "--csv").stdout.splitlines())
    assert row[:6] == [cell, cell, "0.010000", "0.000000", "", ""]
    assert name in run("usage").stdout


def test_an_empty_report_and_bad_options(cluster, run):
    assert run("usage").stdout == "No GPU time was granted.\n"
    assert run("usage", "--csv", "--by", "team").stdout.count("\n") == 1
    assert "not both" in run("usage", "--csv", "--json", status=2).stderr
    assert "such as 2027-01-31" in run("usage", "--since", "yesterday", status=1).stderr
