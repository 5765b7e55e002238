"""Makes docs/status-page.png from a real demo. Run as `python -m tests.web.page.screenshot`."""

import subprocess
from contextlib import suppress

from promalloc import Client, PromallocError
from tests.support.allocator import COMMAND
from tests.support.browser import chromium
from tests.support.ports import free_port
from tests.support.tools import REPOSITORY
from tests.support.waiting import wait_until


def has_a_parked_gpu(client):
    with suppress(PromallocError):
        return client.waste(kind="parked")["count"]
    return False


def main():
    address = f"127.0.0.1:{free_port()}"
    with subprocess.Popen([*COMMAND, "up", "--demo", "20", "--listen", address]) as demo:
        try:
            wait_until(lambda: has_a_parked_gpu(Client(f"http://{address}")), 400, interval=2)
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1770, "height": 1160})
                page.goto(f"http://{address}/")
                page.wait_for_selector("article")
                page.screenshot(path=REPOSITORY / "docs/status-page.png")
        finally:
            demo.terminate()


if __name__ == "__main__":
    main()
