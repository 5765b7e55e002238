from contextlib import ExitStack, closing
from itertools import count

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test may read the settings of the person who runs it."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("PROMALLOC_RUNNER_HOST", "PROMALLOC_NOTIFY", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def make_cluster(tmp_path):
    numbers = count()
    with ExitStack() as stack:

        def make(*nodes, rules="version: 1"):
            return stack.enter_context(closing(Cluster(tmp_path / f"cluster-{next(numbers)}", nodes, rules)))

        yield make
