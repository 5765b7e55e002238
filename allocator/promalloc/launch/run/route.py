"""How a wrapper is started for an address: on this machine, or through the user's ssh."""

import shlex
import socket
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import psutil

from promalloc.core.addresses import is_loopback
from promalloc.launch.run.wrapper import command_line


class Route(NamedTuple):
    ssh: Sequence[str]
    always_ssh: bool

    def is_local(self, address: str) -> bool:
        return not self.always_ssh and is_this_machine(address)

    def argv(self, address: str, lease: str) -> list[str]:
        if self.is_local(address):
            return command_line(lease)
        # The user's options come first, and so win. A terminal would echo and mangle standard input.
        remote = f"exec {shlex.join(command_line(lease))}"
        return [*self.ssh, "-T", "-o", "BatchMode=yes", "--", address, remote]


@cache
def is_this_machine(host: str) -> bool:
    try:
        found = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return False  # ssh may still know the name
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    return any(address in own or is_loopback(address) for address in found)
