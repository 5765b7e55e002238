from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from promalloc import server
from promalloc.cli.main import main
from promalloc.web.app import create_app
from promalloc.web.http_server import serving
from tests.support.cluster import node
from tests.support.ports import free_port


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """No command may reach a real allocator or its leases."""
    monkeypatch.setenv("PROMALLOC_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("PROMALLOC_TOKEN", "PROMALLOC_CA_FILE", "FORCE_COLOR", "TTY_COMPATIBLE", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def serve(monkeypatch):
    """Serves a WSGI application on loopback, and points PROMALLOC_URL at it."""
    with ExitStack() as stack:

        def start(application):
            listener = server.listen("127.0.0.1", 0)
            monkeypatch.setenv("PROMALLOC_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
            stack.enter_context(serving(application, listener))

        yield start


@pytest.fixture
def cluster(make_cluster, serve):
    made = make_cluster(*(node(name, 4, labels={"pool": "training"}) for name in ("gpu-1", "gpu-2")))
    made.app = create_app(made.service)
    serve(made.app)
    return made


@pytest.fixture
def run():
    def invoke(*arguments, status=0, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return result

    return invoke
