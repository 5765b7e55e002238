"""Neither leaving a field out nor asking in another shape escapes a rule or a quota."""

import re

import pytest

from tests.support.cluster import node
from tests.support.tools import REPOSITORY

THREE_GPUS = [
    {"gpus": 3},
    {"gpus": 2, "workers": 4, "colocate": True},
    {"gpus": 0.999, "workers": 3},
    {"vram": "70GiB", "workers": 3, "colocate": True},
    {"gpus": 2, "head": {"gpus": 1}},
    {"total": {"gpus": 3}, "uneven": True},
    {"groups": [{"name": "x", "gpus": 2}, {"name": "y", "gpus": 1}]},
]
TWO_GPUS = [{"gpus": 2}, {"gpus": 0.5, "workers": 4}, {"total": {"gpus": 2, "cpus": 130}, "uneven": True}]
ANY_GPU = [{"gpus": 1}, {"gpus": 0.999}, {"vram": "79GiB"}, {"total": {"gpus": 1}}]


@pytest.fixture
def under(make_cluster):
    return lambda rules: make_cluster(*(node(name, 8) for name in "abcd"), rules=rules)


def denying(when, others=""):
    return f"version: 1\nrules: [{{when: {when}, deny: Ask first.}}, {others}]"


@pytest.mark.parametrize(
    ("when", "allowed"),
    [
        ("{team: {not: a}}", {"team": "a"}),
        ("{job: {not: a}}", {"job": "a"}),
        ("{team: {not: '*', missing: allow}}", {"team": "a"}),
        ("{max_runtime: {min: 2d}}", {"max_runtime": "1d"}),
        ("{ttl: {min: 30m}}", {"ttl": "5m"}),
        ("{gpu_model: {not: H100}}", {"gpu_model": "H100"}),
        ("{select.node: {not: a}}", {"select": {"node": "a"}}),
    ],
)
def test_leaving_a_field_out_does_not_escape_a_rule(under, when, allowed):
    cluster = under(denying(when))
    cluster.refusal("denied", gpus=1)
    cluster.grant(gpus=1, **allowed)


@pytest.mark.parametrize(
    "when",
    [
        "{team: a}",
        "{team: '?*'}",
        "{team: {not: a, missing: deny}}",
        "{max_runtime: {max: 2d}}",
        "{select.node: '*'}",
        "{gpu_model: {not: H100}}",
    ],
)
def test_a_rule_about_a_value_spares_a_request_without_it(under, when):
    assert under(denying(when)).grant(cpus=1)["state"] == "active"


def test_an_endless_request_is_told_why_it_is_denied_unless_a_rule_caps_it(under):
    long_jobs = "{max_runtime: {min: 2d}}"
    assert "counts as endless" in under(denying(long_jobs)).refusal("denied", gpus=1)["detail"]
    assert under(denying(long_jobs, "{max_runtime: 1d}")).grant(gpus=1)["max_runtime_seconds"] == 86400
    under(denying(long_jobs, "{max_runtime: 3d}")).refusal("denied", gpus=1)


def test_a_cap_on_long_jobs_caps_an_endless_one(under):
    cluster = under("version: 1\nrules: [{name: cap, when: {max_runtime: {min: 2d}}, max_runtime: 1d}]")
    reply = cluster.grant(gpus=1, dry_run=True)
    assert (reply["max_runtime_seconds"], reply["rules"]) == (86400, ["cap"])


def test_a_capped_request_gets_the_defaults_of_one_that_asked_for_the_cap(under):
    cluster = under(
        "version: 1\nrules: [{when: {max_runtime: {max: 1d}}, defaults: {cpus: 4}}, {max_runtime: 1d}]"
    )
    assert cluster.grant(gpus=1)["members"][0]["cpus"] == 4


def test_a_group_that_got_its_gpu_by_default_is_reclaimed_too(under):
    cluster = under(
        "version: 1\nrules: [{defaults: {gpus: 1}}, {when: {total_gpus: {min: 1}}, reclaim_idle: 5m}]"
    )
    lease = cluster.grant(groups=[{"name": "x"}])
    cluster.scrape(after=600)
    assert cluster.state_of(lease) == "expired"


def test_a_list_of_models_is_judged_model_by_model(under):
    cluster = under(denying("{gpu_model: {not: T4}}"))
    cluster.refusal("denied", gpus=1, gpu_model="T4,H100")


def test_requests_with_no_team_share_the_quota_of_every_team(under):
    cluster = under("version: 1\nquotas: [{team: '*', gpus: 2}]")
    cluster.grant(gpus=2, user="u1")
    assert "no team has a quota of 2 GPUs" in cluster.refusal("over_quota", gpus=1, user="u2")["detail"]
    cluster.grant(gpus=2, team="a")


def test_total_gpus_counts_what_a_default_fills_in(under):
    cluster = under(denying("{total_gpus: {min: 3}}", "{defaults: {gpus: 1}}"))
    cluster.refusal("denied", workers=3)
    cluster.refusal("denied", groups=[{"name": "x", "workers": 2}, {"name": "y"}])
    cluster.grant(workers=2, head=True)


def test_a_renewal_is_judged_by_the_whole_job(under):
    cluster = under(denying("{total_gpus: {min: 2}, ttl: {min: 2h}}"))
    lease = cluster.grant(groups=[{"name": "x", "gpus": 1}, {"name": "y", "gpus": 1}])
    assert cluster.http.post(lease["renew_url"], json={"ttl": "3h"}).json["code"] == "denied"


def test_the_lab_example_limits_a_student_s_job_in_every_shape(make_cluster):
    rules = (REPOSITORY / "rules/examples/lab.yaml").read_text()
    cluster = make_cluster(*(node(name, 8, gpu={"model": "NVIDIA A100"}) for name in "abcd"), rules=rules)
    for request in THREE_GPUS:
        assert cluster.refusal("denied", team="students", **request)["rule"] == "students-run-small"
    for request in TWO_GPUS:
        cluster.grant(team="students", dry_run=True, **request)


def shipped_rules():
    default = re.sub(r"(?m)^( *)# ", r"\1", (REPOSITORY / "rules/default.yaml").read_text())
    (manual,) = re.findall(
        r"```yaml\n(version: 1\nrules:.*?)```", (REPOSITORY / "docs/reference/rules.md").read_text(), re.S
    )
    return default, manual


@pytest.mark.parametrize("rules", shipped_rules(), ids=["default", "manual"])
@pytest.mark.parametrize("request_", ANY_GPU, ids=str)
def test_the_examples_cap_and_reclaim_every_job_with_a_gpu(under, rules, request_):
    cluster = under(rules)
    lease = cluster.grant(**request_)
    assert lease["max_runtime_seconds"] == 3 * 86400
    for _ in range(25):
        cluster.scrape(after=600)
        cluster.http.post(lease["renew_url"])
    assert "idle" in cluster.get(f"/leases/{lease['lease']}")["end_reason"]


@pytest.mark.parametrize("request_", ANY_GPU, ids=str)
def test_the_idle_example_keeps_every_job_off_a_gpu_with_no_history(under, request_):
    cluster = under((REPOSITORY / "rules/examples/idle-ten-minutes.yaml").read_text())
    assert cluster.refusal("busy", **request_)["reasons"][0]["rule"] == "idle-for-ten-minutes"
