"""Keeps the fuzzers working between their runs."""

import json
from itertools import product

import pytest

from tests.fuzz import replies, rules, units


@pytest.mark.parametrize("target", [rules, units])
def test_the_seeds_pass(target):
    assert [target.check(seed) for seed in target.SEEDS]


def test_the_reply_fuzzer_starts_from_free_gpus_and_from_busy_ones():
    frees = [seed[0] for seed in replies.SEEDS if replies.check(seed)]
    assert frees == [replies.READINGS, replies.FULL, replies.FULL]


def test_no_one_odd_value_in_a_reply_frees_a_gpu():
    for seed in replies.SEEDS:
        count = len(json.loads(seed[1:]).get("data", {}).get("result", ()))
        for position, value in product(range(count), replies.ODD_VALUES):
            reply = json.loads(seed[1:])
            series = reply["data"]["result"][position]
            (series.get("values") or [series["value"]])[-1][1] = value
            assert set(replies.check(seed[:1] + json.dumps(reply).encode())) <= {"GPU-plain"}
