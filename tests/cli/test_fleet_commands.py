import re
import shlex

from promalloc.rules.loader import load_policy
from tests.support.manual import read_pages

MANUAL = read_pages("how-to/take-a-node-out", "reference/nodes")


def test_the_manual_s_examples(cluster, run):
    shown = []
    for line in re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1].splitlines():
        shown.append(run(*shlex.split(line)[1:]).stdout)
        cluster.wait(1)
    assert re.search(r"(?m)^3 .* drained .* drained: ECC errors$", shown[2]), shown[2]
    assert re.search("(?s)ready -> maintenance .*drained: new fans.*maintenance -> ready", shown[-1]), shown[
        -1
    ]
    assert cluster.get("/cluster")["free_gpus"] == 8
    assert (
        load_policy(re.search(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1].encode()).telemetry.probe is False
    )


def test_forget_and_reject(cluster, run):
    assert "node_in_use" in run("forget", "gpu-1", status=1).stderr
    del cluster.nodes["gpu-1"]
    cluster.scrape()
    assert "forgotten" in run("forget", "gpu-1").stdout
    assert "No newcomers" in run("newcomers").stdout
    cluster.http.post("/announce", json={"node": "a/b", "port": 1})
    assert "rejected" in run("reject", "a/b").stdout


def test_a_reboot_shows_in_the_list_of_leases(cluster, run):
    cluster.grant(workers=2, gpus=1)
    cluster.nodes["gpu-2"].booted_at += 3600
    cluster.scrape()
    assert "1 member lost in a reboot" in run("leases").stdout
