"""The whole allocator in this process, on simulated nodes and a clock that the test moves.

Nothing runs by itself: the allocator sees a change to a node only after `scrape`.

    cluster = make_cluster(node("a", gpus=8))
    lease = cluster.grant(gpus=2)
    cluster.start(lease)
    cluster.scrape()
"""

import threading
import zlib
from contextlib import contextmanager
from math import inf
from pathlib import Path

from promalloc.model.snapshot import Signal, Snapshot
from promalloc.model.units import GIB
from promalloc.rules.file import RulesFile
from promalloc.service.service import Service
from promalloc.site.demo import Process, SimulatedGpu, SimulatedNode, mixed_fleet
from promalloc.site.demo_jobs import DemoJobs
from promalloc.store.store import Store
from promalloc.telemetry.direct import parse_scrape
from promalloc.telemetry.source import SignalTrial, TelemetryError
from promalloc.telemetry.target import Target
from promalloc.web.app import create_app
from promalloc.web.schemas.fields import timestamp
from tests.support.tools import REPOSITORY

START = 1_800_000_000.0
INTERVAL = 15


def node(name, gpus=0, *, gpu=None, **facts):
    """`gpu` holds the GPUs' fields, such as `model` and `memory`; `facts` the node's."""
    devices = [SimulatedGpu(f"GPU-{name}-{index}", **(gpu or {})) for index in range(gpus)]
    address = "127." + ".".join(map(str, zlib.crc32(name.encode()).to_bytes(4)[:3]))
    return SimulatedNode(name, devices, **{"address": address, **facts})


def demo_cluster(make_cluster):
    """What `promalloc up --demo 20` starts, with its jobs."""
    nodes = mixed_fleet(20)
    cluster = make_cluster(*nodes, rules=(REPOSITORY / "rules/default.yaml").read_text())
    cluster.demo_jobs = DemoJobs(cluster.service, nodes)
    cluster.demo_jobs.submit()
    cluster.scrape(after=0)
    return cluster


def indices(lease, member=0):
    return [gpu["index"] for gpu in lease["members"][member]["gpus"]]


def nodes_of(lease):
    return [member["node"] for member in lease["members"]]


def reasons(problem):
    return {each["reason"]: each["nodes"] for each in problem["reasons"]}


def run_loops(service, *names):
    loops = {loop.name: loop for loop in service.loops()}
    for name in names:
        loops[name].run()


@contextmanager
def writer_blocked(service):
    """Keeps the writer inside a transaction until the block ends."""
    entered, leave = threading.Event(), threading.Event()

    def block(write):
        write.ends_batch = True
        entered.set()
        leave.wait()

    service.ledger.writer.submit(block, "", urgent=False, deadline=inf)
    entered.wait()
    try:
        yield
    finally:
        leave.set()


class Cluster:
    description = "simulated nodes"
    pause = INTERVAL
    reported_interval = None  # in place of the measured one

    def __init__(self, directory: Path, nodes, rules="version: 1"):
        directory.mkdir(parents=True, exist_ok=True)
        self.nodes = {each.name: each for each in nodes}
        self.now = START
        self.signals: dict[str, Signal] = {}
        self.signal_problems = {}
        self.outage: str | None = None
        self.frozen: set[str] = set()  # nodes whose last scrape only ages
        self.database = directory / "leases.db"
        self.rules_file = directory / "rules.yaml"
        self.rules_file.write_text(rules)
        self._targets = {}
        self._open()
        self.scrape(after=0)

    def close(self):
        self.service.close()

    def restart(self):
        """A new allocator on the same database. It reads the scrapes that were already taken."""
        self.close()
        self._open()
        self.run_loops("telemetry")

    def run_loops(self, *names):
        """Runs these loops from the product's table, once each and in this order."""
        run_loops(self.service, *names)

    def scrape(self, after=INTERVAL):
        """Time passes, every node is scraped, and the allocator catches up."""
        self.now += after
        self.take_samples()
        self.run_loops("telemetry")
        self.wait(0.001)

    def take_samples(self):
        """Scrapes every node. The allocator sees nothing of it until its telemetry loop runs."""
        for name, simulated in self.nodes.items():
            if name in self.frozen:
                continue
            labels = {"job": "promalloc", "instance": f"{name}:10835"}
            target = self._targets.setdefault(name, Target(labels, was_up=False))
            target.record_scrape(self.now, self.now, simulated.up)
            target.interval = self.reported_interval or target.interval
            if simulated.up:
                target.ingest(parse_scrape(simulated.exposition()))

    def wait(self, seconds):
        """Time passes with no scrape."""
        self.now += seconds
        self.run_loops(
            *("database", "deadlines", "activity", "peaks", "waste", "vanished GPUs"),
            *("bookings", "reservations", "queue", "rule events", "events"),
        )

    def set_rules(self, text):
        self.rules_file.write_text(text)
        self.run_loops("rules", "rules")  # a changed file is loaded once it is the same at two looks

    def read(self, policy, on_part=None):
        if self.outage:
            raise TelemetryError(self.outage)
        reports = tuple(target.report() for name, target in self._targets.items() if name in self.nodes)
        return Snapshot(reports, dict(self.signals))

    def try_signals(self, queries, reports):
        failing = {name: "it fails" for name in queries if name not in self.signals}
        return SignalTrial(self.signals, failing)

    def ask(self, **request):
        return self.http.post("/allocate", json=request)

    def grant(self, **request):
        reply = self.ask(**request)
        assert reply.status_code == (200 if request.get("dry_run") else 201), reply.json
        return reply.json

    def queue(self, **request):
        reply = self.ask(wait=True, **request)
        assert reply.status_code == 202, reply.json
        return reply.json

    def time_in(self, seconds):
        return timestamp(self.now + seconds)

    def reserve(self, after, duration, **request):
        reply = self.http.post(
            "/reservations", json={"start": self.time_in(after), "duration": duration, **request}
        )
        assert reply.status_code == 201, reply.json
        return reply.json

    def refusal(self, code, **request):
        reply = self.ask(**request)
        assert reply.json.get("code") == code, reply.json
        return reply.json

    def release(self, lease, stopped=False):
        reply = self.http.delete(f"/leases/{lease['lease']}?stopped={str(stopped).lower()}")
        assert reply.status_code == 200, reply.json
        return reply.json

    def get(self, path):
        reply = self.http.get(path)
        assert reply.status_code == 200, reply.json
        return reply.json

    def state_of(self, lease):
        return self.get(f"/leases/{lease['lease']}")["state"]

    def gpus(self, name):
        return [gpu["state"] for gpu in self.get(f"/nodes/{name}")["gpus"]]

    def start(self, lease, vram=GIB, memory=GIB, cpus=0.0, tagged=True):
        """Runs a process for each member, on its node and on each of its GPUs."""
        tag = lease["lease"] if tagged else ""
        for member in lease["members"]:
            host = self.nodes[member["node"]]
            host.processes.append(Process(lease["user"], memory, tag, age=0, cpus=cpus))
            granted = {gpu["uuid"] for gpu in member["gpus"]}
            for gpu in _devices(host):
                if gpu.uuid in granted:
                    gpu.processes.append(Process(lease["user"], vram, tag, age=0))

    def stop(self, lease):
        for host in self.nodes.values():
            for place in (host, *_devices(host)):
                place.processes[:] = [each for each in place.processes if each.lease != lease["lease"]]

    def _open(self):
        self.service = Service(Store(self.database), RulesFile(self.rules_file), self, lambda: self.now)
        self.http = create_app(self.service).test_client()


def _devices(host):
    return [device for gpu in host.gpus for device in (gpu, *gpu.slices)]
