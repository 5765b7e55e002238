"""Follows a fault, a GPU that vanishes and a hand-started process from the driver to the status page."""

import getpass
import shutil
import subprocess

from playwright.sync_api import expect

from tests.live.harness import granted, running_site, wait_for_gpus
from tests.support.browser import chromium

expect.set_options(timeout=60_000)


def test_the_page_shows_what_happens_on_a_node(tmp_path):
    with (
        running_site(tmp_path, {"page": {"gpu-1": "dgx-h100"}}) as site,
        site.allocator(tmp_path / "allocator", "page") as allocator,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as by_hand,
        chromium() as browser,
    ):
        exporter = site.exporters["gpu-1"]
        wait_for_gpus(allocator, "gpu-1", ["free"] * 8)
        exporter.append(
            "gpu.0.memory_used_mib=70000", f"gpu.0.compute_processes={by_hand.pid}:70000", "gpu.1.xid=62"
        )
        wait_for_gpus(allocator, "gpu-1", ["foreign", "faulty"] + ["free"] * 6)
        page = browser.new_page()
        page.goto(allocator.url)
        tile = page.get_by_role("article", name="gpu-1")
        expect(tile.get_by_role("img")).to_have_text(list("O!FFFFFF"))
        expect(tile).to_contain_text(f"0{getpass.getuser()} (no lease)1fault: xid_62")
        expect(page.locator("#available b")).to_have_text("6")

        lease = granted(allocator, gpus=6, user="ann")["lease"]
        exporter.append("gpu.7.*=!gpu_lost")
        expect(tile.get_by_role("img").last).to_have_text("!")
        expect(tile).to_contain_text(f"Lease {lease} of ann has a GPU on gpu-1 that is faulty or missing.")
        page.get_by_role("link", name="Trouble").click()
        expect(page.get_by_role("row").filter(has_text="GPU 1 of gpu-1")).to_contain_text("--clear-fault")


def test_the_page_marks_a_gpu_that_the_node_stops_listing(tmp_path):
    with (
        running_site(tmp_path, {"page": {"gpu-1": "dgx-h100"}}) as site,
        site.allocator(tmp_path / "allocator", "page") as allocator,
        chromium() as browser,
    ):
        exporter = site.exporters["gpu-1"]
        wait_for_gpus(allocator, "gpu-1", ["free"] * 8)
        exporter.stop()
        shutil.rmtree(exporter.state_dir)  # with its state, it would list the GPU as faulty
        exporter.append("count=7")
        exporter.start()
        wait_for_gpus(allocator, "gpu-1", ["free"] * 7)
        page = browser.new_page()
        page.goto(allocator.url)
        tile = page.get_by_role("article", name="gpu-1")
        expect(tile.get_by_role("img")).to_have_text(list("FFFFFFF\N{MULTIPLICATION SIGN}"))
        expect(tile).to_contain_text("GPU 7 of gpu-1 is missing: its node no longer lists it.")
