"""`promalloc doctor`: each finding names its cause, and its advice works."""

import json
import re
import shlex

import pytest

from promalloc.cli.commands import doctor as doctor_command
from promalloc.model.node import NodeState
from promalloc.model.units import GIB
from promalloc.site.demo import Process, SimulatedGpu
from promalloc.web.app import create_app
from tests.support.cluster import node
from tests.support.tools import REPOSITORY

MANUAL = (REPOSITORY / "docs/how-to/diagnose-a-node.md").read_text()


@pytest.fixture
def findings(run):
    def ask(*arguments, status=1):
        reply = json.loads(run("doctor", *arguments, "--json", status=status).stdout)
        assert reply["ok"] == (status == 0)
        assert [each["code"] for each in reply["findings"] if f"`{each['code']}`" not in MANUAL] == []
        return {each["code"]: each for each in reply["findings"]}

    return ask


def follow(run, finding):
    run(*shlex.split(finding["mend"].partition(": promalloc ")[2]))


def test_a_sound_cluster_has_nothing_wrong_and_is_left_alone(cluster, run):
    assert run("doctor").stdout == "Nothing is wrong with the cluster.\n"
    assert run("doctor", "gpu-1").stdout == "Nothing is wrong with gpu-1.\n"
    assert cluster.get("/leases?state=all")["leases"] == []


def test_the_manuals_examples(cluster, run):
    cluster.nodes["gpu-2"].gpus[3].fault = "xid_79"
    cluster.scrape()
    (commands,), (shown,) = (
        re.findall(rf"```{kind}\n(.*?)```", MANUAL, re.DOTALL) for kind in ("sh", "text")
    )
    outputs = [run(*shlex.split(line, comments=True)[1:], status=1).stdout for line in commands.splitlines()]
    assert outputs[:2] == [shown, shown]
    assert json.loads(outputs[2])["findings"][0]["node"] == "gpu-2"
    run(*shlex.split(re.findall(r"`promalloc (allocate .*?)`", MANUAL)[0]))
    run("doctor", "gpu-1")


def test_an_allocator_that_does_not_answer(findings):
    assert "no allocator answers at http://127.0.0.1" in findings()["allocator_unreachable"]["detail"]


def test_failing_telemetry_is_a_warning_and_then_the_cause(cluster, findings):
    cluster.outage = "Prometheus answered 401, unauthorised"
    cluster.scrape()
    assert findings()["warning"]["detail"] == cluster.outage
    cluster.wait(60)
    found = findings()
    assert list(found) == ["telemetry_stale", "stale"]
    assert cluster.outage in found["telemetry_stale"]["detail"]


def test_rejected_rules_and_a_failing_signal(cluster, run):
    cluster.set_rules("version: 1\nrulez: []")
    cluster.signal_problems["flaps"] = "answered 422"
    shown = run("doctor", status=1).stdout
    assert re.search(
        r"rules.yaml:2: .*\n.*rules check.*\n.*signal flaps: answered 422\n  Try its query", shown
    )


def test_every_node_state_has_its_finding(make_cluster, serve, findings, run):
    cluster = make_cluster(
        *(node(str(state), 1, up=state is not NodeState.PROVISIONING) for state in NodeState)
    )
    serve(create_app(cluster.service))
    cluster.grant(gpus=1, select={"node": "draining"})
    run("drain", "draining")
    run("drain", "maintenance", "--reason", "new fans")
    del cluster.nodes["lost"]
    cluster.nodes["down"].up = False
    cluster.frozen.add("stale")
    for cluster.nodes["flapping"].up in (True, True, False, True):
        cluster.scrape()
    cluster.service.refresher.follow_probe({"unreachable": "its address does not answer"})

    found = json.loads(run("doctor", "--json", status=1).stdout)["findings"]
    alike = {name: name for name in ("lost", "down", "stale", "unreachable", "flapping")}
    assert {each["node"]: each["code"] for each in found} == alike | {
        "provisioning:10835": "provisioning",
        "draining": "drained",
        "maintenance": "drained",
    }
    drained = findings("maintenance")["drained"]
    assert "new fans" in drained["detail"]
    follow(run, drained)
    assert findings("maintenance", status=0) == {}
    follow(run, findings("lost")["lost"])
    assert "unknown_node" in findings("lost")
    assert "provisioning:10835" in findings("provisioning")["unknown_node"]["mend"]


def test_a_withdrawn_node_is_rejoined_on_the_machine(cluster, findings, run):
    cluster.nodes["gpu-1"].withdrawn = "\x1b[31m[bold]mine today"
    cluster.scrape()
    assert "promalloc-exporter rejoin" in findings("gpu-1")["withdrawn"]["mend"]
    shown = run("doctor", status=1).stdout
    assert "[bold]mine today" in shown and "\x1b" not in shown


def test_foreign_and_drained_gpus_are_only_notes(cluster, findings, run):
    cluster.nodes["gpu-1"].gpus[0].processes.append(Process("someone", 40 * GIB))
    cluster.scrape()
    run("drain", "gpu-1", "--gpu", "2", "--reason", "[bold]rattles")
    found = findings(status=0)
    assert found["gpu_foreign"]["detail"] == "gpu-1 has GPU 0 in use with no lease, holding 40GiB."
    assert "[bold]rattles" in run("doctor").stdout
    follow(run, found["gpu_drained"])
    assert list(findings(status=0)) == ["gpu_foreign"]


