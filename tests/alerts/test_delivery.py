"""Follows alerts from real exporters through an allocator, Prometheus and Alertmanager to a webhook."""

from contextlib import ExitStack

import yaml

from tests.alerts.timeline import ALERTS
from tests.live.harness import IDLE, granted, wait_for_gpus
from tests.support.alertmanager import running_alertmanager
from tests.support.allocator import Allocator
from tests.support.exporter import running_exporter
from tests.support.prometheus import Prometheus, Target

RULES = "version: 1\ntelemetry: {steady_for: 0s}\n"


def write_fast_alerts(file):
    """Writes the shipped alerts, with short waits for the two that should fire, and returns the path."""
    rules = yaml.safe_load(ALERTS.read_text())
    for group in rules["groups"]:
        group["interval"] = "1s"
        for rule in group["rules"]:
            if rule.get("alert") in ("PromallocNodeDown", "PromallocGpuMissing"):
                rule["for"] = "2s"
    file.write_text(yaml.safe_dump(rules))
    return str(file)


def test_a_killed_exporter_and_a_lost_gpu_each_reach_the_webhook(tmp_path):
    with ExitStack() as stack:
        start = stack.enter_context
        alertmanager, webhook = start(running_alertmanager(tmp_path / "alertmanager", group_wait="0s"))
        dgx = start(running_exporter("dgx-h100", "--node=dgx-1", "--address=127.0.0.1", lines=IDLE))
        doomed = start(running_exporter(None, "--node=cpu-1", "--address=127.0.0.1"))
        config = {
            "rule_files": [write_fast_alerts(tmp_path / "alerts.yml")],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
        }
        prometheus = Prometheus(tmp_path / "prometheus", scrape_interval=1, config=config)
        allocator = Allocator(tmp_path / "allocator", f"--prometheus={prometheus.url}", rules=RULES)
        prometheus.set_targets(
            [dgx.target, doomed.target, Target(allocator.address, job="promalloc-allocator")]
        )
        start(prometheus)
        start(allocator).wait_for_nodes(2)

        doomed.kill()
        uuid = dgx.uuid(3)
        dgx.append("gpu.3.*=!gpu_lost")

        (down,) = webhook.wait_for("PromallocNodeDown")
        (missing,) = webhook.wait_for("PromallocGpuMissing")
        wait_for_gpus(allocator, "dgx-1", ["free"] * 3 + ["faulty"] + ["free"] * 4)
        (member,) = granted(allocator, gpus=7)["members"]

    assert (down["status"], down["annotations"]["summary"]) == ("firing", "cpu-1 is down")
    assert missing["annotations"]["summary"] == f"{uuid} is missing from dgx-1"
    assert [gpu["index"] for gpu in member["gpus"]] == [0, 1, 2, 4, 5, 6, 7]
    assert len(webhook.alerts) == 2, webhook.alerts
