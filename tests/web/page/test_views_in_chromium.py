"""Each view and each action in a real Chromium: as each role, on a desktop and on a phone."""

import re
import shlex

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.cluster import demo_cluster, node
from tests.web.auth.guarded import Guarded, promalloc

SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 640}}
VIEWS = ("map", "queue", "leases", "timeline", "trouble", "usage")


on_each_screen = pytest.mark.parametrize("screen", SCREENS, indirect=True)


@pytest.fixture
def screen(request, site):
    site.page.set_viewport_size(SCREENS[request.param])
    return SCREENS[request.param]


@pytest.fixture
def lab(make_cluster, tmp_path):
    """The owner has a running lease, a waiting one and a reservation, and a newcomer is waiting."""
    cluster, own = make_cluster(node("a", 4), node("b", 4)), {"user": "ann", "team": "vision"}
    made = Guarded(cluster, tmp_path / "tokens")
    made.running = cluster.grant(gpus=4, job="train", max_runtime="4h", select={"node": "a"}, **own)["lease"]
    made.waiting = cluster.queue(gpus=4, job="next", max_runtime="1h", select={"node": "a"}, **own)["lease"]
    made.booked = cluster.reserve(86400, "1h", gpus=1, select={"node": "a"}, **own)["reservation"]
    cluster.http.post("/announce", json={"node": "new", "port": 1})
    cluster.scrape()
    return made


def serious_violations(page):
    found = Axe().run(page).response["violations"]
    return [
        (each["id"], each["nodes"][0]["html"]) for each in found if each["impact"] in ("serious", "critical")
    ]


@pytest.mark.parametrize(("screen", "scheme"), [("desktop", "light"), ("phone", "dark")], indirect=["screen"])
def test_every_view_fits_the_screen_and_is_accessible(make_cluster, site, screen, scheme):
    cluster = demo_cluster(make_cluster)
    cluster.nodes["demo-14-desk"].up = False
    cluster.nodes["demo-01-h100"].gpus.pop()
    cluster.scrape()
    cluster.scrape(after=130)
    lease = cluster.get("/leases")["leases"][0]["lease"]
    site.page.emulate_media(color_scheme=scheme)
    page = site.open(cluster)
    page.clock.resume()
    for query in (*(f"?view={view}" for view in VIEWS), f"?lease={lease}"):
        site.visit(query).evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == screen["width"], query
        assert serious_violations(page) == [], query
    site.press("Release")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert serious_violations(page) == []


@pytest.mark.parametrize(
    ("caller", "offered"),
    [
        ("viewer", ""),
        ("teammate", "Try Reserve"),
        ("owner", "Try Reserve Renew Release Cancel"),
        ("admin", "Try Reserve Renew Release Cancel Drain Accept Reject"),
    ],
)
@on_each_screen
def test_each_role_sees_every_view_and_only_its_own_actions(lab, site, screen, caller, offered):
    page, seen = site.sign_in(lab, caller), set()
    shows = ("train", "next", "train", lab.booked, "new at", "vision")
    for view, text in zip(VIEWS, shows, strict=True):
        page.get_by_role("navigation", name="Views").get_by_role("link", name=view).click()
        expect(page.locator("main")).to_contain_text(text)
        if view == "map":
            site.tile("a").locator("summary").click()
            expect(site.tile("a")).to_contain_text("Address")
        seen.update(
            each.split()[0]
            for each in page.locator("main :is(.actions, form, td) button").all_text_contents()
        )
    assert seen == set(offered.split())


