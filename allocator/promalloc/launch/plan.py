"""A launcher's result: the commands, environment and files for each member."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from typing_extensions import TypedDict

from promalloc.launch.granted_lease import GrantedMember


class LaunchCommand(TypedDict):
    name: str
    argv: list[str]
    shell: str
    append: str | None


class LaunchMember(TypedDict):
    id: str
    node: str
    address: str
    env: dict[str, str]
    commands: list[LaunchCommand]
    files: dict[str, str]


class LaunchPlan(TypedDict):
    members: list[LaunchMember]
    notes: list[str]


class LaunchReply(LaunchPlan):
    lease: str
    kind: str


class LaunchStep(NamedTuple):
    """A command to run on a member."""

    name: str
    argv: Sequence[str]
    append: str | None = None  # describes the arguments that the user must append


def member_plan(
    member: GrantedMember, env: Mapping[str, str], *steps: LaunchStep, files: Mapping[str, str] | None = None
) -> LaunchMember:
    """Returns one member's part of a plan, with each step both as argv and as a shell line."""
    prefix = ["env", *assignments(env)] if env else []
    return LaunchMember(
        id=member.id,
        node=member.node,
        address=member.address,
        env=dict(env),
        commands=[
            LaunchCommand(name=name, argv=list(argv), shell=shlex.join([*prefix, *argv]), append=append)
            for name, argv, append in steps
        ],
        files=dict(files or {}),
    )


def assignments(env: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in env.items()]
