"""Simulated nodes whose metrics a test can alter."""

from contextlib import contextmanager

from promalloc.site.demo import simulated_exporters
from tests.support.prometheus import Prometheus, Target

# The series that alone make a node usable.
MINIMAL = """\
promalloc_node_info{node="plain",address="127.0.2.7",arch="x86_64",version="1"} 1
promalloc_collector_success{collector="cpu"} 1
promalloc_collector_success{collector="memory"} 1
promalloc_collector_success{collector="gpu"} 1
promalloc_cpu_cores 8
promalloc_cpu_used_cores 2
promalloc_memory_total_bytes 68719476736
promalloc_memory_available_bytes 34359738368
promalloc_gpu_info{uuid="GPU-plain",index="0",model="NVIDIA L4"} 1
promalloc_gpu_healthy{uuid="GPU-plain"} 1
promalloc_gpu_memory_total_bytes{uuid="GPU-plain"} 24000000000
promalloc_gpu_memory_used_bytes{uuid="GPU-plain"} 0
promalloc_gpu_memory_free_bytes{uuid="GPU-plain"} 24000000000
promalloc_gpu_utilization_ratio{uuid="GPU-plain"} 0
"""


class TextNode:
    up = True

    def __init__(self, text):
        self.text = text

    def exposition(self):
        return self.text


@contextmanager
def scraped(directory, jobs, **options):
    """Yields a Prometheus that scrapes `jobs`, given as {job: [node or (node, target labels)]}."""
    entries = [
        (job, *(each if isinstance(each, tuple) else (each, {})))
        for job, fleet in jobs.items()
        for each in fleet
    ]
    nodes = list({id(node): node for _, node, _ in entries}.values())
    with simulated_exporters(nodes) as addresses:
        address_of = dict(zip(map(id, nodes), addresses, strict=True))
        targets = [Target.simulated(address_of[id(node)], job, **labels) for job, node, labels in entries]
        with Prometheus(directory, targets, **options) as prometheus:
            prometheus.wait_for(f"count(up == 1) == {len(targets)}", 60)
            yield prometheus
