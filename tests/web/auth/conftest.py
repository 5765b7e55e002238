import pytest

from tests.support.cluster import node
from tests.web.auth.guarded import Guarded


@pytest.fixture
def guarded(make_cluster, tmp_path):
    return Guarded(make_cluster(node("a", gpus=8), node("b", gpus=8)), tmp_path / "tokens")
