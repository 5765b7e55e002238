"""Announce, accept, scrape and grant, with real programs; and the examples in the manual."""

import re
import shlex
from contextlib import ExitStack

import pytest
import yaml

from tests.support.allocator import Allocator
from tests.support.exporter import running_exporter
from tests.support.prometheus import Prometheus
from tests.support.tools import REPOSITORY
from tests.support.waiting import wait_until

MANUAL = (REPOSITORY / "docs/how-to/add-nodes.md").read_text()
SUBNET_RULES, SCRAPE_CONFIG = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("through_prometheus", [True, False])
def test_a_newcomer_gets_work_only_once_it_is_accepted(tmp_path, through_prometheus):
    allocator = Allocator(tmp_path, "--scrape", rules=SUBNET_RULES)
    with ExitStack() as stack:
        if through_prometheus:
            config = re.sub(r"\d+s", "1s", SCRAPE_CONFIG.replace("127.0.0.1:10836", allocator.address))
            prometheus = stack.enter_context(
                Prometheus(tmp_path / "prometheus", config=yaml.safe_load(config))
            )
            allocator.arguments = ["--prometheus", prometheus.url]
        stack.enter_context(allocator)
        flags = ("--node", "gpu-1", "--address", "127.0.0.1", "--announce", allocator.url)
        exporter = stack.enter_context(running_exporter("dgx-h100", *flags))
        wait_until(lambda: allocator.get("/newcomers")["newcomers"])
        assert (allocator.get("/targets"), allocator.ask(gpus=1).status_code) == ([], 503)
        commands = re.findall(r"(?m)^promalloc (?!serve)(.*)", MANUAL)
        listed, accepted = (allocator.cli(*shlex.split(each, comments=True)).stdout for each in commands)
        assert re.search(f"{exporter.target} +gpu-1 +pending", listed) and "accepted" in accepted
        allocator.wait_for_nodes(1)
        assert allocator.grant(gpus=1)["members"][0]["node"] == "gpu-1"
        if not through_prometheus:  # where an empty answer proves nothing
            allocator.call("POST", "/newcomers/gpu-1/reject")
            wait_until(lambda: allocator.get("/nodes/gpu-1")["state"] == "lost")
