"""A reading counts by the time of its own scrape, whatever the allocator's clock says."""

import threading
import time

import pytest

from promalloc.model.units import GIB
from tests.support.cluster import node
from tests.support.waiting import wait_until
from tests.telemetry.nodes import MINIMAL, TextNode, scraped
from tests.telemetry.proxy import Query
from tests.telemetry.reader import rules_for


class CountingNode:
    """Each scrape has its number in a host's and in a GPU's reading, and can be held back."""

    up = True

    def __init__(self):
        self.count = 0
        self.may_answer, self.is_held = threading.Event(), threading.Event()
        self.may_answer.set()

    def exposition(self):
        self.count = count = self.count + 1
        if not self.may_answer.is_set():
            self.is_held.set()
            self.may_answer.wait()
        text = MINIMAL.replace('used_bytes{uuid="GPU-plain"} 0', f'used_bytes{{uuid="GPU-plain"}} {count}')
        return f"{text}promalloc_disk_free_bytes {count}\n"


BLINKING, COUNTING, INVALID = node("blinking"), CountingNode(), TextNode(MINIMAL)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    jobs = {"promalloc": [node("a", 1)], "blinking": [BLINKING], "counting": [COUNTING], "garbled": [INVALID]}
    with scraped(tmp_path_factory.mktemp("prometheus"), jobs) as server:
        yield server


def last_scrape(prometheus, job):
    return prometheus.query(f'timestamp(up{{job="{job}"}})')[0].value


@pytest.mark.parametrize("skew", [-86400, 0, 86400])
def test_a_wrong_clock_makes_a_reading_neither_older_nor_younger(prometheus, make_reader, skew):
    reader = make_reader(prometheus.url, skew=skew)
    reader.until_newer_scrape("a")
    assert reader.sampled_at("a") <= last_scrape(prometheus, "promalloc") + skew + 0.01
    assert reader.dry_run(gpus=1)["head"]["node"] == "a"

    reader.skew += 46
    assert reader.dry_run(gpus=1)["code"] == "telemetry_stale"


def test_reading_goes_on_after_the_servers_clock_is_set_back(prometheus, proxy, make_reader):
    def a_day_ahead(query):
        if "time" in query.form:
            query.form["time"] = f"{float(query.form['time']) - 86400:.3f}"
        status, reply = query.forward()
        for series in reply["data"]["result"]:
            for point in series.get("values") or [series["value"]]:
                point[0] += 86400
        return status, reply

    proxy.answer = a_day_ahead
    reader = make_reader(proxy.url)
    reader.until_states(a="ready")

    proxy.answer = Query.forward
    reader.until_newer_scrape("a")
    assert reader.dry_run(gpus=1)["head"]["node"] == "a"


def test_a_scrape_that_lands_between_two_queries_is_not_mixed_in(prometheus, proxy, make_reader):
    reader = make_reader(proxy.url, rules_for("counting"))

    def let_the_held_scrape_land(query):
        if query.is_for_readings:
            before = last_scrape(prometheus, "counting")
            COUNTING.may_answer.set()
            wait_until(lambda: last_scrape(prometheus, "counting") > before)
        return query.forward()

    def read_during_a_scrape():
        reader.restart()
        COUNTING.is_held.clear()
        COUNTING.may_answer.clear()
        try:
            assert COUNTING.is_held.wait(30)
            held = COUNTING.count
            reader.refresh()
        finally:
            COUNTING.may_answer.set()
        return reader.states() == {"plain": "ready"} and held

    proxy.answer = let_the_held_scrape_land
    held = wait_until(read_during_a_scrape, 60)
    seen = reader.nodes()["plain"]
    assert seen["free_disk_bytes"] == seen["gpus"][0]["used_bytes"] == held - 1


def test_an_outage_between_two_reads_makes_a_node_flapping(prometheus, make_reader):
    reader = make_reader(prometheus.url, rules_for("blinking", steady_for="10m", stale_after="1h"))
    reader.until(lambda: reader.states().get("blinking") in ("ready", "flapping"))
    reader.skew += 601  # past any scrape that a busy machine has missed so far
    assert reader.states() == {"blinking": "ready"}

    BLINKING.up = False
    prometheus.wait_for('up{job="blinking"} == 0')
    BLINKING.up = True
    prometheus.wait_for('up{job="blinking"} == 1')

    reader.until_states(blinking="flapping")
    assert reader.dry_run(cpus=1)["code"] == "busy"
    reader.restart()
    reader.until_states(blinking="flapping")
    reader.skew += 601
    assert reader.states() == {"blinking": "ready"}


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1"])
def test_an_impossible_reading_makes_a_gpu_unknown(prometheus, make_reader, value):
    INVALID.text = MINIMAL
    reader = make_reader(prometheus.url, rules_for("garbled"))
    reader.until(lambda: reader.gpus("plain") == ["free"])

    INVALID.text = MINIMAL.replace(
        'used_bytes{uuid="GPU-plain"} 0', f'used_bytes{{uuid="GPU-plain"}} {value}'
    )
    reader.until(lambda: reader.gpus("plain") == ["unknown"] and reader.states() == {"plain": "ready"})
    assert reader.dry_run(gpus=1)["code"] == "busy"
    assert reader.dry_run(memory="1GiB")["members"][0]["memory_bytes"] == GIB


def test_a_reading_with_an_old_time_of_its_own_does_not_count(prometheus, make_reader):
    """As from a cache or a federating server, which is up while the node behind it is not."""
    INVALID.text = MINIMAL
    reader = make_reader(prometheus.url, rules_for("garbled"))
    reader.until_newer_scrape("plain")

    INVALID.text = MINIMAL.replace("\n", f" {round(time.time() * 1000)}\n")
    reader.until(lambda: "none of the exporter's series" in (reader.nodes()["plain"]["reason"] or ""))
    reader.skew += 46
    reader.until_states(plain="stale")
    assert reader.dry_run(gpus=1)["code"] == "telemetry_stale"