@pytest.mark.parametrize("caller", ["owner", "admin"])
@on_each_screen
def test_leases_and_reservations_are_changed_and_what_ends_work_asks_first(lab, site, screen, caller):
    page, cluster = site.sign_in(lab, caller), lab.cluster
    outcome = page.locator("#outcome")
    site.visit("?view=queue")
    site.press(f"Cancel {lab.waiting}")
    site.press("Cancel the lease")
    expect(outcome).to_contain_text(f"Lease {lab.waiting} is cancelled.")

    site.visit("?view=timeline")
    site.press(f"Cancel reservation {lab.booked}")
    site.press("Cancel the reservation")
    expect(outcome).to_contain_text("is cancelled")
    page.get_by_text("Reserve GPUs").click()
    page.get_by_label("Start").fill("2027-01-16T09:00")
    for duration, answer in (("soon", "duration"), ("2h", "Reserved from Sat 16 Jan, 09:00")):
        page.get_by_label("Duration").fill(duration)
        page.get_by_label("Duration").press("Enter")
        expect(outcome).to_contain_text(answer)
    assert [each["end"] for each in cluster.get("/reservations")["reservations"]] == ["2027-01-16T11:00:00Z"]

    site.visit(f"?lease={lab.running}")
    expect(page.get_by_role("table", name="Members")).to_contain_text("0\N{EN DASH}3 (H100 80GB HBM3)")
    cluster.scrape(after=600)
    site.press("Renew")
    expect(outcome).to_contain_text("renewed until 09:10")
    site.press(f"Release {lab.running}")
    page.keyboard.press("Enter")  # the safe answer has the focus
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert cluster.state_of({"lease": lab.running}) == "active"
    site.press(f"Release {lab.running}")
    page.get_by_label("Reason").fill("done & dusted")
    site.press("Release the lease")
    expect(page.get_by_role("heading", name=f"Lease {lab.running} is released")).to_be_visible()
    expect(page.locator("#events")).to_contain_text(
        re.compile(f"released by {'ann' if caller == 'owner' else 'ops'}.*done & dusted")
    )


@on_each_screen
def test_an_admin_drains_plans_maintenance_and_accepts_a_newcomer(lab, site, screen):
    page, cluster = site.sign_in(lab, "admin"), lab.cluster
    site.tile("b").locator("summary").click()
    for label, value, shown, undo in (
        ("Reason", "new fans", "drained: new fans", "Undrain b"),
        ("What", "GPU-b-2", "2drained", "Undrain GPU 2 of b"),
        ("From", "2027-01-16T09:00", "Maintenance from Sat 16 Jan, 09:00", "Cancel maintenance of b"),
    ):
        site.press("Drain b", exact=True)
        field = page.get_by_role("dialog").get_by_label(label)
        (field.select_option if label == "What" else field.fill)(value)
        site.press("Drain", exact=True)
        expect(site.tile("b")).to_contain_text(shown)
        site.press("Dismiss")
        site.press(undo)
        if label == "From":
            site.press("Cancel the maintenance")
        expect(site.tile("b")).not_to_contain_text(shown)
        site.press("Dismiss")
    site.visit("?view=trouble")
    site.press("Accept")
    expect(page.locator("main")).to_contain_text("Nothing is wrong")
    assert cluster.get("/newcomers")["newcomers"][0]["state"] == "accepted"


@on_each_screen
def test_a_dry_run_gives_the_answer_and_a_command_that_works(lab, site, screen, monkeypatch):
    page = site.sign_in(lab, "teammate")
    page.get_by_text("Try a request").click()
    page.get_by_label("Model", exact=False).select_option("H100 80GB HBM3")
    page.get_by_label("Time limit").fill("2h")
    for workers, answer in (
        ("3", "Waiting will not help"),
        ("2", "In the queue it would start at about"),
        ("1", "It would start at once, on b."),
    ):
        page.get_by_label("GPUs per worker").fill("4")
        page.get_by_label("Workers").fill(workers)
        site.press("Try it")
        expect(page.locator("#dry-run")).to_contain_text(answer)
    assert len(lab.cluster.get("/leases")["leases"]) == 2
    words = shlex.split(page.locator("#dry-run code").inner_text())
    monkeypatch.setenv("PROMALLOC_TOKEN", lab.secrets["teammate"])
    assert promalloc("allocate", *words[2 : words.index("--")], "--url", site.url).exit_code == 0
    [lease] = lab.cluster.get("/leases?user=bob")["leases"]
    assert (len(lease["members"][0]["gpus"]), lease["max_runtime_seconds"]) == (4, 7200)
    expect(page).to_have_url(re.compile("gpus=4"))
    page.reload()
    expect(page.get_by_label("Model", exact=False)).to_have_value("H100 80GB HBM3")


