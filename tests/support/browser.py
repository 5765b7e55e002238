"""A real headless Chromium that contacts nothing by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

from tests.support.tools import tool

_QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--no-proxy-server",
)


@contextmanager
def chromium(loopback_name: str | None = None) -> Iterator[Browser]:
    """No name resolves, except that `loopback_name` is 127.0.0.1."""
    mapped = f"MAP {loopback_name} 127.0.0.1, " if loopback_name else ""
    arguments = (*_QUIET, f"--host-resolver-rules={mapped}MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"), args=arguments)
        try:
            yield browser
        finally:
            browser.close()
