"""Follows the researcher's guide and the how-to pages for jobs, on the demo's nodes.

tests/site/running_site.py follows the operator's guide.
"""

import re
import shlex

import pytest
from click.testing import CliRunner

from promalloc.cli.main import main
from tests.support.cluster import demo_cluster
from tests.support.manual import code_blocks, command_lines, read_pages
from tests.support.running import runs, served
from tests.support.waiting import wait_until

GUIDE = read_pages("researcher-guide")
HOW_TO = read_pages(
    "how-to/adopt-a-job", "how-to/move-from-slurm", "how-to/run-on-several-nodes", "how-to/share-a-gpu"
)
LEASE_ID = r"\b(?=[a-z]*\d)[2-9a-z]{10}\b"


@pytest.fixture
def demo(make_cluster, monkeypatch):
    cluster = demo_cluster(make_cluster)
    with served(cluster) as url:
        monkeypatch.setenv("PROMALLOC_URL", url)
        for name in ("PROMALLOC_TOKEN", "PROMALLOC_CA_FILE", "FORCE_COLOR", "TTY_COMPATIBLE"):
            monkeypatch.delenv(name, raising=False)
        yield cluster


def promalloc(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def assert_shown(shown, printed):
    """Checks that the lines were printed in this order. `...` and a lease's id match any text."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    for line in re.sub(LEASE_ID, "...", shown).splitlines():
        pattern = re.escape(" ".join(line.split())).replace(r"\.\.\.", ".*")
        assert any(re.fullmatch(pattern, each) for each in lines), f"{line!r} is not in:\n{printed}"


def test_the_researchers_guide_shows_what_is_printed(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ann")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    steps = re.findall(r"(?m)^\$ promalloc (.*)\n((?:(?!\$).*\n)*)", "".join(code_blocks(GUIDE, "console")))
    notebook = waiting = None
    with runs(tmp_path) as start:
        for line, shown in steps:
            command, *arguments = shlex.split(re.sub(LEASE_ID, notebook or "", line))
            if command != "run":
                printed = promalloc(command, *arguments)
            elif "--wait" in arguments:
                waiting = start(arguments)
                printed = wait_until(lambda job=waiting: job.err.endswith("\n") and job.err, 60)
            else:
                job = start(arguments).ends_with(1 if shown.startswith("Refused") else 0)
                printed = job.err + job.out
            assert_shown(shown, printed)
            if command == "logs":
                promalloc("runner", "stop")
            if command == "allocate":
                notebook = re.match(r"Lease (\w+)", printed)[1]
        demo.scrape()
        assert waiting.ends_with(0).out.count("started") == 2


@pytest.mark.parametrize(
    "line", [each for each in command_lines(GUIDE + HOW_TO, "promalloc ") if " login " not in each]
)
def test_the_demo_grants_each_example(demo, line, monkeypatch):
    """tests/launch starts such jobs, so here `run` only has to get its lease."""
    monkeypatch.setenv("LOGNAME", "demo-user")
    request = re.sub(r" --launcher \w+| -- .*", "", line).replace("promalloc run", "promalloc allocate")
    assert promalloc(*shlex.split(request)[1:])
