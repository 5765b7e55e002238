"""Which cores the connections' threads may use."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import pytest

from promalloc.http_server.huddle import STAY_SECONDS, TURNS, WITHIN_SECONDS, Huddle

EVERY_CORE = os.sched_getaffinity(0)


class Connections:
    def __init__(self, *threads):
        self.now, self.threads, self._huddle = 1000.0, threads, Huddle(lambda: self.now)

    def request(self, thread, after):
        """The cores on which it is answered."""
        self.now += after
        return thread.submit(lambda: self._huddle.follow() or os.sched_getaffinity(0)).result()

    def take_turns(self, count, after=0.001):
        return [self.request(thread, after) for thread in islice(cycle(self.threads), count)]


@pytest.fixture
def two():
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        yield Connections(one, other)


def test_a_crowd_shares_one_core_for_a_while(two):
    *_, one, other = two.take_turns(TURNS + 2)
    assert one == other and len(one) == 1 and one <= EVERY_CORE
    assert os.sched_getaffinity(0) == EVERY_CORE
    two.now += STAY_SECONDS
    assert two.take_turns(TURNS - 1) == [EVERY_CORE] * (TURNS - 1)


def test_one_quick_client_and_several_slow_ones_are_no_crowd(two):
    assert all(two.request(two.threads[0], 0.001) == EVERY_CORE for _ in range(3 * TURNS))
    two.now += WITHIN_SECONDS
    assert two.take_turns(3 * TURNS, after=0.01) == [EVERY_CORE] * 3 * TURNS


def test_requests_go_on_where_it_is_forbidden(two, monkeypatch):
    def forbidden(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", forbidden)
    assert two.take_turns(2 * TURNS) == [EVERY_CORE] * 2 * TURNS
