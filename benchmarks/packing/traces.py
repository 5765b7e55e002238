"""Reads traces in the format of Alibaba's GPU cluster trace of 2023."""

import csv
from pathlib import Path
from typing import NamedTuple

from promalloc.model.units import MIB, MILLI

NODES_FILE = "openb_node_list_gpu_node.csv"
JOBS_PREFIX = "openb_pod_list_"


class Node(NamedTuple):
    cpus: int  # thousandths
    memory: int
    gpus: int
    model: str


class Job(NamedTuple):
    gpus: int  # thousandths: a share of one GPU, or whole GPUs
    cpus: int
    memory: int
    models: tuple[str, ...] = ()  # any, if empty
    times: tuple[int, int] | None = None  # of its arrival and its departure


def read_nodes(folder: Path) -> list[Node]:
    return [
        Node(int(row["cpu_milli"]), int(row["memory_mib"]) * MIB, int(row["gpu"]), row["model"])
        for row in _rows(folder / NODES_FILE)
    ]


def trace_names(folder: Path) -> list[str]:
    return sorted(path.stem.removeprefix(JOBS_PREFIX) for path in folder.glob(f"{JOBS_PREFIX}*.csv"))


def read_jobs(folder: Path, name: str) -> list[Job]:
    return [
        Job(
            int(row["num_gpu"]) * int(row["gpu_milli"]),
            int(row["cpu_milli"]),
            int(row["memory_mib"]) * MIB,
            tuple(sorted(set(row["gpu_spec"].split("|")))) if row.get("gpu_spec") else (),
            (int(row["creation_time"]), int(row["deletion_time"])) if row.get("creation_time") else None,
        )
        for row in _rows(folder / f"{JOBS_PREFIX}{name}.csv")
    ]


def capacity(nodes: list[Node]) -> int:
    return sum(node.gpus for node in nodes) * MILLI


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
