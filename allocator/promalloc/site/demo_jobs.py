"""Gives the demo something to look at: running jobs, a queue, a reservation and some waste."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from promalloc.model.lease import Lease
from promalloc.model.periods import DAY
from promalloc.model.request import LabelSelection, Request
from promalloc.model.units import GIB, MILLI
from promalloc.scheduler.outcome import Refusal
from promalloc.service.service import Service
from promalloc.site.demo import Process, SimulatedGpu, SimulatedNode

_HOUR = 3600
_TTL = 7 * DAY  # nothing renews these leases


class _Job(NamedTuple):
    request: Request
    load: float = 0.9
    intruder: str | None = None  # starts a process of their own on the job's first GPU


class DemoJobs:
    """Asks for a few leases on the last idle nodes, and runs simulated processes under them."""

    def __init__(self, service: Service, nodes: Sequence[SimulatedNode]) -> None:
        self._service, self._nodes = service, {each.name: each for each in nodes}
        self._jobs: dict[str, _Job] = {}  # by lease
        self._running: dict[str, Lease] = {}

    def submit(self) -> None:
        """Makes the leases and the reservation. What the rules refuse is left out."""
        large, desks = self._last_idle("h100"), self._last_idle("desk")
        for job in _jobs(large, desks):
            # The keys keep a second run on the same database from doubling the jobs.
            request = replace(job.request, ttl=_TTL)
            result = self._service.allocator.allocate(request, f"demo-{request.job}", wait=True)
            if not isinstance(result, Refusal):
                self._jobs[result.lease.id] = job
        if large:
            course = Request(
                gpus=4 * MILLI, select=_on(large[-1]), user="user-5", team="students", job="course"
            )
            start = (self._service.ledger.clock() // DAY + 2) * DAY + 9 * _HOUR
            self._service.bookings.reserve(
                course, start, 8 * _HOUR, False, f"demo-{start}", False, course.user
            )
        self.follow()

    def follow(self) -> None:
        """Starts the jobs whose leases were granted, and stops those whose leases are over."""
        now = self._service.ledger.clock()
        for name, job in list(self._jobs.items()):
            lease = self._service.state.lease(name)
            if lease is None or not lease.live or lease.notice or now >= lease.runs_until:
                self._stop(name)
            elif lease.members and name not in self._running:
                self._start(lease, job)

    def _start(self, lease: Lease, job: _Job) -> None:
        self._running[lease.id], user = lease, lease.request.user
        for member in lease.members:
            self._nodes[member.node].processes.append(Process(user, 8 * GIB, lease.id, age=0))
        for at, gpu in enumerate(self._gpus_of(lease)):
            gpu.processes.append(Process(user, gpu.memory * 2 // 3, lease.id, age=0))
            gpu.utilization, gpu.temperature = job.load, 35 + round(35 * job.load)
            if job.intruder and not at:
                gpu.processes.append(Process(job.intruder, 4 * GIB))

    def _stop(self, name: str) -> None:
        if lease := self._running.pop(name, None):
            for node in (self._nodes[each.node] for each in lease.members):
                node.processes = [each for each in node.processes if each.lease != name]
            for gpu in self._gpus_of(lease):
                gpu.processes, gpu.utilization, gpu.temperature = [], 0, 35
            self._service.allocator.release(name, True, None, None, lease.request.user, None)
        del self._jobs[name]

    def _gpus_of(self, lease: Lease) -> list[SimulatedGpu]:
        uuids = {gpu.uuid for member in lease.members for gpu in member.gpus}
        return [gpu for member in lease.members for gpu in self._nodes[member.node].gpus if gpu.uuid in uuids]

    def _last_idle(self, kind: str) -> list[str]:
        of_kind = (each for each in self._nodes.values() if each.name.endswith(kind))
        return [each.name for each in of_kind if not any(gpu.used for gpu in each.gpus)][-2:]


def _jobs(large: Sequence[str], desks: Sequence[str]) -> Iterator[_Job]:
    if large:
        eight = Request(gpus=8 * MILLI, gpu_model=("H100",), select=_on(*large), max_runtime=6 * _HOUR)
        yield _Job(
            replace(eight, select=_on(large[0]), user="user-1", team="vision", job="pretrain"),
        )
        yield _Job(
            replace(
                eight,
                workers=len(large),
                max_runtime=12 * _HOUR,
                user="user-2",
                team="language",
                job="finetune",
            )
        )
    if desks:
        one = Request(gpus=MILLI, team="students")
        yield _Job(
            replace(one, select=_on(desks[0]), user="user-3", job="sweep", preemptible=True, max_runtime=DAY),
            intruder="user-6",
        )
        yield _Job(replace(one, select=_on(desks[-1]), user="user-4", job="notebook"), load=0)


def _on(*nodes: str) -> LabelSelection:
    return (("node", nodes),)
