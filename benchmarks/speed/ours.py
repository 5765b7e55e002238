"""promalloc as one of the three systems. A job is placed when its reply has arrived."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from benchmarks.rig import Caller, Json
from benchmarks.scraped import Site
from benchmarks.speed.timing import Job, Placements, System


def request_for(job: Job) -> Json:
    size = {"gpus": job.gpus, "cpus": job.cpus, "memory": f"{job.memory_gib}GiB"}
    return {"job": job.name, "workers": job.workers, **size}


@contextmanager
def promalloc(site: Site) -> Iterator[System]:
    with site.allocator() as allocator:
        site.wait_until_read(allocator)
        caller, placements = Caller(allocator.address), Placements()

        def submit(job: Job) -> None:
            reply = caller.call("POST", "/allocate", request_for(job), [201])
            placements.note(job.name, [each["id"] for each in reply.json["members"]], reply.ended_at)

        assert allocator.process
        yield System(version("promalloc"), submit, placements, [allocator.process.pid])
