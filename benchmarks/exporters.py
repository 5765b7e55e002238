"""Serves the metrics of simulated nodes from a separate process, with very little CPU time."""

import asyncio
import multiprocessing
import random
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from promalloc.model.units import GIB, MIB
from promalloc.site.demo import SimulatedGpu, SimulatedNode
from promalloc_exporter import names

# These metrics change by up to this much at every scrape, as on an idle node. The others are rendered once.
_DRIFT = {
    names.GPU_TEMPERATURE: 5,
    names.CPU_USED: 0.2,
    names.CPU_LOAD: 0.2,
    names.MEMORY_AVAILABLE: -200 * MIB,
    names.DISK_FREE: -GIB,
}
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: %d\r\n\r\n"


def equal_nodes(count: int) -> list[SimulatedNode]:
    return [
        SimulatedNode(
            f"node-{number:05}",
            [SimulatedGpu(f"GPU-{number:08x}-0000-4000-8000-{index:012x}") for index in range(8)],
            cpus=96,
            memory=768 * GIB,
            labels={"rack": f"r{number // 100}"},
            address=f"127.1.{number // 250}.{number % 250 + 1}",
        )
        for number in range(count)
    ]


@contextmanager
def exporters(nodes: Sequence[SimulatedNode]) -> Iterator[list[str]]:
    """Yields each node's address as HOST:PORT/PATH."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=lambda: asyncio.run(_serve(nodes, listener)), daemon=True)
        process.start()
        try:
            yield [f"127.0.0.1:{listener.getsockname()[1]}/{number}" for number in range(len(nodes))]
        finally:
            process.kill()
            process.join()


async def _serve(nodes: Sequence[SimulatedNode], listener: socket.socket) -> None:
    @cache
    def rendered(number: int) -> tuple[str, list[tuple[str, float, float]]]:
        still, moving = [], []
        for line in nodes[number].exposition().splitlines(keepends=True):
            series, _, value = line.rpartition(" ")
            if drift := _DRIFT.get(series.partition("{")[0]):
                moving.append((series, float(value), drift))
            else:
                still.append(line)
        return "".join(still), moving

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                still, moving = rendered(int(request.split(b"/")[1]))
                lines = (f"{series} {value + _some_of(drift)}\n" for series, value, drift in moving)
                body = (still + "".join(lines)).encode()
                writer.write(_HEAD % len(body) + body)
        writer.close()

    await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()


def _some_of(drift: float) -> float:
    return round(drift * random.random(), 0 if isinstance(drift, int) else 3)
