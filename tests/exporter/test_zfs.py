"""Tests that the evictable part of ZFS's cache counts as available RAM."""

from types import SimpleNamespace

import psutil
import pytest

from promalloc_exporter import names
from promalloc_exporter.collectors.resources import MemoryCollector
from promalloc_exporter.host.cgroup import Cgroup
from promalloc_exporter.scraper import Scraper
from tests.support.exporter import Metrics

GIB = 1 << 30
LXCFS = "40 30 0:41 /proc/meminfo /proc/meminfo rw,nosuid master:2 - fuse.lxcfs lxcfs rw\n"


def arcstats(size, c_min):
    rows = {"c_min": c_min, "c_max": 32, "size": size, "compressed_size": 1, "l2_size": 500}
    return "9 1 0x01 5 240 1 2\nname type data\n" + "".join(
        f"{k:32}4    {v * GIB}\n" for k, v in rows.items()
    )


@pytest.mark.parametrize(
    ("statistics", "mounts", "limit", "available"),
    [
        (None, "", None, 26),
        (arcstats(32, 2), "", None, 56),
        (arcstats(1, 2), "", None, 26),
        (arcstats(63, 2), "", None, 64),
        ("name type data\nsize 4 garbled\n", "", None, 26),
        (arcstats(32, 2), "", 48, 40),
        (arcstats(32, 2), LXCFS, None, 26),
    ],
    ids=["no ZFS", "evictable", "at its minimum", "beyond the total", "garbled", "in a cgroup", "in LXC"],
)
def test_available_ram_includes_the_evictable_arc(
    tmp_path, monkeypatch, statistics, mounts, limit, available
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=26 * GIB))
    files = {"self/mountinfo": mounts, "spl/kstat/zfs/arcstats": statistics}
    files |= {"memory.max": limit and str(limit * GIB), "memory.current": str(8 * GIB)}
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    collector = MemoryCollector(Cgroup({"memory": [tmp_path]}), proc=tmp_path)
    assert Metrics(Scraper([collector]).scrape().decode()).value(names.MEMORY_AVAILABLE) == available * GIB
