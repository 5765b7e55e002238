"""Freezes the database, and makes the calls by which the checker judges the allocators meanwhile."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from random import Random

import psutil

from tests.faults.caller import TIMEOUT, Caller, allocation, dry_run, read, release, renewal
from tests.faults.checker.availability import COMMITS_SENT_WITHIN, NOT_READY_WITHIN
from tests.faults.checker.history import is_definite, succeeded
from tests.faults.site import PROBE_POOL
from tests.support.waiting import wait_until

_REQUEST = {"user": "probe", "team": "probe", "select": PROBE_POOL, "ttl": "3m"}
_READS = (read("metrics", "/metrics"), read("nodes", "/nodes"), read("ready", "/-/ready"), dry_run(_REQUEST))
_RECOVERY_TIMEOUT = 120


def freeze_database(servers, name, recorder, finished):
    """Runs one freeze, and returns when it began and ended. `name` sets its jobs apart from other freezes'.

    Each allocator is sent a request, a renewal and a release, none of which is retried. The freeze lasts
    until they have all failed, so any effect that they have is a late one.
    """
    addresses = [each.address for each in servers.allocators]

    def new_caller():
        return closing(Caller("probe", addresses, recorder, Random(name), finished))

    def write(server, call):
        with new_caller() as own:
            own.call_one(server, call)

    with new_caller() as caller:
        _wait_until_ready(caller)
        writes, leases = [], []
        for server in range(len(addresses)):
            leases += [_grant(caller, f"{name}-{server}-{use}") for use in ("renewed", "released")]
            calls = (
                allocation(_REQUEST | {"job": f"{name}-{server}-new"}),
                renewal(leases[-2]),
                release(leases[-1]),
            )
            writes += [(server, call) for call in calls]
        with ThreadPoolExecutor(len(writes)) as pool, _frozen(servers):
            start = time.time()
            finished.wait(COMMITS_SENT_WITHIN)
            pending = [pool.submit(write, *each) for each in writes]
            _read_until(
                caller, lambda at: at > start + NOT_READY_WITHIN and all(each.done() for each in pending)
            )
            end = time.time()
        for each in pending:
            each.result()
        _wait_until_ready(caller)
    return start, end


def _grant(caller, job):
    def attempt():
        answer = caller.call(allocation(_REQUEST | {"job": job}))
        return succeeded(answer) and answer["reply"]["lease"]

    return wait_until(attempt, _RECOVERY_TIMEOUT, what="a lease for the freeze's probe", interval=0.5)


def _wait_until_ready(caller):
    def all_are_ready():
        return all(
            succeeded(caller.call_one(each, read("ready", "/-/ready"))) for each in caller.shuffled_servers()
        )

    wait_until(all_are_ready, _RECOVERY_TIMEOUT, what="every allocator to be ready", interval=0.2)


def _read_until(caller, is_enough):
    """Reads from all allocators in rounds, until one round began late enough and its dry runs were answered.

    It gives up quietly if a read hangs or that takes too long, since the checker reports what went wrong.
    """
    give_up_at = time.time() + TIMEOUT

    def one_round():
        began, answers = time.time(), []
        for call in _READS:
            answers += caller.race(call, call, call)
            if time.time() > give_up_at:
                return True
        return is_enough(began) and all(is_definite(each) for each in answers if each["op"] == "dry_run")

    wait_until(one_round, 10 * TIMEOUT, interval=0.5)


def _frozen(servers):
    return _stopped(servers.postgres.process.pid) if servers.postgres else _write_locked(servers.database)


@contextmanager
def _stopped(pid):
    """Stops a process and its children. Their connections stay open, and nothing on them is answered."""

    def stop(process):
        with suppress(psutil.NoSuchProcess):
            process.suspend()
            stack.callback(resume, process)
            wait_until(
                lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), interval=0.005
            )

    def resume(process):
        with suppress(psutil.NoSuchProcess):
            process.resume()

    with ExitStack() as stack:
        parent = psutil.Process(pid)
        stop(parent)  # first, so that it starts no more children
        for child in parent.children():
            stop(child)
        yield


@contextmanager
def _write_locked(path):
    with closing(sqlite3.connect(path, timeout=_RECOVERY_TIMEOUT, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield
