"""Real exporters on the NVML stand-in under one real Prometheus, and a real `promalloc serve` on top.

A busy machine misses a scrape now and then. So a test waits for the answer that it expects, and fails at once
only on a grant that must never happen.
"""

from contextlib import ExitStack, contextmanager
from itertools import count

from tests.support.allocator import Allocator
from tests.support.exporter import running_exporter
from tests.support.prometheus import Prometheus, Target
from tests.support.waiting import wait_until
from tests.telemetry.reader import rules_for

IDLE = ["gpu.*.memory_used_mib=0", "gpu.*.utilization=0", "gpu.*.compute_processes="]


class Site:
    def __init__(self, prometheus, exporters):
        self.prometheus = prometheus
        self.exporters = exporters

    def allocator(self, directory, job, url=None, **telemetry):
        url = url or self.prometheus.url
        return Allocator(directory, f"--prometheus={url}", rules=rules_for(job, **telemetry))

    @contextmanager
    def between_scrapes(self, allocator, is_right):
        """Pauses Prometheus at a moment when the allocator's view is right."""
        while True:
            wait_until(is_right, 60)
            with self.prometheus.paused():
                allocator.get("/-/healthy")  # lets an answer that was on its way land
                if is_right():
                    yield
                    return


@contextmanager
def running_site(directory, jobs):
    """Starts Prometheus and the exporters in `jobs`, which is {scrape job: {node: fake NVML scenario}}.

    Each test selects one scrape job, so that it sees only its own nodes.
    """
    exporters, targets, seeds = {}, [], count(100)
    with ExitStack() as stack:
        for job, nodes in jobs.items():
            for name, scenario in nodes.items():
                lines = [*IDLE, f"seed={next(seeds)}"] if scenario else []
                exporters[name] = stack.enter_context(
                    running_exporter(scenario, f"--node={name}", lines=lines)
                )
                targets.append(Target(exporters[name].target, job=job))
        yield Site(stack.enter_context(Prometheus(directory, targets, scrape_interval=1)), exporters)


def granted(allocator, **request):
    """Repeats the request until it is granted, and returns the lease."""
    return wait_until(lambda: (reply := allocator.ask(**request)).ok and reply.json(), 60, what=f"{request}")


def refused(allocator, code, words="", **request):
    """Repeats the request until its refusal has this code and these words, and returns that reply."""

    def has_the_reason():
        reply = allocator.ask(**request)
        assert not reply.ok, reply.text
        return reply.json()["code"] == code and words in reply.text and [reply]

    return wait_until(has_the_reason, 60, what=f"{code} with {words!r} for {request}")[0]


def gpu_states(allocator, node):
    reply = allocator.call("GET", f"/nodes/{node}")
    return [gpu["state"] for gpu in reply.json()["gpus"]] if reply.ok else []


def wait_for_gpus(allocator, node, states):
    wait_until(lambda: gpu_states(allocator, node) == states, 60, what=f"the GPUs of {node} to be {states}")


def release(allocator, lease, **parameters):
    reply = allocator.call("DELETE", f"/leases/{lease['lease']}", params=parameters)
    assert reply.json()["state"] == "released", reply.text
