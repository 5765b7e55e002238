"""Tests the reference pages of `promalloc run` and the launchers."""

import re
import shlex

import pytest

from promalloc.cli.commands.run import run as run_command
from promalloc.cli.request.options import request_options
from tests.support.manual import command_lines, read_pages

RUN, LAUNCHERS = read_pages("reference/run"), read_pages("reference/launchers")
EXAMPLES = sorted(set(command_lines(RUN + LAUNCHERS)))


@pytest.mark.parametrize("line", [line for line in EXAMPLES if not line.startswith("curl")])
def test_a_run_example_starts_its_command(run, stand_ins, line):
    flags, command = re.fullmatch("promalloc run (.*) -- (.*)", line).groups()
    job = run(flags, *shlex.split(command), env={"PATH": stand_ins.path}).ends_with(0)
    assert command.split()[-1] in job.out


@pytest.mark.parametrize("line", [line for line in EXAMPLES if line.startswith("curl")])
def test_a_recipe_example_has_the_commands_and_fields_that_are_described(cluster, line):
    reply = cluster.get(
        line.partition(":10836")[2].replace("LEASE", cluster.grant(workers=2, gpus=8)["lease"])
    )
    commands = [command for member in reply["members"] for command in member["commands"]]
    assert all(f"`{field}`" in LAUNCHERS for field in [*reply, *reply["members"][0], *commands[0]])
    (section,) = [each for each in LAUNCHERS.split("\n## ") if line in each]
    assert all(f"`{command['name']}`" in section for command in commands)


def test_every_variable_is_described(cluster):
    [member] = cluster.get(f"/leases/{cluster.grant(gpus=1)['lease']}/launch/env")["members"]
    assert [name for name in member["env"] if f"`{name}`" not in LAUNCHERS] == []


def test_every_option_is_described():
    shared = {option.name for option in request_options(lambda: None).__click_params__} | {"request", "url"}
    own = [option.opts[0] for option in run_command.params if option.name not in shared]
    assert [flag for flag in own if f"| `{flag}" not in RUN] == []
