"""Tests that every alert has a promtool test and a runbook entry, and that every metric is documented."""

import re
import subprocess

import yaml

from tests.alerts.timeline import ALERTS
from tests.support.alertmanager import SHIPPED
from tests.support.cluster import node
from tests.support.tools import REPOSITORY, tool

RUNBOOK = (REPOSITORY / "docs/alerts.md").read_text()
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
}


def test_each_alert_links_to_its_own_entry():
    assert sorted(re.findall(r"(?m)^### (\w+)$", RUNBOOK)) == sorted(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/alerts.md#{name.lower()}"


def test_the_runbook_gives_each_wait_and_severity():
    shown = re.findall(r"(?m)^### (\w+)\n\n\*(\w+), (?:after (\w+)|at once)\.\*", RUNBOOK)
    real = [(name, rule["labels"]["severity"], rule.get("for", "")) for name, rule in RULES.items()]
    assert sorted(shown) == sorted(real)


def test_promtool_sees_each_alert_fire():
    cases = yaml.safe_load(ALERTS.with_name("alerts_test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check["exp_alerts"]} == RULES.keys()


def test_the_alerts_read_only_metrics_that_are_served_and_documented(make_cluster):
    served = set(re.findall(r"# TYPE (promalloc\w+)", make_cluster(node("a")).http.get("/metrics").text))
    documented = set(re.findall(r"`(promalloc_\w+)`", (REPOSITORY / "docs/reference/metrics.md").read_text()))
    assert documented == {name for name in served if not name.endswith("_created")}
    assert set(re.findall(r"promalloc_allocator_\w+", ALERTS.read_text() + RUNBOOK)) <= served


def test_alertmanager_ships_with_an_empty_receiver_and_accepts_the_documented_one(tmp_path):
    shipped = yaml.safe_load(SHIPPED.read_text())
    assert shipped["receivers"] == [{"name": "operators"}]
    (example,) = re.findall(r"```yaml\n(receivers:[^`]*)```", RUNBOOK)
    edited = tmp_path / "alertmanager.yml"
    edited.write_text(yaml.safe_dump(shipped | yaml.safe_load(example)))
    done = subprocess.run([tool("amtool"), "check-config", SHIPPED, edited], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_documented_route_tells_a_user_and_keeps_odd_names_out_of_addresses(tmp_path):
    (example,) = re.findall(r"```yaml\n(route:[^`]*)```", RUNBOOK)
    (tmp_path / "routes.yml").write_text(example)
    command = [tool("amtool"), "config", "routes", "test", f"--config.file={tmp_path / 'routes.yml'}"]
    for user, receivers in (("ann", "users,operators"), ("ann@evil.example", "operators")):
        assert subprocess.check_output([*command, f"user={user}"], text=True).strip() == receivers
