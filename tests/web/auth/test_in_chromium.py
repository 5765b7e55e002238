"""A real Chromium, with the allocator and another site both on loopback."""

from contextlib import contextmanager

import pytest
from flask import Flask, request
from playwright.sync_api import expect

from promalloc import server
from promalloc.web.app import create_app
from tests.support.browser import chromium
from tests.support.cluster import node
from tests.web.auth.guarded import promalloc

expect.set_options(timeout=30_000)
OTHER_NAME = "other.test"


@pytest.fixture(scope="module")
def browser():
    with chromium(loopback_name=OTHER_NAME) as running:
        yield running


@contextmanager
def port_of(app):
    listener = server.listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    with server.serving(app, listener):
        yield port


def test_another_page_can_link_to_the_allocator_but_not_drive_it(browser, make_cluster):
    cluster, other, posts = make_cluster(node("a", gpus=1)), Flask("other"), []
    app = create_app(cluster.service)

    @app.after_request
    def note(response):
        if request.method == "POST":
            posts.append(response.status_code)
        return response

    @other.get("/")
    def other_page():
        return f'<a href="{url}">status</a><form method="post" action="{drain}"><button>drain</button></form>'

    post = "url => fetch(url, {method: 'POST', mode: 'no-cors'}).then(reply => reply.status, () => 0)"
    with port_of(app) as port, port_of(other) as other_port, browser.new_page() as page:
        url, drain = f"http://127.0.0.1:{port}/", f"http://127.0.0.1:{port}/nodes/a/drain"
        for host in (OTHER_NAME, "127.0.0.1"):
            page.goto(f"http://{host}:{other_port}/")
            page.evaluate(post, drain)
            page.get_by_role("button").click()
            expect(page.locator("body")).to_contain_text("another site")
        page.goto(f"http://{OTHER_NAME}:{port}/leases")  # as after DNS rebinding: one origin with the page
        expect(page.locator("body")).to_contain_text("--allow-host")
        page.evaluate(post, "/nodes/a/drain")
        assert posts == [403] * 5 and not cluster.get("/nodes/a")["drained"]

        page.goto(f"http://{OTHER_NAME}:{other_port}/")
        page.get_by_role("link").click()
        expect(page.locator("#freshness")).to_contain_text("Updated")
        expect(page.get_by_label("Token")).to_be_hidden()
        assert page.evaluate(post, drain) == 200 and cluster.get("/nodes/a")["drained"]


def test_the_status_page_asks_for_a_token_and_keeps_it_for_the_tab(browser, guarded):
    with port_of(guarded.app) as port, browser.new_page() as page:
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", lambda request: urls.append(request.url))
        field, tile = page.get_by_label("Token"), page.get_by_role("article", name="a", exact=True)

        def sign_in(caller):
            field.fill(f" {guarded.secrets[caller]} ")
            field.press("Enter")

        page.goto(f"http://127.0.0.1:{port}/")
        for caller, why in (("forger", "not known"), ("node", "needs the role")):
            sign_in(caller)
            expect(page.get_by_role("alert")).to_contain_text(why)
        sign_in("viewer")
        expect(tile).to_be_visible()
        expect(field).to_be_hidden()
        page.reload()
        page.get_by_role("button", name="Sign out").click()
        sign_in("teammate")
        expect(tile).to_be_visible()

        promalloc("tokens", "revoke", "bob", "--tokens", guarded.token_file)
        guarded.cluster.wait(1)
        page.get_by_role("button", name="Pause").click()  # which asks at once
        expect(field).to_be_visible()
        expect(tile).to_be_hidden()
        assert errors == [] and [each for each in urls if "pma_" in each] == []


def test_another_page_can_neither_end_a_lease_nor_frame_the_buttons(browser, make_cluster):
    cluster, other = make_cluster(node("a", gpus=1)), Flask("other")
    lease = cluster.grant(gpus=1)
    other.get("/")(lambda: f'<iframe src="{url}?view=leases"></iframe>')
    with port_of(cluster.http.application) as port, port_of(other) as other_port, browser.new_page() as page:
        url = f"http://127.0.0.1:{port}/"
        page.goto(f"http://127.0.0.1:{other_port}/")
        delete = "url => fetch(url, {method: 'DELETE'}).then(reply => reply.status, () => 0)"
        assert page.evaluate(delete, f"{url}leases/{lease['lease']}") == 0
        assert page.frames[1].locator("#page").count() == 0
    assert cluster.state_of(lease) == "active"
