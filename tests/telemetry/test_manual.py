"""Tests the manual's pages on Prometheus and on node states."""

import re
import subprocess

from promalloc.cli.commands.serve import serve
from promalloc.model.node import NodeState
from tests.support.manual import read_pages
from tests.support.tools import tool

PAGE = read_pages("how-to/use-your-prometheus", "reference/nodes")


def test_promtool_accepts_the_scrape_config(tmp_path):
    (config,) = re.findall(r"```yaml\n(scrape_configs:.*?)```", PAGE, re.DOTALL)
    (tmp_path / "prometheus.yml").write_text(config)
    command = [tool("promtool"), "check", "config", "prometheus.yml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_access_flag_and_node_state_is_described():
    flags = {flag for option in serve.params for flag in option.opts if flag.startswith("--prometheus-")}
    assert set(re.findall(r"--prometheus-[a-z-]+", PAGE)) == flags
    assert [str(state) for state in NodeState if f"| `{state}` |" not in PAGE] == []
