from contextlib import ExitStack, closing
from itertools import count

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def make_cluster(tmp_path):
    numbers = count()
    with ExitStack() as stack:

        def make(*nodes, rules="version: 1"):
            return stack.enter_context(closing(Cluster(tmp_path / f"cluster-{next(numbers)}", nodes, rules)))

        yield make
