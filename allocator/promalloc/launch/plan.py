"""What a launcher answers: commands, environment and files for each member."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from typing_extensions import TypedDict

from promalloc.launch.roster import Member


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


class Plan(TypedDict):
    members: list[LaunchMember]
    notes: list[str]


class LaunchReply(Plan):
    lease: str
    kind: str


class Step(NamedTuple):
    name: str
    argv: Sequence[str]
    append: str | None = None  # what the caller adds at the end


def member_plan(
    member: Member, env: Mapping[str, str], *steps: Step, files: Mapping[str, str] | None = None
) -> LaunchMember:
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
