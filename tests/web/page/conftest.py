from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from promalloc import server
from promalloc.web.http_server import serving
from tests.support.browser import chromium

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

    def serve(self, app):
        listener = server.listen("127.0.0.1", self.port)
        self.port = listener.getsockname()[1]
        self._serving.enter_context(serving(app, listener))

    def stop(self):
        self._serving.close()

    def open(self, cluster, query=""):
        self.serve(cluster.http.application)
        return self.visit(query)

    def sign_in(self, guarded, caller):
        self.serve(guarded.app)
        self.page.goto(self.url)
        self.page.get_by_label("Token").fill(guarded.secrets[caller])
        self.page.get_by_role("button", name="Sign in").click()
        expect(self.page.locator("#freshness")).to_contain_text("Updated")
        return self.page

    def visit(self, query):
        self.page.goto(self.url + query)
        expect(self.page.locator("#freshness")).to_contain_text("Updated")
        return self.page

    def next_refresh(self):
        self.page.clock.fast_forward(5000)

    def tile(self, name):
        return self.page.get_by_role("article", name=name, exact=True)

    def press(self, name, **options):
        self.page.get_by_role("button", name=name, **options).click()


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def site(browser, make_cluster):
    """Stops serving before the clusters close, and checks that the page called no other origin."""
    with browser.new_page(timezone_id="UTC", locale="en-GB") as page:
        opened = Site(page)
        yield opened
    opened.stop()
    assert opened.errors == []
    assert opened.requests
    assert [url for url in opened.requests if not url.startswith(opened.url)] == []