@on_each_screen
def test_lists_sort_and_their_urls_can_be_shared(make_cluster, site, screen):
    cluster = make_cluster(node("a", 4))
    cluster.grant(gpus=4, max_runtime="1h")
    for user, gpus in (("cy", 4), ("ann", 2), ("bob", 3)):
        cluster.queue(gpus=gpus, user=user, max_runtime="1h")
    cluster.scrape()
    page = site.open(cluster, "?view=queue")
    users = page.locator("[data-title=User] b")
    expect(users).to_have_text(["cy", "ann", "bob"])
    expect(page.get_by_role("row").nth(1)).to_contain_text(
        re.compile("by 09:0.*Not now.*Room on 1 node is held")
    )
    site.press("User")
    expect(users).to_have_text(["ann", "bob", "cy"])
    site.press("User")
    expect(page).to_have_url(site.url + "?view=queue&sort=-user")
    page.reload()
    expect(users).to_have_text(["cy", "bob", "ann"])
    page.get_by_role("row").nth(2).get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("Place3 of 3")
    page.go_back()
    expect(users).to_have_text(["cy", "bob", "ann"])
    page.goto(site.url + "?lease=none")
    expect(page.get_by_role("alert")).to_contain_text("none")


def test_the_timeline_draws_each_kind_where_it_is_due(lab, site):
    lab.cluster.http.post("/nodes/b/drain", json={"at": lab.cluster.time_in(43200), "duration": "6h"})
    page = site.open(lab.cluster, "?view=timeline&days=1")
    lanes = page.locator(".lanes").first.bounding_box()

    def hours(kind):
        bar = page.locator(f".span.{kind}").bounding_box()
        return [24 * (x - lanes["x"]) / lanes["width"] for x in (bar["x"], bar["x"] + bar["width"])]

    assert [*hours("lease"), *hours("hold"), *hours("maintenance")] == pytest.approx(
        [0, 4, 4, 5, 12, 18], abs=0.1
    )
    site.press("3 days")
    expect(page.locator("#timeline")).to_contain_text("reserved for ann")


def test_cancelling_never_ends_a_job_that_has_started_meanwhile(lab, site):
    page = site.open(lab.cluster, "?view=queue")
    site.press(f"Cancel {lab.waiting}")
    lab.cluster.release({"lease": lab.running}, stopped=True)
    lab.cluster.scrape()
    site.press("Cancel the lease")
    expect(page.locator("#outcome")).to_contain_text("has started meanwhile")
    assert lab.cluster.state_of({"lease": lab.waiting}) == "active"


def test_a_double_click_acts_once(lab, site):
    lab.cluster.http.post("/announce", json={"node": "other", "port": 2})
    page = site.open(lab.cluster, "?view=trouble")
    accept = page.get_by_role("button", name="Accept")
    accept.first.click()
    expect(accept).to_have_count(1)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    site.visit("?view=timeline").get_by_text("Reserve GPUs").click()
    for label, value in (("Start", "2027-01-17T09:00"), ("Duration", "1h"), ("User", "cy")):
        page.get_by_label(label, exact=True).fill(value)
    site.press("Reserve", exact=True)
    expect(page.get_by_label("Duration")).to_be_empty()
    assert sorted(each["state"] for each in lab.cluster.get("/newcomers")["newcomers"]) == [
        "accepted",
        "pending",
    ]
