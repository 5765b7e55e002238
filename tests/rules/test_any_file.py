"""Whatever a file holds, the loader gives a policy or problems with lines, and raises nothing else."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from promalloc.model.policy import Policy
from promalloc.rules.document import RulesError
from tests.rules.loading import EVERY_KEY, load

PIECES = re.findall(r"[\w.*-]+|\s+|.", EVERY_KEY)
TRICKY = [
    *"[]{}:,-?&*!|>'\"%@`#~\t\r\n\\\x00\x85\ufeff",
    *("<<", "&a ", "*a", "---\n", "null", "1e99", "-1", "0", "nan", "9" * 400, '""', r'"\ud800"', "[]", "{}"),
]


def assert_loads_or_explains(content):
    try:
        assert isinstance(load(content), Policy)
    except RulesError as error:
        assert error.problems
        assert all(line >= 1 and message.isprintable() for line, message in error.problems)


@given(st.binary(max_size=60) | st.lists(st.sampled_from(TRICKY + PIECES)).map("".join))
@settings(max_examples=300)
def test_noise(content):
    assert_loads_or_explains(content)


@given(st.dictionaries(st.sampled_from(range(len(PIECES))), st.sampled_from(TRICKY + PIECES), max_size=3))
@settings(max_examples=300)
def test_a_good_file_with_a_few_slips(slips):
    assert_loads_or_explains("".join(slips.get(place, piece) for place, piece in enumerate(PIECES)))


def test_a_good_file_cut_short():
    for count in range(len(PIECES)):
        assert_loads_or_explains("".join(PIECES[:count]))
