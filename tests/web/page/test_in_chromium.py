"""The status page in a real Chromium, on an allocator whose nodes and clock the test moves."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from promalloc import server
from promalloc.model.units import GIB
from promalloc.service.views import status_page as board
from promalloc.site.demo import Process, mixed_fleet
from promalloc.web.http_server import serving
from tests.support.browser import chromium
from tests.support.cluster import node

expect.set_options(timeout=30_000)


class Site:
    """Serves a cluster to one tab, and notes the tab's requests and errors."""

    def __init__(self, page):
        self.page, self.requests, self.errors = page, [], []
        self.port, self._serving = 0, ExitStack()
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(error.message))
        page.clock.install()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def serve(self, cluster):
        listener = server.listen("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        self._serving.enter_context(serving(cluster.http.application, listener))

    def stop(self):
        self._serving.close()

    def open(self, cluster, query=""):
        self.serve(cluster)
        self.page.goto(self.url + query)
        expect(self.page.locator("#freshness")).to_contain_text("Updated")
        return self.page

    def next_refresh(self):
        self.page.clock.fast_forward(5000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def site(browser, make_cluster):
    """Stops serving before the clusters close, and checks that the page called no other origin."""
    with browser.new_page() as page:
        opened = Site(page)
        yield opened
    opened.stop()
    assert opened.errors == []
    assert opened.requests
    assert [url for url in opened.requests if not url.startswith(opened.url)] == []


def tile(page, name):
    return page.get_by_role("article", name=name, exact=True)


def test_every_state_has_its_own_mark_and_names_its_holder(make_cluster, site):
    cluster = make_cluster(node("a", gpus=8), node("b", gpus=1), node("c", gpus=1))
    on_a = {"select": {"node": "a"}}
    busy = cluster.grant(gpus=1, user="user-1", job="train", **on_a)
    cluster.start(busy)
    cluster.start(cluster.grant(gpus=0.5, user="user-2", **on_a))
    cluster.grant(gpus=1, user="user-3", **on_a)
    ended = cluster.grant(gpus=1, user="user-4", **on_a)
    cluster.nodes["a"].gpus[4].processes.append(Process("user-5", GIB))
    cluster.nodes["a"].gpus[5].fault = "xid_79"
    cluster.nodes["c"].up = False
    cluster.scrape(after=360)
    cluster.release(ended)
    assert cluster.http.post("/nodes/a/drain", json={"gpu": 6, "reason": "loose cable"}).status_code == 200
    cluster.http.post("/nodes/b/drain", json={"reason": "new fans"})
    cluster.http.post("/nodes/c/drain", json={"reason": "new disk"})
    page = site.open(cluster)

    marks = {"L": "leased", "S": "shared", "I": "idle", "~": "settling", "O": "foreign", "!": "faulty"}
    marks |= {"D": "drained", "F": "free", "\N{EN DASH}": "unavailable", "?": "unknown"}
    expect(page.locator("#map").get_by_role("img")).to_have_text(list(marks))
    legend = page.get_by_role("group", name="GPUs").get_by_role("button").all_text_contents()
    assert sorted(legend) == sorted(f"{mark}{state} 1" for mark, state in marks.items())
    assert len(marks) == len(cluster.get("/page/board")["gpu_states"])
    expect(tile(page, "a").get_by_role("listitem")).to_contain_text(
        [
            f"0user-1 train{busy['lease']}",
            "1user-2",
            "2user-3 (idle 6 min)",
            "3user-4 (settling)",
            "4user-5 (no lease)",
            "5 fault: xid_79",
            "6 drained: loose cable",
        ]
    )
    expect(tile(page, "b")).to_contain_text("drained: new fans")
    expect(tile(page, "c").locator(".state")).to_have_text("down")
    reasons = [cluster.get("/nodes/c")["reason"], "drained: new disk"]
    expect(tile(page, "c").locator(".reason")).to_have_text(reasons)
    expect(page.locator("#totals")).to_contain_text("Free GPUs1 of 10Ready nodes1 of 3Leases3 on 3 GPUs")
    expect(page.locator("#simulated")).to_be_hidden()


def test_markup_is_shown_as_text(make_cluster, site):
    name, job, user = "<img src=x onerror=alert(1)>", "<script>alert(2)</script>", "<i>user-1</i>"
    reason, foreign_user = '"><svg onload=alert(3)>&amp;', "<u>user-2</u>"
    cluster = make_cluster(node(name, gpus=2))
    cluster.grant(gpus=1, job=job, user=user)
    cluster.nodes[name].gpus[1].processes.append(Process(foreign_user, GIB))
    cluster.http.post(f"/nodes/{name}/drain", json={"reason": reason})
    cluster.scrape()
    page = site.open(cluster)
    tile(page, name).locator("summary").click()
    page.get_by_role("searchbox").fill(job)

    expect(page.locator("#matching")).to_have_text("Matching: 1 of 1 node")
    for text in (name, job, user, reason, foreign_user, f"GPU-{name}-0"):
        expect(tile(page, name)).to_contain_text(text)
    expect(page.locator("#events")).to_contain_text(reason)
    expect(page.locator("main").locator("img, script, svg, i, u")).to_have_count(0)
    # The policy is a second line of defence: the browser itself refuses to make markup of a string.
    refusal = page.evaluate(
        "() => { try { document.body.innerHTML = '<i>' } catch (e) { return e.message } }"
    )
    assert "TrustedHTML" in refusal


def test_the_keyboard_filters_and_the_url_keeps_the_filter(make_cluster, site, monkeypatch):
    monkeypatch.setattr(board, "NODES_PER_PAGE", 2)
    cluster = make_cluster(*(node(name, gpus=1) for name in ("cold-1", "warm-1", "warm-2", "warm-3")))
    cluster.grant(gpus=1, select={"node": "warm-2"})
    page = site.open(cluster)
    names = page.get_by_role("heading", level=3)

    page.keyboard.type("/warm")
    expect(names).to_have_text(["warm-1", "warm-2"])
    page.get_by_role("button", name="Next").press("Enter")
    expect(names).to_have_text(["warm-3"])
    expect(page).to_have_url(site.url + "?q=warm&page=2")
    page.get_by_role("button", name="free 3").press("Space")
    expect(names).to_have_text(["warm-1", "warm-3"])
    expect(page).to_have_url(site.url + "?q=warm&card=free")

    page.reload()
    expect(names).to_have_text(["warm-1", "warm-3"])
    expect(page.get_by_role("searchbox")).to_have_value("warm")
    expect(page.get_by_role("button", name="free 3")).to_have_attribute("aria-pressed", "true")
    page.get_by_role("button", name="Clear filter").press("Enter")
    expect(names).to_have_text(["cold-1", "warm-1"])
    expect(page).to_have_url(site.url)


def test_the_demo_on_a_narrow_screen_refreshes_in_place(make_cluster, site):
    cluster = make_cluster(*mixed_fleet(10))
    site.page.set_viewport_size({"width": 320, "height": 600})
    page = site.open(cluster, "?q=demo")
    expect(page.locator("#simulated")).to_have_text("Demo: all nodes are simulated")
    expect(
        tile(page, "demo-07-mig").get_by_role("group", name="MIG slices").get_by_role("img")
    ).to_have_count(8)
    last = tile(page, "demo-10-h100")
    last.locator("summary").press("Enter")
    expect(last.locator(".readings")).to_contain_text("GPU 0 free")
    expect(last.locator("summary")).to_be_in_viewport()  # this waits for a frame, which lays the tiles out
    assert page.evaluate("scrollY") > 0
    # scrollY itself may change: the browser shifts it to keep the view still as tiles above get their height.
    place_on_screen = last.bounding_box()["y"]

    cluster.nodes["demo-10-h100"].gpus[0].fault = "x" * 60
    cluster.scrape()
    site.next_refresh()
    expect(last.locator(".readings")).to_contain_text("GPU 0 faulty")
    expect(last.locator("summary")).to_be_focused()
    expect(last.locator("summary")).to_be_in_viewport()
    assert last.bounding_box()["y"] == pytest.approx(place_on_screen, abs=1)
    expect(page.get_by_role("searchbox")).to_have_value("demo")
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_it_says_when_telemetry_is_stale_or_the_allocator_is_gone(make_cluster, site):
    cluster = make_cluster(node("a", gpus=1))
    page = site.open(cluster)
    notices, gpu = page.get_by_role("alert"), tile(page, "a").get_by_role("img")
    expect(notices).to_be_empty()

    cluster.wait(600)
    site.next_refresh()
    expect(notices).to_contain_text("Telemetry is stale.")
    expect(gpu).to_have_text("?")

    site.stop()
    site.next_refresh()
    expect(notices).to_contain_text("Cannot reach the allocator. What is shown is from")

    cluster.scrape()
    cluster.scrape(after=61)
    site.serve(cluster)
    site.next_refresh()
    expect(notices).to_be_empty()
    expect(gpu).to_have_text("F")


def test_a_paused_page_asks_nothing(make_cluster, site):
    cluster = make_cluster(node("a", gpus=1))
    page = site.open(cluster)
    pause, gpu = page.get_by_role("button", name="Pause"), tile(page, "a").get_by_role("img")
    lease = cluster.grant(gpus=1)
    with page.expect_request_finished(lambda request: "board" in request.url):
        pause.click()
    expect(gpu).to_have_text("L")
    asked = len(site.requests)

    cluster.release(lease)
    site.next_refresh()
    pause.click()
    expect(gpu).to_have_text("~")
    assert len(site.requests) == asked + 1
