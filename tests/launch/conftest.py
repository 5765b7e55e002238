import pytest

from tests.launch.stand_ins import StandIns
from tests.support.cluster import node
from tests.support.running import runs, served
from tests.support.sshd import Logins


@pytest.fixture
def stand_ins(tmp_path):
    return StandIns(tmp_path)


@pytest.fixture(scope="session")
def logins(tmp_path_factory):
    made = Logins(tmp_path_factory.mktemp("ssh"), host="127.0.0.1")
    with made.serving("127.0.0.1"):
        yield made


@pytest.fixture
def cluster(make_cluster):
    """The addresses are never called: the tests' ssh goes to loopback, whatever it is given."""
    return make_cluster(*(node(f"gpu-{n}", 8, address=f"198.51.100.{n}") for n in (1, 2)))


@pytest.fixture
def run(cluster, logins, tmp_path):
    with served(cluster) as url, runs(tmp_path, PROMALLOC_URL=url, PROMALLOC_SSH=str(logins.client)) as start:
        yield start
