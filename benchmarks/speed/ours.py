"""Runs promalloc for the comparison. A job counts as placed when its reply has arrived."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version

from benchmarks.rig import Caller, Json
from benchmarks.scraped import Site
from benchmarks.speed.timing import Job, Placements, System
from tests.support.postgres import Postgres

DATABASES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


def request_for(job: Job) -> Json:
    size = {"gpus": job.gpus, "cpus": job.cpus, "memory": f"{job.memory_gib}GiB"}
    return {"job": job.name, "workers": job.workers, **size}


@contextmanager
def promalloc(site: Site, database: str) -> Iterator[System]:
    """Yields an allocator on a new database, once it has read every node."""
    with ExitStack() as stack:
        allocator, processes = site.allocator(), []
        if database == "postgres":
            server = stack.enter_context(Postgres(site.directory / "postgres"))
            allocator.database = server.new_database()
            processes.append(server.process)
        processes.append(stack.enter_context(allocator).process)
        site.wait_until_read(allocator)
        caller, placements = Caller(allocator.address), Placements()

        def submit(job: Job) -> None:
            reply = caller.call("POST", "/allocate", request_for(job), [201])
            placements.note(job.name, [each["id"] for each in reply.json["members"]], reply.ended_at)

        yield System(version("promalloc"), submit, placements, [each.pid for each in processes if each])
