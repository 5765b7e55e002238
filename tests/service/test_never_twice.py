"""Random histories, judged by books of their own that share nothing with the allocator's."""

import tempfile
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from promalloc.model.units import GIB
from promalloc.site.demo import Process
from tests.support.cluster import Cluster, node

CPUS, RAM, VRAM, GPUS = 8, 64 * GIB, 40 * GIB, 2
NAMES = ("a", "b")
STALE_AFTER = 45
RULES = f"version: 1\ntelemetry: {{warm_up: 365d, stale_after: {STALE_AFTER}s}}"

gpu_requests = st.sampled_from(
    [{}, {"gpus": 1}, {"gpus": 2}, {"gpus": 0.25}, {"gpus": 0.6}, {"vram": "10GiB"}, {"vram": "25GiB"}]
)
shapes = st.sampled_from([{}, {}, {"colocate": True}, {"colocate": True, "head": True, "ports": 2}])
choice = st.integers(0, 100)


class Books(RuleBasedStateMachine):
    """Every job is tagged, and no job starts unseen under a warm lease, so the allocator can be exact."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        hosts = [
            node(name, GPUS, gpu={"memory": VRAM, "reserved": 0}, cpus=CPUS, memory=RAM) for name in NAMES
        ]
        self.cluster = Cluster(Path(self.directory.name), hosts, RULES)
        self.live = {}
        self.deadlines = {}
        self.unsettled = []  # ended since the last scrape, with no word that the job had stopped
        self.stopped = set()
        self.look()

    def teardown(self):
        self.cluster.close()
        self.directory.cleanup()

    def look(self):
        self.seen_at = self.cluster.now
        self.seen = {
            getattr(place, "uuid", host.name): list(place.processes)
            for host in self.cluster.nodes.values()
            for place in (host, *host.gpus)
        }

    def pick(self, number):
        return list(self.live.values())[number % len(self.live)]

    @rule(
        gpu_requests=gpu_requests,
        cpus=st.integers(0, 5),
        ram=st.integers(0, 40),
        workers=st.integers(1, 2),
        shape=shapes,
    )
    def grant(self, gpu_requests, cpus, ram, workers, shape):
        self.ask(**gpu_requests, cpus=cpus, memory=f"{ram}GiB", workers=workers, **shape)

    @rule(gpus=st.integers(0, 3), cpus=st.integers(1, 10), ram=st.integers(0, 80), uneven=st.booleans())
    def grant_a_total(self, gpus, cpus, ram, uneven):
        self.ask(total={"gpus": gpus, "cpus": cpus, "memory": f"{ram}GiB"}, uneven=uneven)

    def ask(self, **request):
        reply = self.cluster.ask(**request, ttl="1m")
        if reply.status_code != 201:
            assert reply.json["code"] in ("busy", "telemetry_stale", "never_fits")
            if suggestion := reply.json.get("suggestion"):
                self.cluster.grant(**suggestion, dry_run=True)
            return
        lease = reply.json
        assert self.cluster.now - self.seen_at <= STALE_AFTER
        self.live[lease["lease"]], self.deadlines[lease["lease"]] = lease, self.cluster.now + 60
        for member in lease["members"]:
            self.check_host(member)
            for gpu in member["gpus"]:
                self.check_gpu(gpu)

    def check_host(self, member):
        here = [
            (key, m)
            for key, each in self.live.items()
            for m in each["members"]
            if m["node"] == member["node"]
        ]
        assert sum(each["cpus"] for _, each in here) <= CPUS
        ports = [port for _, each in here for port in each["ports"]]
        assert len(set(ports)) == len(ports)
        if member["memory_bytes"]:
            assert self.needed(member["node"], [(key, each["memory_bytes"]) for key, each in here]) <= RAM

    def check_gpu(self, gpu):
        grants = [
            (lease["lease"], each)
            for lease in (*self.live.values(), *self.unsettled)
            for member in lease["members"]
            for each in member["gpus"]
            if each["uuid"] == gpu["uuid"]
        ]
        assert sum(round(each["share"] * 1000) for _, each in grants) <= 1000
        assert self.needed(gpu["uuid"], [(key, each["vram_bytes"]) for key, each in grants]) <= VRAM

    def needed(self, place, grants):
        """Everyone's use as last seen, with each lease raised to its grants."""
        granted = {key: sum(amount for other, amount in grants if other == key) for key, _ in grants}
        used = dict.fromkeys(granted, 0)
        for process in self.seen[place]:
            if process.lease not in self.stopped:
                used[process.lease] = used.get(process.lease, 0) + process.memory
        return sum(max(amount, granted.get(key, 0)) for key, amount in used.items())

    @precondition(lambda self: self.live)
    @rule(number=choice, vram=st.integers(1, 12), ram=st.integers(1, 20))
    def start_a_process(self, number, vram, ram):
        if self.has_room(vram, ram):
            self.cluster.start(self.pick(number), vram=vram * GIB, memory=ram * GIB)

    @rule(name=st.sampled_from(NAMES), index=st.integers(0, GPUS - 1), size=st.integers(0, 20))
    def work_by_hand(self, name, index, size):
        host = self.cluster.nodes[name]
        for place in (host, host.gpus[index]):
            place.processes[:] = [each for each in place.processes if each.lease]
            if size and self.has_room(size, size):
                place.processes.append(Process("by-hand", size * GIB))

    def has_room(self, vram, ram):
        hosts = self.cluster.nodes.values()
        return all(gpu.used + vram * GIB <= VRAM for host in hosts for gpu in host.gpus) and all(
            sum(each.memory for each in host.processes) + ram * GIB <= RAM for host in hosts
        )

    @precondition(lambda self: self.live)
    @rule(number=choice)
    def renew(self, number):
        lease = self.pick(number)
        assert self.cluster.http.post(lease["renew_url"]).json["state"] == "active"
        self.deadlines[lease["lease"]] = self.cluster.now + 60

    @precondition(lambda self: self.live)
    @rule(number=choice, stop=st.booleans())
    def release(self, number, stop):
        lease = self.live.pop(self.pick(number)["lease"])
        self.cluster.release(lease, stopped=stop)
        if stop:
            self.cluster.stop(lease)
            self.stopped.add(lease["lease"])
            self.unsettled = [each for each in self.unsettled if each["lease"] != lease["lease"]]
        else:
            self.unsettled.append(lease)

    @precondition(lambda self: any(lease["members"][1:] for lease in self.live.values()))
    @rule(number=choice)
    def give_a_member_back(self, number):
        lease = next(each for each in self.live.values() if each["members"][1:])
        member = lease["members"][number % len(lease["members"])]
        rest = self.cluster.http.delete(f"/leases/{lease['lease']}/members/{member['id']}").json
        self.live[lease["lease"]] = rest
        self.unsettled.append(lease | {"members": [member]})

    @rule(seconds=st.sampled_from([1, 15, 50]), scraped=st.sampled_from([True, True, True, False]))
    def let_time_pass(self, seconds, scraped):
        if scraped:
            self.cluster.scrape(after=seconds)
            self.unsettled.clear()
            self.look()
        else:
            self.cluster.wait(seconds)
        for key, lease in list(self.live.items()):
            running = {process.lease for member in lease["members"] for process in self.seen[member["node"]]}
            if self.cluster.state_of(lease) == "expired":
                assert self.cluster.now >= self.deadlines[key] and key not in running
                self.unsettled.append(self.live.pop(key))

    @precondition(lambda self: self.live or self.unsettled)
    @rule()
    def restart(self):
        self.cluster.restart()

    @invariant()
    def no_answered_lease_is_lost(self):
        assert {each["lease"] for each in self.cluster.get("/leases")["leases"]} == self.live.keys()


TestNothingIsGrantedBeyondWhatIsFree = Books.TestCase
TestNothingIsGrantedBeyondWhatIsFree.settings = settings(
    max_examples=60, stateful_step_count=50, phases=[Phase.generate]
)
