"""Chooses which of a node's GPUs are kept for the jobs that its `reserve` names.

No particular GPUs are set aside. Those that such jobs already hold count first, and free ones make up the
rest. So a faulty GPU, or one with a hand-started job, never stands in for one that can really be had.
"""

from collections.abc import Container, Sequence

from promalloc.cluster.attributes import request_passes
from promalloc.cluster.gpu_states import FreeGpu, GpuState
from promalloc.model.policy import KeptGpus
from promalloc.model.request import Request
from promalloc.model.units import MILLI

_USABLE = (GpuState.FREE, GpuState.LEASED, GpuState.SHARED, GpuState.SETTLING)


def is_for(kept: KeptGpus, request: Request) -> bool:
    """Tells whether a request may have the GPUs that are kept."""
    total_gpus = -(-request.job_gpus // MILLI)
    return kept.tests is not None and all(request_passes(each, request, total_gpus) for each in kept.tests)


def kept_positions(
    kept: KeptGpus | None, gpus: Sequence[FreeGpu], taken: Container[int] = ()
) -> tuple[int, ...]:
    """Chooses which of a node's usable GPUs to withhold, up to `kept.count`. Returns their positions."""
    if kept is None:
        return ()
    usable = (at for at, gpu in enumerate(gpus) if at not in taken and _can_be_kept(kept, gpu))
    return tuple(sorted(usable, key=lambda at: (gpus[at].state is GpuState.FREE, -at))[: kept.count])


def _can_be_kept(kept: KeptGpus, gpu: FreeGpu) -> bool:
    is_usable = gpu.state in _USABLE and bool(gpu.allocations or gpu.state is GpuState.FREE)
    return is_usable and all(is_for(kept, each.lease.request) for each in gpu.allocations)
