"""Allocators that are killed, run out of room, or share a database."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import requests

from promalloc.site.demo import simulated_exporters
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.postgres import PASSWORD
from tests.support.waiting import wait_until

GPUS = 32


@pytest.fixture
def make_allocator(tmp_path):
    numbers, rules = count(), "version: 1\ntelemetry: {steady_for: 0s}"
    with simulated_exporters([node("a", GPUS, cpus=10_000)]) as targets:
        yield lambda database=None: Allocator(
            tmp_path / str(next(numbers)), "--scrape", *targets, rules=rules, database=database
        )


def live(allocator):
    return {lease["lease"]: lease["members"] for lease in allocator.get("/leases")["leases"]}


def uuids(members):
    return [gpu["uuid"] for member in members for gpu in member["gpus"]]


def test_every_answered_grant_survives_a_kill_in_the_midst_of_others(make_allocator, location):
    with make_allocator(location) as allocator, ThreadPoolExecutor() as pool:
        allocator.wait_for_nodes(1)
        released, answered = allocator.grant(cpus=1), [allocator.grant(gpus=GPUS)]
        assert allocator.call("DELETE", f"/leases/{released['lease']}").ok

        def ask_until_killed():
            with suppress(requests.RequestException):
                while True:
                    answered.append(allocator.grant(cpus=1))

        askers = [pool.submit(ask_until_killed) for _ in range(3)]
        try:
            wait_until(lambda: len(answered) > 30, interval=0.001)
        finally:
            allocator.kill()
        for asker in askers:
            asker.result()

        allocator.start()
        survivors = live(allocator)
        assert all(survivors.get(lease["lease"]) == lease["members"] for lease in answered)
        assert released["lease"] not in survivors
        allocator.wait_for_nodes(1)
        assert allocator.ask(gpus=1).json()["code"] == "busy"


# A limit on file size makes the kernel refuse writes as a full disk does, and needs no privilege.
@pytest.mark.parametrize("room", [0, 6000], ids=["no room", "room for part of a commit"])
def test_a_full_disk_refuses_writes_loses_nothing_and_recovers(make_allocator, room):
    with make_allocator() as allocator:
        allocator.wait_for_nodes(1)
        kept = allocator.grant(gpus=GPUS - 1)
        before, path = live(allocator), f"/leases/{kept['lease']}"
        last_gpu = {"json": {"gpus": 1}, "headers": {"Idempotency-Key": "last"}}
        full_at = allocator.database.with_name("leases.db-wal").stat().st_size + room
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(allocator.process.pid, resource.RLIMIT_FSIZE, (full_at, usual[1]))

        for reply in (
            allocator.call("POST", "/allocate", **last_gpu),
            allocator.call("POST", f"{path}/renew"),
            allocator.call("DELETE", path),
            allocator.call("POST", "/nodes/a/drain"),
        ):
            assert (reply.status_code, reply.json().get("code")) == (503, "store_unavailable")
        if not room:  # with room for one page, the allocator's own trial write succeeds
            assert allocator.call("GET", "/-/ready").status_code == 503
            assert "promalloc_allocator_store_up 0.0" in allocator.call("GET", "/metrics").text
        assert live(allocator) == before
        assert allocator.ask(gpus=1, dry_run=True).status_code == 200
        assert allocator.ask(gpus=2, dry_run=True).status_code == 409

        resource.prlimit(allocator.process.pid, resource.RLIMIT_FSIZE, usual)
        wait_until(lambda: allocator.call("GET", "/-/ready").ok)
        last = allocator.call("POST", "/allocate", **last_gpu)
        assert last.status_code == 201
        allocator.kill()
        allocator.start()
        assert live(allocator) == before | {last.json()["lease"]: last.json()["members"]}


def test_two_allocators_on_one_database_never_grant_a_gpu_twice(make_allocator, location):
    first, second = make_allocator(location), make_allocator(location)
    with first, second, ThreadPoolExecutor(8) as pool:
        first.wait_for_nodes(1)
        second.wait_for_nodes(1)
        replies = list(pool.map(lambda allocator: allocator.ask(gpus=1), [first, second] * GPUS))
        assert sorted(reply.status_code for reply in replies) == [201] * GPUS + [409] * GPUS
        leases = [reply.json() for reply in replies if reply.ok]
        assert len({uuid for lease in leases for uuid in uuids(lease["members"])}) == GPUS

        assert first.call("DELETE", f"/leases/{leases[0]['lease']}?stopped=true").ok
        assert uuids(second.grant(gpus=1)["members"]) == uuids(leases[0]["members"])
        assert live(first) == live(second)
        assert PASSWORD not in first.log + second.log
