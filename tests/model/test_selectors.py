from math import inf, nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from promalloc.model.selectors import Selector, ValueKind


@pytest.mark.parametrize(
    ("kind", "pattern", "value", "accepted"),
    [
        (ValueKind.MODEL, "a10", "NVIDIA A10", True),
        (ValueKind.MODEL, "a10", "NVIDIA A100-SXM4-80GB", False),
        (ValueKind.MODEL, "A100 80GB", "NVIDIA A100-SXM4-80GB", True),
        (ValueKind.MODEL, "A100 40GB", "NVIDIA A100-SXM4-80GB", False),
        (ValueKind.MODEL, "A100*", "NVIDIA A100-SXM4-80GB", True),
        (ValueKind.MODEL, "100*", "NVIDIA A100-SXM4-80GB", False),
        (ValueKind.MODEL, "-", "NVIDIA A100-SXM4-80GB", False),
        (ValueKind.MODEL, "RTX4090", "NVIDIA GeForce RTX 4090", True),
        (ValueKind.MODEL, "rtx-4070ti", "NVIDIA GeForce RTX 4070 Ti SUPER", True),
        (ValueKind.MODEL, "RTX40*", "NVIDIA GeForce RTX 4090", True),
        (ValueKind.MODEL, "RTX409", "NVIDIA GeForce RTX 4090", False),
        (ValueKind.MODEL, "RTX 4090", "4090", True),
        (ValueKind.MODEL, "4090", "RTX4090", True),
        (ValueKind.MODEL, "RTXA6000", "NVIDIA RTX A6000", True),
        (ValueKind.MODEL, "RTX6000Ada", "NVIDIA RTX A6000", False),
        (ValueKind.MODEL, "Quadro RTX 6000", "NVIDIA RTX 6000 Ada Generation", False),
        (ValueKind.MODEL, "H100", "NVIDIAH100", True),
        (ValueKind.MODEL, "GeForce", "NVIDIA RTX A6000", False),
        (ValueKind.MODEL, "nvidia-t4", "Tesla T4", True),
        (ValueKind.MODEL, "T4", "NVIDIA T400", False),
        (ValueKind.MODEL, "H-100", "NVIDIA H100 NVL", True),
        (ValueKind.MODEL, "a100-sxm-80g", "NVIDIA A100-SXM4-80GB", True),
        (ValueKind.MODEL, "A100 80 GB", "NVIDIA A100-SXM4-80GB", True),
        (ValueKind.MODEL, "A100,4090", "NVIDIA GeForce RTX 4090", True),
        (ValueKind.MODEL, "A10, 4090", "NVIDIA A100-SXM4-80GB", False),
        (ValueKind.MODEL, "A10", "NVIDIA A10G", False),
        (ValueKind.MODEL, "L40", "NVIDIA L40S", False),
        (ValueKind.MODEL, "H200", "NVIDIA GH200 480GB", False),
        (ValueKind.MODEL, "3g.20gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", True),
        (ValueKind.MODEL, "3g.40gb", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", False),
        (ValueKind.TEXT, "WS-*", "ws-1", True),
        (ValueKind.TEXT, "ws", "ws-1", False),
        (ValueKind.TEXT, "gpu-[12]", "gpu-3", False),
        (ValueKind.LITERAL, "ws-*", "ws-1", False),
    ],
)
def test_text(kind, pattern, value, accepted):
    assert Selector(kind, any_of=(pattern,)).accepts(value) is accepted
    assert Selector(kind, none_of=(pattern,)).accepts(value) is not accepted


def test_limits_read_text_as_a_number():
    selector = Selector(ValueKind.TEXT, least=9)
    assert [selector.accepts(text) for text in ("10", "8", "many")] == [True, False, False]


@given(
    st.sampled_from([ValueKind.TEXT, ValueKind.LITERAL, ValueKind.MODEL]),
    st.text("aB1 *?[]!-^\\"),
    st.text("aB1 -["),
)
def test_any_pattern_matches_itself_and_not_is_its_opposite(kind, pattern, value):
    wanted, unwanted = Selector(kind, any_of=(pattern,)), Selector(kind, none_of=(pattern,))
    assert wanted.accepts(pattern.swapcase())
    assert wanted.accepts(value) != unwanted.accepts(value)
    assert not wanted.accepts(None) and not unwanted.accepts(None)


SMALL = st.sampled_from([0.0, 1.0, 2.0, 3.0])
SOME = st.lists(SMALL, max_size=2).map(tuple)


@given(
    st.builds(
        Selector,
        st.just(ValueKind.NUMBER),
        SOME,
        SOME,
        SMALL | st.just(-inf),
        SMALL | st.just(inf),
        st.booleans(),
    )
)
def test_a_column_is_judged_as_its_values_are(selector):
    values = [-inf, 0, 0.5, 1, 2, 3, inf, nan]
    assert selector.accepts_each(np.array(values)).tolist() == [selector.accepts(each) for each in values]


def test_a_description_gives_the_limit_as_written():
    assert Selector(ValueKind.NUMBER, most=536870912).describe() == "at most 536870912"
    assert Selector(ValueKind.SIZE, none_of=(2048,), least=1024).describe() == "at least 1KiB and not 2KiB"
