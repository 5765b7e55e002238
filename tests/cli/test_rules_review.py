"""`promalloc rules check --url` and `promalloc rules diff`."""

import json
import os
from collections import Counter

import pytest

from promalloc.model.snapshot import Signal
from promalloc.model.units import GIB
from promalloc.web.app import create_app
from tests.support.cluster import node


@pytest.fixture
def lab(make_cluster, serve):
    a100 = {"model": "NVIDIA A100-SXM4-40GB", "memory": 40 * GIB}
    cluster = make_cluster(
        node("dgx-1", 8, labels={"pool": "training"}), node("old-1", 4, gpu=a100), node("cpu-1")
    )
    for request in (
        {"user": "ann", "team": "students", "gpus": 4, "gpu_model": "H100"},
        {"user": "ann", "team": "students", "gpus": 2, "select": {"node": "dgx-1"}, "max_runtime": "1h"},
        {"user": "eve", "team": "staff", "gpus": 1, "job": "=1+1"},
    ):
        cluster.grant(**request)
    cluster.scrape()
    serve(create_app(cluster.service))
    return cluster


@pytest.fixture
def saved(tmp_path):
    def save(rules):
        (tmp_path / "new.yaml").write_text(f"version: 1\n{rules}")
        return tmp_path / "new.yaml"

    return save


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        (
            "rules: [{when: {team: studnets}, deny: no way}]",
            "team 'studnets' is in no token or lease: did you mean 'students'?",
        ),
        ("rules: [{when: {user: {not: evee}}, max_runtime: 1d}]", "did you mean 'eve'?"),
        ("rules: [{require: {gpu.model: H10}}]", "gpu.model 'H10' is on no node: did you mean 'H100'?"),
        ("rules: [{require: {label.pol: training}}]", "no node has the label 'pol': did you mean 'pool'?"),
        ("rules: [{prefer: [{match: {label.pool: trainig}}]}]", "did you mean 'training'?"),
        ("rules: [{when: {select.pol: a}, max_runtime: 1d}]", "did you mean 'pool'?"),
        ("rules: [{same: rak}]", "no node has the label 'rak'"),
        ("rules: [{defaults: {gpu_model: V100}}]", "'V100' is on no node"),
        ("rules: [{require: {label.pool: training, gpu.model: A100}}]", "no node passes"),
        ("rules: [{when: {gpus: {min: 16}}, deny: no way}]", "can never apply: no node has more than 8 GPUs"),
        ("nodes: [{match: {name: 'dxg-*'}, head_eligible: false}]", "did you mean 'dgx-*'?"),
        ("nodes: [{match: {name: cpu-1, label.pool: training}, head_eligible: false}]", "matches no node"),
        ("nodes: [{owner: {team: staf}}]", "did you mean 'staff'?"),
        ("quotas: [{team: students, gpu_model: A10, gpus: 1}]", "did you mean 'A100'?"),
        ("prices: {H100: 1}", "'NVIDIA A100-SXM4-40GB' has no price"),
        ("signals: {broken: {query: up}}", "signal 'broken' fails"),
        ("signals: {empty: {query: up}}", "has a value for no node"),
    ],
)
def test_a_name_that_matches_nothing_is_reported_with_its_line(lab, run, saved, rules, warning):
    lab.signals["empty"] = Signal({})
    assert run("rules", "check", saved(rules), "--strict").stderr == ""
    [line] = run("rules", "check", saved(rules), "--url", os.environ["PROMALLOC_URL"]).stderr.splitlines()
    assert "new.yaml:2: warning: " in line and warning in line


def test_a_sound_file_has_no_warning(lab, run, saved):
    rules = """
nodes: [{match: {name: "old-*"}, labels: {pool: old}}, {match: {label.pool: old}, owner: {team: Staff}}]
quotas: [{team: "*", user: ANN, gpu_model: "h100, a100*", gpus: 2}]
rules: [{when: {team: students, job: "x*"}, require: {label.pool: old}, same: node}]
prices: {"*": 1}"""
    assert run("rules", "check", saved(rules), "--strict", "--url", os.environ["PROMALLOC_URL"]).stderr == ""


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        ("[{when: {team: a}}]", "does nothing"),
        ("[{deny: no way}]", "denies every request"),
        ("[{when: {workers: 0}, deny: no way}]", "workers is never below 1"),
        ("[{when: {gpus: {min: 4}, total_gpus: {max: 2}}, max_runtime: 1h}]", "more total_gpus"),
        (
            "[{name: a, when: {gpus: {min: 2}}, deny: no way}, {when: {gpus: 4}, max_runtime: 1h}]",
            "rule a denies",
        ),
    ],
)
def test_a_rule_that_cannot_apply_is_found_with_no_allocator(run, saved, rules, warning):
    assert warning in run("rules", "check", saved(f"rules: {rules}"), "--strict", status=1).stderr


