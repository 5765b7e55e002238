"""Follows the manual's pages about submitted jobs and interactive work."""

import os
import re
import shlex
import subprocess

from promalloc.cli.commands.run import run
from promalloc.cli.commands.submit import submit
from tests.launch.stand_ins import StandIns
from tests.support.allocator import COMMAND
from tests.support.manual import code_blocks, command_lines, read_pages
from tests.support.ports import free_port

REFERENCE = read_pages("reference/jobs")


def test_the_sweep_page_works_in_order(user, monkeypatch):
    monkeypatch.setenv("PATH", StandIns(user.directory).path)
    (user.directory / "configs.txt").write_text("a.yaml\nb c.yaml\n")
    for line in command_lines(read_pages("how-to/run-a-sweep")):
        if line.startswith("promalloc cancel"):
            user("wait 2 3")
        user(line.removeprefix("promalloc "))
    user("wait 1 2 3 4 5")
    assert '"--lr", "0.01", "--seed", "1"]' in user.jobs.log("1.4")
    assert '"--config", "b c.yaml"]' in user.jobs.log("2.2") and '"--fold", "5"]' in user.jobs.log("3.5")


def test_the_interactive_page_works_in_order(user, allocator):
    stand_ins, lease = StandIns(user.directory), ""
    stand_ins.write("jupyter", "#!/bin/sh\n")
    env = os.environ | {"PATH": stand_ins.path, "SHELL": "/bin/sh"}
    page = read_pages("how-to/work-interactively").replace("8888", str(free_port()))
    for line in command_lines(page):
        command = [*COMMAND, *shlex.split(line.replace("LEASE", lease))[1:]]
        printed = subprocess.check_output(command, input="exit\n", env=env, text=True)
        lease = lease or "".join(re.findall(r"^Lease (\w+)", printed))
    ended = allocator.get(f"/leases/{lease}")
    assert (ended["state"], ended["max_runtime_seconds"]) == ("released", 6 * 3600)


def test_the_python_example_reads_a_result(user, monkeypatch):
    stand_ins, names = StandIns(user.directory), {}
    stand_ins.write("python", '#!/bin/sh\necho "1$3" >"$PROMALLOC_RESULT"\n')
    monkeypatch.setenv("PATH", stand_ins.path)
    exec(code_blocks(read_pages("reference/python"), "python")[0], names)
    assert names["loss_for"](0.5) == 10.5


def test_every_option_and_field_is_described(user):
    own = {each.opts[0] for each in submit.params} - {each.opts[0] for each in run.params}
    assert own and [flag for flag in own if f"| `{flag} " not in REFERENCE] == []
    job = user.job(user.submit("--cpus 1", "true"))
    assert [name for name in (*job, *job["task_list"][0]) if f"`{name}`" not in REFERENCE] == []
