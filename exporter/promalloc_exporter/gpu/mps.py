"""Finds the GPUs that jobs can share through MPS, NVIDIA's Multi-Process Service.

An MPS server starts only with the first job, so this looks for the control daemon that would start it.
"""

import posixpath
from collections.abc import Mapping

from promalloc_exporter.gpu.model import GpuIdentity
from promalloc_exporter.host.processes import ProcessInfo

DEFAULT_PIPE_DIRECTORY = "/tmp/nvidia-mps"


def is_control_daemon(process: ProcessInfo) -> bool:
    """Returns whether the process is an MPS control daemon that serves every user, as only root's does.

    Without -d or -f, the same program is only a client of the daemon.
    """
    program = process.program
    return (
        process.uid == 0
        and program.file_name == "nvidia-cuda-mps-control"
        and not {"-d", "-f"}.isdisjoint(program.arguments)
    )


def served_gpus(environment: Mapping[str, str], gpus: Mapping[int, GpuIdentity]) -> list[str]:
    """Returns the UUIDs that a daemon with this environment certainly serves. `gpus` is by index."""
    pipes = posixpath.normpath(environment.get("CUDA_MPS_PIPE_DIRECTORY", DEFAULT_PIPE_DIRECTORY))
    # An empty environment could not be read, and jobs would not find a daemon in another pipe directory.
    if not environment or pipes != DEFAULT_PIPE_DIRECTORY:
        return []
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return [gpu.uuid for gpu in gpus.values()]
    # CUDA puts the fastest GPU first unless it is told otherwise, and skips one that it cannot open.
    same_order = list(gpus) == list(range(len(gpus))) and (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.model for gpu in gpus.values()}) == 1
    )
    served = []
    for entry in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [
            gpu.uuid
            for index, gpu in gpus.items()
            if (same_order and entry == str(index))
            or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if len(matches) != 1:  # CUDA too stops at the first entry that names no GPU
            break
        served += matches
    return served
