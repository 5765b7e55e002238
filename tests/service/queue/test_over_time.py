"""Any mix of requests, ends, preemptions, reservations, faults and time keeps the queue's promises."""

import shutil
import tempfile
from collections import Counter
from datetime import datetime
from pathlib import Path

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.cluster import INTERVAL, Cluster, node

RULES = """version: 1
telemetry: {steady_for: 0s}
queue: {hold_for: 2m, min_runtime: 45s}
reservations: {max_share: 100%}
quotas: [{team: x, gpus: 6, borrow: true}, {user: q, cpus: 16}]
"""
MIN_RUNTIME = 45
SHAPES = {
    "gpus": st.sampled_from([0, 0.5, 1, 1, 2, 4]),
    "cpus": st.sampled_from([1, 4, 8]),
    "workers": st.sampled_from([1, 1, 2]),
    "team": st.sampled_from("xy"),
    "user": st.sampled_from("pq"),
}
TERMS = {
    "priority": st.sampled_from([0, 0, 1, 2]),
    "max_runtime": st.sampled_from([None, "1m", "2m", "5m", "5m"]),
    "preemptible": st.sampled_from([False, False, True]),
    "wait": st.sampled_from([True, True, False]),
}


def moment(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


class Site(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.cluster = Cluster(self.folder, [node(name, gpus=4, cpus=16) for name in "abc"], RULES)
        self.cluster.scrape()
        self.leases, self.consent, self.promises, self.reservations = [], {}, {}, []
        self.stubborn, self.is_excused = (
            set(),
            False,
        )  # a fault, or a holder that will not stop, voids the promises

    def running(self):
        return [each for each in self.leases if each["members"]]

    @rule(requests=st.lists(st.fixed_dictionaries(SHAPES | TERMS), min_size=1, max_size=3))
    def ask(self, requests):
        for request in requests:
            reply = self.cluster.ask(**request, ttl="1d", grace="15s")
            assert reply.status_code in (201, 202, 403, 409), reply.json
            self.consent[reply.json.get("lease")] = request["preemptible"]

    @rule(
        request=st.fixed_dictionaries(SHAPES),
        ahead=st.sampled_from([0, 90, 180, 400]),
        minutes=st.integers(1, 4),
    )
    def reserve(self, request, ahead, minutes):
        when = {"start": self.cluster.time_in(ahead), "duration": f"{minutes}m"}
        reply = self.cluster.http.post("/reservations", json=request | when)
        assert reply.status_code in (201, 403, 409), reply.json
        self.reservations += [(reply.json, request)] * (reply.status_code == 201)

    @precondition(lambda self: self.leases)
    @rule(pick=st.integers(0, 99), stopped=st.booleans())
    def end(self, pick, stopped):
        self.release(self.leases[pick % len(self.leases)], stopped)

    @precondition(lambda self: self.running())
    @rule(pick=st.integers(0, 99))
    def ask_for_more_time(self, pick):
        self.cluster.http.post(
            self.running()[pick % len(self.running())]["renew_url"], json={"max_runtime": "9m"}
        )

    @precondition(lambda self: len(self.consent) > 15 and self.running())
    @rule(pick=st.integers(0, 99))
    def go_wrong(self, pick):
        self.is_excused = True
        if pick % 2:
            self.stubborn.add((lease := self.running()[pick % len(self.running())])["lease"])
            self.cluster.start(lease)
        else:
            self.cluster.nodes["abc"[pick % 3]].up ^= True

    @rule(scrapes=st.integers(1, 12))
    def pass_time(self, scrapes):
        for _ in range(scrapes):
            self.cluster.scrape(after=INTERVAL)
            for lease in self.cluster.get("/leases")["leases"]:
                is_up = lease["members"] and lease["running_seconds"] >= (lease["max_runtime_seconds"] or 1e9)
                if (is_up or lease["grace_left_seconds"] == 0) and lease["lease"] not in self.stubborn:
                    self.release(lease, stopped=True)
            self.promises_are_kept()

    def release(self, lease, stopped):
        self.cluster.stop(lease)
        self.cluster.release(lease, stopped)

    @invariant()
    def promises_are_kept(self):
        cluster, held = self.cluster, Counter()
        cluster.wait(0)
        self.leases = cluster.get("/leases")["leases"]
        for lease in self.leases:
            name, hold = lease["lease"], (lease["queue"] or {}).get("hold") or {}
            for member in lease["members"]:
                held.update(
                    {
                        member["node"]: member["cpus"] / 16,
                        **{gpu["uuid"]: gpu["share"] for gpu in member["gpus"]},
                    }
                )
            if lease["preempt_at"]:
                assert (
                    self.consent[name]
                    and moment(lease["preempt_at"]) >= moment(lease["granted_at"]) + MIN_RUNTIME + 15
                )
            if hold.get("starts_by"):
                self.promises[name] = min(hold["starts_by"], self.promises.get(name, "9"))
            if lease["queue"] and name in self.promises and not self.is_excused:
                assert cluster.now <= moment(self.promises[name]) and hold.get("starts_by"), lease
        assert max(held.values(), default=0) <= 1, held
        for reservation, request in () if self.is_excused else self.reservations:
            if moment(reservation["start"]) <= cluster.now < moment(reservation["start"]) + INTERVAL + 1:
                cluster.grant(**request, reservation=reservation["reservation"], dry_run=True)

    def teardown(self):
        """If all jobs end, every job starts."""
        try:
            self.stubborn.clear()
            for each in self.cluster.nodes.values():
                each.up = True
            for _ in range(200):
                if not self.leases:
                    break
                for lease in self.running():
                    self.release(lease, stopped=True)
                self.pass_time(1)
            assert self.leases == []
        finally:
            self.cluster.close()
            shutil.rmtree(self.folder)


TestOverTime = Site.TestCase
TestOverTime.settings = settings(
    max_examples=15, stateful_step_count=30, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