def diff(run, file, *flags):
    return json.loads(run("rules", "diff", file, "--json", *flags).stdout)


@pytest.mark.parametrize(
    ("rules", "nodes", "requests"),
    [
        ("", [], {}),
        (
            "rules: [{when: {team: students}, require: {gpu.model: A100}}]",
            [("loses", ["team students"], ["dgx-1"], 8)],
            {"denied": 2},
        ),
        (
            "rules: [{when: {user: eve}, require: {gpu.index: 3}}]",
            [("loses", ["user eve in team staff"], ["dgx-1", "old-1"], 10)],
            {"moved": 1},
        ),
        ("rules: [{max_runtime: 2h}]", [], {"capped": 2}),
        ("rules: [{when: {max_runtime: {min: 4h}}, preemptible: true}]", [], {"preemptible": 2}),
        ("rules: [{when: {job: '=*'}, defaults: {cpus: 2}}]", [], {"changed": 1}),
        ("quotas: [{team: students, user: '*', gpus: 2}]", [], {"denied": 1}),
        ("quotas: [{team: students, gpus: 5}]", [], {"waits": 1}),
        (
            "quotas: [{team: staff, gpu_model: A100, gpus: 0}]",
            [("loses", ["team staff"], ["old-1"], 4)],
            None,
        ),
        ("nodes: [{match: {name: old-1}, reserve: {gpus: 1}}]", [("loses", ["everyone"], ["old-1"], 1)], {}),
        (
            "rules: [{require: {gpu.temperature: {max: 20}}}]",
            [("loses", ["everyone"], ["dgx-1", "old-1"], 12)],
            {},
        ),
    ],
)
def test_a_diff_says_what_would_change_and_changes_nothing(lab, run, saved, rules, nodes, requests):
    before = lab.service.store.revision(), lab.service.state.policy
    found = diff(run, saved(rules))
    assert [
        (each["change"], each["who"], each["nodes"], len(each["gpus"])) for each in found["nodes"]
    ] == nodes
    assert requests in (
        None,
        sum((Counter({each["change"]: each["count"]}) for each in found["requests"]), Counter()),
    )
    assert found["examined_requests"] == 3
    assert (lab.service.store.revision(), lab.service.state.policy) == before
    assert run("rules", "diff", saved(rules)).stdout


def test_a_request_is_judged_as_it_was_asked_and_only_within_the_period(lab, run, saved):
    lab.set_rules(
        "version: 1\nrules: [{when: {team: students}, require: {gpu.model: A100}, max_runtime: 1h}]"
    )
    lab.scrape(after=7200)
    lease = lab.grant(user="bob", team="students", gpus=1, max_runtime="3h")["lease"]
    found = diff(run, saved(""), "--since", "1h")
    assert [(each["detail"], each["users"], each["leases"]) for each in found["requests"]] == [
        ("Its max_runtime would be 3h.", {"bob": 1}, [lease])
    ]
    assert [(each["change"], each["who"]) for each in found["nodes"]] == [("gains", ["team students"])]


def test_a_large_file_and_one_in_utf_16_can_be_tried(lab, run, tmp_path):
    (tmp_path / "new.yaml").write_text(
        "version: 1\nqueue: {hold_for: 1m}\n#" + "x" * 100_000, encoding="utf-16"
    )
    assert diff(run, tmp_path / "new.yaml")["sections"] == ["queue"]


def test_a_quota_that_did_not_change_is_not_blamed(lab, run, saved):
    lab.set_rules("version: 1\nquotas: [{user: ann, gpus: 5}]")
    assert diff(run, saved("quotas: [{user: ann, gpus: 5}, {user: nobody, gpus: 1}]"))["requests"] == []


def test_a_budget_counts_the_hours_from_before_the_period_that_is_compared(lab, run, saved):
    lab.scrape(after=9 * 86400)
    lab.grant(user="ann", team="students", gpus=1)
    found = diff(run, saved("quotas: [{team: students, gpu_hours: 100, per: month}]"))
    assert (found["examined_requests"], [each["change"] for each in found["requests"]]) == (1, ["waits"])
