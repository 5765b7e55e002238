"""A real `promalloc serve`, whose system clock libfaketime sets."""

import time
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from pytest import approx

from promalloc.site.demo import simulated_exporters
from tests.support.allocator import Allocator
from tests.support.cluster import node
from tests.support.waiting import wait_until

LIBRARY = Path(find_spec("libfaketime").origin).parent / "vendor/libfaketime/src/libfaketime.so.1"


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    """Gives a function that sets the system clock of the programs that the test starts."""
    setting = tmp_path / "faketime"

    def set_to(offset):
        setting.with_suffix(".new").write_text(offset)
        setting.with_suffix(".new").replace(setting)

    set_to("+0")
    monkeypatch.setenv("LD_PRELOAD", str(LIBRARY))
    monkeypatch.setenv("FAKETIME_TIMESTAMP_FILE", str(setting))
    monkeypatch.setenv("FAKETIME_NO_CACHE", "1")
    monkeypatch.setenv("DONT_FAKE_MONOTONIC", "1")
    # libfaketime's workaround for other C libraries breaks the timed waits by which threads share the GIL.
    monkeypatch.setenv("FAKETIME_FORCE_MONOTONIC_FIX", "0")
    return set_to


def test_a_jump_is_ignored_and_a_wrong_start_is_corrected(tmp_path, set_clock):
    def warns(text):
        return text in " ".join(allocator.call("GET", "/-/ready").json().get("warnings", ()))

    def seconds_left(lease):
        shown = allocator.get(f"/leases/{lease['lease']}")
        assert shown["state"] == "active"
        return datetime.fromisoformat(shown["expires_at"]).timestamp() - time.time()

    with (
        simulated_exporters([node("a", 4)]) as exporters,
        Allocator(tmp_path, "--scrape", *exporters) as allocator,
    ):
        allocator.wait_for_nodes(1)
        leases = [allocator.grant(gpus=1, ttl="12h", max_runtime="12h")]
        set_clock("+1d")
        wait_until(lambda: warns("clock: the system clock has jumped 1d ahead"))
        leases.append(allocator.grant(gpus=1, ttl="12h"))

        allocator.stop()
        allocator.start()
        allocator.wait_for_nodes(1)
        leases.append(allocator.grant(gpus=1, ttl="12h"))
        set_clock("+0")
        wait_until(lambda: warns("was set 1d back, and the allocator has followed"))
        leases.append(wait_until(lambda: (reply := allocator.ask(gpus=1, ttl="12h")).ok and reply.json()))

        assert list(map(seconds_left, leases)) == [approx(12 * 3600, abs=300)] * 4
        assert allocator.get("/usage")["total"]["granted_gpu_hours"] < 0.2
        assert "Traceback" not in allocator.log
