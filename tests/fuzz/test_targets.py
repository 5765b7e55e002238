"""Keeps the fuzzers working between their runs."""

import pytest

from tests.fuzz import replies, rules, units


@pytest.mark.parametrize("target", [rules, units])
def test_the_seeds_pass(target):
    assert [target.check(seed) for seed in target.SEEDS]


def test_the_reply_fuzzer_starts_from_free_cards_and_from_busy_ones():
    frees = [seed[0] for seed in replies.SEEDS if replies.check(seed)]
    assert frees == [replies.READINGS, replies.FULL, replies.FULL]
