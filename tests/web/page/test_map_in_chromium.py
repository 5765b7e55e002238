"""The map and the notices in a real Chromium, on an allocator whose nodes and clock the test moves."""

import pytest
from playwright.sync_api import expect

from promalloc.model.units import GIB
from promalloc.site.demo import Process, mixed_fleet
from promalloc.web.page import node_map
from tests.support.cluster import demo_cluster, node
from tests.web.auth.guarded import Guarded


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
    counts = cluster.get("/cluster")["gpu_states"] | {"idle": 1, "parked": 0, "missing": 0}
    assert sorted(each[1:] for each in legend) == sorted(
        f"{state} {count}" for state, count in counts.items()
    )
    expect(site.tile("a").get_by_role("listitem")).to_contain_text(
        [
            f"0user-1 train{busy['lease']}",
            "1user-2",
            "2user-3 (idle)",
            "3user-4 (settling)",
            "4user-5 (no lease)",
            "5fault: xid_79",
            "6drained: loose cable",
        ]
    )
    expect(site.tile("b")).to_contain_text("drained: new fans")
    expect(site.tile("c").locator(".state")).to_have_text("down")
    reasons = [cluster.get("/nodes/c")["reason"], "drained: new disk"]
    expect(site.tile("c").locator(".reason")).to_have_text(reasons)
    expect(page.locator("#totals")).to_contain_text("1 of 10 GPUs free · 1 of 3 nodes ready")
    expect(page.locator("#simulated")).to_be_hidden()


def test_markup_is_shown_as_text(make_cluster, site):
    name, job, user = "<img src=x onerror=alert(1)>", "<script>alert(2)</script>", "<i>user-1</i>"
    reason, foreign_user = '"><svg onload=alert(3)>&amp;', "<u>user-2</u>"
    cluster = make_cluster(node(name, gpus=2))
    lease = cluster.grant(gpus=1, job=job, user=user)
    cluster.queue(gpus=2, job=job, user=user)
    cluster.nodes[name].booted_at += 1000
    cluster.nodes[name].gpus[1].processes.append(Process(foreign_user, GIB))
    cluster.http.post(f"/nodes/{name}/drain", json={"reason": reason})
    cluster.scrape()
    page = site.open(cluster)
    site.tile(name).locator("summary").click()
    page.get_by_role("searchbox").fill(job)

    expect(page.locator("#matching")).to_have_text("Matching: 1 of 1 node")
    for text in (name, job, user, reason, foreign_user, f"GPU-{name}-0"):
        expect(site.tile(name)).to_contain_text(text)
    expect(page.locator("#events")).to_contain_text(reason)
    expect(page.locator("main").locator("img, script, svg, i, u")).to_have_count(0)
    for view, text in (
        ("queue", job),
        ("leases", name),
        ("timeline", job),
        ("trouble", name),
        ("usage", user),
    ):
        expect(site.visit(f"?view={view}").locator("main")).to_contain_text(text)
        expect(page.locator("main").locator("img, script, svg, i, u")).to_have_count(0)
    site.visit(f"?lease={lease['lease']}")
    site.press("Release")
    expect(page.get_by_role("dialog")).to_contain_text(f"{user} ({job})")
    expect(page.locator("main, dialog").locator("img, script, svg, i, u")).to_have_count(0)
    # The policy is a second line of defence: the browser itself refuses to make markup of a string.
    refusal = page.evaluate(
        "() => { try { document.body.innerHTML = '<i>' } catch (e) { return e.message } }"
    )
    assert "TrustedHTML" in refusal


def test_the_keyboard_filters_and_the_url_keeps_the_filter(make_cluster, site, monkeypatch):
    monkeypatch.setattr(node_map, "NODES_PER_PAGE", 2)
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
    expect(site.tile("demo-07-mig").get_by_role("group", name="MIG slices").get_by_role("img")).to_have_count(
        8
    )
    last = site.tile("demo-10-h100")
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
    notices, gpu = page.get_by_role("alert"), site.tile("a").get_by_role("img")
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
    site.serve(cluster.http.application)
    site.next_refresh()
    expect(notices).to_be_empty()
    expect(gpu).to_have_text("F")


def test_a_paused_page_says_so_and_asks_nothing(make_cluster, site):
    cluster = make_cluster(node("a", gpus=1))
    page = site.open(cluster)
    pause, gpu = page.get_by_role("button", name="Pause"), site.tile("a").get_by_role("img")
    lease = cluster.grant(gpus=1)
    with page.expect_request_finished(lambda request: "page/map" in request.url):
        pause.click()
    expect(gpu).to_have_text("L")
    expect(page.get_by_role("alert")).to_contain_text("Paused. What is shown is from")
    asked = len(site.requests)
    page.clock.fast_forward(600_000)
    expect(page.locator("#freshness")).to_contain_text("newest reading 10 min old")

    cluster.release(lease)
    site.next_refresh()
    pause.click()
    expect(gpu).to_have_text("~")
    assert len(site.requests) == asked + 1


def test_held_gpus_are_marked_and_not_offered(make_cluster, site):
    cluster = make_cluster(*(node(name, 8) for name in "abc"), node("d", 2))
    running = cluster.grant(gpus=8, select={"node": "a"}, max_runtime="4h", user="ann")
    waiting = cluster.queue(gpus=8, workers=3, user="bob", job="large")
    cluster.scrape()
    page = site.open(cluster)
    expect(page.locator("#available")).to_have_text("2 H100 80GB HBM3up to 2 on a node · 18 for a 1-hour job")
    expect(site.tile("b").get_by_role("img")).to_have_text(["H"] * 8)
    expect(site.tile("b")).to_contain_text(f"bob large (waiting){waiting['lease']}")
    expect(site.tile("a")).to_contain_text(f"{running['lease']}ends by 12:00")


def test_a_job_s_gpus_stay_in_view_while_they_settle_and_become_free(make_cluster, site):
    cluster = make_cluster(node("a", 1), node("b", 1))
    lease = cluster.grant(gpus=1, job="train")
    marks = site.open(cluster, "?q=train").locator("#map").get_by_role("img")
    expect(marks).to_have_text(["L"])
    cluster.release(lease)
    site.next_refresh()
    expect(marks).to_have_text(["~"])
    for _ in range(20):
        cluster.scrape()
    site.next_refresh()
    expect(marks).to_have_text(["F"])


def test_it_says_when_every_exporter_has_stopped_or_the_token_file_is_damaged(make_cluster, site, tmp_path):
    guarded = Guarded(make_cluster(node("a", 1), node("b", 1)), tmp_path / "tokens")
    notices = site.sign_in(guarded, "viewer").get_by_role("alert")
    for each in guarded.cluster.nodes.values():
        each.up = False
    guarded.cluster.scrape()
    site.next_refresh()
    expect(notices).to_contain_text("No node is ready, so nothing is granted. Nodes: 2 down.")
    guarded.token_file.write_text("damaged")
    guarded.cluster.wait(1)
    site.next_refresh()
    expect(notices).to_contain_text("token file")


def test_on_a_phone_the_nodes_begin_on_the_first_screen_and_the_keyboard_explains_the_states(
    make_cluster, site
):
    site.page.set_viewport_size({"width": 360, "height": 640})
    page = site.open(demo_cluster(make_cluster))
    expect(site.tile("demo-01-h100")).to_be_in_viewport(ratio=1)
    page.get_by_text("What the states mean").press("Enter")
    expect(page.get_by_text("Unused, but held for a waiting job")).to_be_visible()
