"""Tests whether each node's address can be reached, since a job's members connect to each other there."""

import asyncio
import socket

from promalloc.model.addresses import unmapped_ip
from promalloc.model.hardware import NodeSpec
from promalloc.model.node import NodeState, NodeStatus
from promalloc.service.ledger import Ledger
from promalloc.service.nodes.refresher import Refresher
from promalloc_exporter.names import DEFAULT_PORT

INTERVAL = 10.0
TIMEOUT = 4.0  # time for a lost first packet to be sent again, twice
MAX_NODES_FOR_AUTO = 50
_MAX_CONNECTIONS = 64  # the HTTP server may need 900 of the usual 1,024 open files


class Prober:
    def __init__(self, ledger: Ledger, refresher: Refresher) -> None:
        self._ledger = ledger
        self._refresher = refresher
        self._probed: tuple[list[tuple[str, str]], float] = [], 0
        self._statuses: list[NodeStatus] = []

    def probe(self) -> None:
        """Probes the nodes that are being scraped, every INTERVAL, and at once when they change."""
        cluster, now = self._ledger.state.cluster, self._ledger.clock()
        is_due = now >= self._probed[1] + INTERVAL
        if cluster.statuses is self._statuses and not is_due:
            return
        self._statuses = cluster.statuses
        enabled = cluster.table.policy.telemetry.probe
        if enabled is None:
            enabled = len(cluster.table) <= MAX_NODES_FOR_AUTO
        pairs = zip(cluster.table.specs, cluster.statuses, strict=True) if enabled else ()
        specs = [spec for spec, status in pairs if status.state is NodeState.READY]
        addresses = [(spec.name, spec.address) for spec in specs]
        if addresses != self._probed[0] or is_due:
            self._probed = addresses, now
            self._refresher.follow_probe(asyncio.run(_failures(specs)))


async def _failures(specs: list[NodeSpec]) -> dict[str, str]:
    slots = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def reason(spec: NodeSpec) -> str | None:
        digits = spec.instance.partition("/")[0].rpartition(":")[2]
        port = (
            int(digits)
            if digits.isdecimal() and len(digits) < 6 and 0 < int(digits) < 2**16
            else DEFAULT_PORT
        )
        async with slots:
            failure = await _failure(spec.address, port)
        return failure and f"it is scraped, but its address {spec.address} {failure}"

    reasons = await asyncio.gather(*map(reason, specs))
    return {spec.name: why for spec, why in zip(specs, reasons, strict=True) if why}


async def _failure(host: str, port: int) -> str | None:
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return "does not resolve"
    failure = None
    for family, _, _, _, endpoint in found[:2]:
        # A node chooses its own address, and must not aim the allocator at a cloud's metadata service.
        if unmapped_ip(str(endpoint[0])).is_link_local:
            continue
        try:
            with socket.socket(family) as connection:
                connection.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(connection, endpoint), TIMEOUT)
        except ConnectionRefusedError:
            return None  # the host answered; its exporter may listen on another address
        except TimeoutError:
            failure = f"does not answer on port {port}"
        except OSError:
            failure = "has no route from the allocator"
        else:
            return None
    return failure
