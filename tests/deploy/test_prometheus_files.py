import subprocess

import pytest

from tests.support.tools import REPOSITORY, tool


@pytest.mark.parametrize(
    "arguments",
    ["check config deploy/prometheus/prometheus.yml", "test rules rules/prometheus/alerts_test.yml"],
)
def test_promtool_passes(arguments):
    command = [tool("promtool"), *arguments.split()]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    report = done.stdout + done.stderr
    assert done.returncode == 0, report
    assert "WARNING" not in report  # a file that is named but missing is only a warning