def test_gpus_with_no_readings_or_no_slices(cluster, findings):
    simulated = cluster.nodes["gpu-1"]
    text = re.sub(r'promalloc_gpu_healthy\{uuid="GPU-gpu-1-[01]"\} 1\n', "", simulated.exposition())
    simulated.exposition = lambda: text + 'promalloc_gpu_mig_enabled{uuid="GPU-gpu-1-3"} 1\n'
    cluster.scrape()
    found = findings()
    assert ("GPUs 0, 1" in found["gpu_unknown"]["detail"], "GPU 3" in found["gpu_split"]["detail"]) == (
        True,
        True,
    )
    text = text.replace('{collector="gpu"} 1', '{collector="gpu"} 0')
    cluster.scrape()
    assert "GPU driver does not answer" in findings()["degraded"]["detail"]


def test_disputed_names_and_gpus(cluster, findings):
    cluster.nodes["twin"] = node("gpu-1", 1)
    cluster.nodes["alias"] = node("alias")
    cluster.nodes["alias"].gpus.append(SimulatedGpu("GPU-gpu-2-0"))
    cluster.scrape()
    assert "--node" in findings("gpu-1")["disputed"]["mend"]
    assert "GPU-gpu-2-0" in findings("gpu-2")["disputed"]["detail"]


def test_a_rule_that_removes_a_node_or_some_of_its_gpus(cluster, findings):
    cluster.set_rules("version: 1\nrules: [{name: cool, require: {gpu.temperature: {max: 80}}}]")
    for gpu in (*cluster.nodes["gpu-1"].gpus, cluster.nodes["gpu-2"].gpus[0]):
        gpu.temperature = 88
    cluster.scrape()
    rule = findings()["rule"]
    assert rule["node"] == "gpu-1"
    assert "gpu.temperature is 88" in rule["detail"] and "rule cool" in rule["mend"]
    assert "not all 4" in findings("gpu-2", status=0)["rule"]["detail"]


def test_a_denial_and_a_default_that_no_node_meets(cluster, findings):
    cluster.set_rules("version: 1\nrules: [{name: closed, deny: back on Monday}]")
    assert "back on Monday" in findings()["denied"]["detail"]
    cluster.set_rules("version: 1\nrules: [{name: big, defaults: {cpus: 999}}]")
    assert "999 needed" in findings("gpu-1")["never_fits"]["detail"]


def test_a_full_node_is_no_problem(cluster, findings):
    cluster.grant(gpus=4, select={"node": "gpu-1"})
    assert (list(findings("gpu-1", status=0)), findings(status=0)) == (["busy"], {})


def test_a_name_that_is_not_known(cluster, findings):
    for near in ("GPU-1.example.org", cluster.nodes["gpu-1"].address, "gpu1"):
        assert findings(near)["unknown_node"]["mend"].startswith("Did you mean gpu-1")
    cluster.nodes["silent"] = node("silent", up=False)
    cluster.scrape()
    found = findings("a/b c")
    assert "Start an exporter" in found["unknown_node"]["mend"]
    assert "silent:10835" in found["provisioning"]["detail"]


def test_a_newcomer_from_waiting_to_accepted(cluster, findings, run):
    assert cluster.http.post("/announce", json={"node": "fresh", "port": 10835}).status_code < 300
    assert findings(status=0)["newcomer_pending"]["severity"] == "note"
    run("reject", "127.0.0.1:10835")
    follow(run, findings("fresh")["newcomer_rejected"])
    assert "http_sd" in findings("fresh")["newcomer_accepted"]["mend"]


def test_a_large_fleet_gets_a_short_answer(make_cluster, serve, run, monkeypatch):
    cluster = make_cluster(*(node(f"n{at}", up=at < 3) for at in range(30)))
    serve(create_app(cluster.service))
    monkeypatch.setattr(doctor_command, "MAX_DRY_RUNS", 2)
    shown = run("doctor", status=1).stdout
    assert (shown.count("Problem:"), shown.count("Check that")) == (10, 1)
    assert "And 17 more" in shown and "first 2 of 3" in shown and "Found 27 problems." in shown


def test_an_intruder_and_a_prohibited_gpu(cluster, findings):
    lease = cluster.grant(gpus=1, user="u1", select={"node": "gpu-2"})
    gpus = cluster.nodes["gpu-2"].gpus
    gpus[lease["members"][0]["gpus"][0]["index"]].processes.append(Process("u2", 3 * GIB))
    gpus[3].compute_mode = 2
    cluster.scrape()
    found = findings("gpu-2")
    assert (
        f"leased to {lease['lease']}, but u2 has processes on it, holding 3GiB"
        in found["gpu_intruder"]["detail"]
    )
    assert "nvidia-smi -i 3 -c DEFAULT" in found["gpu_prohibited"]["mend"]


def test_a_fault_that_the_driver_reports_needs_no_clearing(cluster, findings):
    cluster.nodes["gpu-2"].gpus[0].fault = "needs_reset"
    cluster.scrape()
    advice = findings("gpu-2")["gpu_faulty"]["mend"]
    assert "promalloc-exporter withdraw" in advice and "--clear-fault" not in advice
