"""Tests the alerts on a fleet that runs dcgm-exporter and not promalloc-exporter."""

from contextlib import closing

from tests.alerts.timeline import Timeline
from tests.telemetry.other_exporters import Dcgm, NodeExporter, uuid_of
from tests.telemetry.test_joining import Site


def test_each_cause_fires_one_alert_with_dcgm_exporter(tmp_path):
    hosts, gpus = {name: NodeExporter(name) for name in "ab"}, {name: Dcgm(name, 2) for name in "ab"}
    exporters = {
        f"127.0.0.{number}:{port}": kind[name]
        for number, name in enumerate("ab", 2)
        for port, kind in ((9100, hosts), (9400, gpus))
    }
    with closing(Site(tmp_path, exporters, {}, "dcgm")) as site:
        timeline = Timeline(site)
        gpus["a"].gpus[0]["XID_ERRORS"] = 48
        del gpus["a"].gpus[1]
        hosts["b"].up = gpus["b"].up = False
        timeline.run(90)
        assert timeline.fired() == [
            f"GpuFault a {uuid_of('a', 0)}",
            f"GpuMissing a {uuid_of('a', 1)}",
            "NodeDown b",
        ]
