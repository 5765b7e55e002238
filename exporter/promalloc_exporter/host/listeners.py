"""Finds the TCP ports on which something listens."""

from collections.abc import Iterator
from pathlib import Path

_LISTEN = b"0A"


def listening_ports(table: Path) -> Iterator[int]:
    """`table` is /proc/net/tcp or tcp6. A port comes once for each socket."""
    with table.open("rb") as rows:
        rows.readline()  # the heading
        for row in rows:
            _, local, _, state, _ = row.split(maxsplit=4)
            # The kernel lists listeners first, and makes further rows only as they are read.
            if state != _LISTEN:
                return
            yield int(local.rpartition(b":")[2], 16)
