"""Parses an active lease's JSON for the launchers, and checks that its names are safe in commands."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from promalloc.model.addresses import as_ip, host_and_port, is_loopback
from promalloc.model.units import quoted

# Addresses and GPU ids must match these. Quoting is not enough: ssh, mpirun and Docker parse them again.
_WORD = re.compile(r"\w[\w.-]*", re.ASCII)
_DEVICE = re.compile(r"\w[\w./:-]*", re.ASCII)


class LaunchError(Exception):
    """The lease cannot be launched. The message tells the user what to change."""


@dataclass(frozen=True)
class GrantedMember:
    """A worker, or the head, with the node and resources that it was granted."""

    id: str
    position: int
    rank: int | None  # None for the head. Ranks have no gaps, even after a worker is released.
    group: str | None
    node: str
    address: str
    ports: tuple[int, ...]
    cpus: float
    memory: int
    gpus: tuple[Mapping[str, Any], ...]
    env: Mapping[str, str]

    @property
    def host_name(self) -> str | None:
        """The node's name, or None if ssh could read it as an option, a user, a URL or an address."""
        return self.node if is_host_name(self.node) else None

    def endpoint(self, port: int) -> str:
        return host_and_port(self.address, port)


def is_host_name(text: str) -> bool:
    """Returns whether ssh would read the text as a plain host name."""
    return bool(_WORD.fullmatch(text) and re.search("[A-Za-z]", text))


@dataclass(frozen=True)
class GrantedLease:
    id: str
    members: tuple[GrantedMember, ...]
    workers: tuple[GrantedMember, ...]

    @property
    def leader(self) -> GrantedMember:
        """The member that coordinates the job: the head if there is one, and otherwise the first worker."""
        return self.members[0]


def parse_lease(lease: Mapping[str, Any]) -> GrantedLease:
    if not _WORD.fullmatch(lease["lease"]):
        raise LaunchError(f"{quoted(lease['lease'])} is not a lease id.")
    members: list[GrantedMember] = []
    workers: list[GrantedMember] = []
    for position, each in enumerate(lease["members"]):
        member = GrantedMember(
            id=each["id"],
            position=position,
            rank=None if each["role"] == "head" else len(workers),
            group=each["group"],
            node=each["node"],
            address=each["address"],
            ports=tuple(each["ports"]),
            cpus=each["cpus"],
            memory=each["memory_bytes"],
            gpus=tuple(each["gpus"]),
            env=each["env"],
        )
        _check_member(member)
        members.append(member)
        if member.rank is not None:
            workers.append(member)
    if not workers:
        raise LaunchError("The lease has no workers left: ask for a new one.")
    _check_reachable(members)
    return GrantedLease(lease["lease"], tuple(members), tuple(workers))


def _check_member(member: GrantedMember) -> None:
    if not (as_ip(member.address) or _WORD.fullmatch(member.address)):
        raise LaunchError(
            f"Node {quoted(member.node)} has the address {quoted(member.address)}, which is neither an "
            "IP address nor a host name: give its exporter --address, or select other nodes."
        )
    for gpu in member.gpus:
        if not _DEVICE.fullmatch(gpu["uuid"]):
            raise LaunchError(
                f"Node {quoted(member.node)} calls a GPU {quoted(gpu['uuid'])}, which is not a UUID: "
                "check its exporter, or select other nodes."
            )


def _check_reachable(members: list[GrantedMember]) -> None:
    """Refuses a lease in which only some members have loopback addresses."""
    local = [member for member in members if is_loopback(member.address)]
    if 0 < len(local) < len(members):
        raise LaunchError(
            f"Node {quoted(local[0].node)} has the address {local[0].address}, which the other nodes "
            "cannot reach: give its exporter --address, or select other nodes."
        )
