"""Third-party exporters, on a clock that the test moves."""

from contextlib import ExitStack, closing

import pytest

from promalloc.model.snapshot import ComputeMode, Snapshot
from promalloc.model.units import GIB, MIB
from promalloc.telemetry.direct import parse_scrape
from promalloc.telemetry.target import Target
from promalloc.telemetry.third_party.join import Joiner
from promalloc.telemetry.third_party.registry import GPU_EXPORTERS, all_metrics
from tests.rules.loading import load
from tests.support.cluster import INTERVAL, Cluster, indices, node
from tests.telemetry.other_exporters import (
    BLANK_32,
    BLANK_64,
    BLANK_FLOAT,
    Dcgm,
    NodeExporter,
    NvidiaSmi,
    line,
    uuid_of,
)

HOST, GPUS, OURS = "127.0.0.2:9100", "127.0.0.2:9400", "127.0.0.2:10835"


class Site(Cluster):
    """`exporters` and `labels` are by instance."""

    def __init__(self, directory, exporters, labels, sources):
        self.exporters, self.labels, self._joiner = exporters, labels, Joiner(())
        super().__init__(directory, [], f"version: 1\ntelemetry: {{sources: [{sources}]}}")
        self.scrape()

    def scrape(self, after=INTERVAL):
        self.now += after
        wanted = all_metrics(self.service.refresher.rules.policy.telemetry.sources)
        for instance, exporter in self.exporters.items():
            if instance not in self.frozen:
                labels = {"instance": instance, **self.labels.get(instance, {})}
                target = self._targets.setdefault(instance, Target(labels, was_up=False))
                target.record_scrape(self.now, self.now, exporter.up)
                if exporter.up:
                    exporter.clock = lambda: self.now
                    target.ingest(parse_scrape(exporter.exposition(), wanted))
        self.service.refresher.refresh()
        self.wait(0.001)

    def restart(self):
        self._targets, self._joiner = (
            {},
            Joiner({spec.instance for spec, _ in self.service.store.inventory()}),
        )
        super().restart()
        self.scrape()
        self.scrape()

    def read(self, policy, on_part=None):
        targets = [target for instance, target in self._targets.items() if instance in self.exporters]
        return Snapshot(self._joiner.reports(targets, policy.telemetry))

    def states(self):
        return {each["name"]: each["state"] for each in self.get("/nodes")["nodes"]}

    def readings(self, name="a"):
        return list(self.service.status.node(name).sample.gpus.values())

    def stored(self):
        return [spec for spec, _ in self.service.store.inventory()]

    def reboot(self):
        self.exporters[HOST].booted_at = self.now + 5
        self.scrape()
        self.scrape()

    def reason(self, name="a"):
        return self.get(f"/nodes/{name}")["reason"]


@pytest.fixture
def make_site(tmp_path):
    with ExitStack() as stack:

        def make(gpus=None, more=(), labels=(), sources="promalloc, dcgm, nvidia-smi"):
            exporters = {HOST: NodeExporter("a")} | ({GPUS: gpus} if gpus else {}) | dict(more)
            return stack.enter_context(closing(Site(tmp_path, exporters, dict(labels), sources)))

        yield make


@pytest.mark.parametrize("source", GPU_EXPORTERS)
def test_the_rules_accept_every_registered_exporter(source):
    assert load(f"version: 1\ntelemetry: {{sources: [{source}]}}").telemetry.sources == (source,)


def test_dcgm_and_node_exporter_make_one_node(make_site):
    dcgm = Dcgm("a", 3)
    dcgm.gpus[0] |= {"FB_USED": 40000, "FB_FREE": 41079}
    dcgm.gpus[1] |= {"FB_USED": 400, "FB_FREE": 80679, "GPU_UTIL": 97}
    site = make_site(dcgm, {HOST: NodeExporter("a", busy=3)}, {GPUS: {"rack": "r1"}, HOST: {"room": "up"}})
    shown = site.get("/nodes/a")
    assert site.gpus("a") == ["foreign", "foreign", "free"]
    assert (shown["cpus"], shown["free_cpus"], shown["free_memory_bytes"]) == (8, 5, 48 * GIB)
    assert (shown["address"], shown["arch"], shown["free_disk_bytes"]) == ("127.0.0.2", "x86_64", 100 * GIB)
    assert (shown["gpus"][1]["memory_bytes"], shown["gpus"][1]["utilization"]) == (81559 * MIB, 0.97)
    lease = site.grant(gpus=1, gpu_model="H100", select={"rack": "r1", "room": "up"})
    assert lease["members"][0]["gpus"][0]["uuid"] == uuid_of("a", 2)


@pytest.mark.parametrize("old", [False, True])
def test_nvidia_gpu_exporter_gives_gpus_that_a_failing_driver_only_hides(make_site, old):
    smi = NvidiaSmi("a", 2, old)
    smi.gpus[0]["compute_apps"] = 1
    site = make_site(smi)
    (gpu,) = site.grant(gpus=1, gpu_model="RTX 4090", dry_run=True)["members"][0]["gpus"]
    assert (gpu["uuid"], gpu["index"]) == (uuid_of("a", 1), 1)
    smi.exit_code = 9
    for step in (site.scrape, site.restart):
        step()
        assert site.gpus("a") == ["unknown", "unknown"]
        site.refusal("busy", gpus=1)


@pytest.mark.parametrize("field", ["FB_USED", "FB_FREE", "GPU_UTIL"])
def test_a_blank_reading_is_unknown(make_site, field):
    blanks = [None, BLANK_32, BLANK_64, BLANK_FLOAT, -1, "NaN"]
    dcgm = Dcgm("a", len(blanks) + 1)
    site = make_site(dcgm)
    for index, blank in enumerate(blanks):
        dcgm.gpus[index][field] = blank
    dcgm.gpus[len(blanks)] |= dict.fromkeys(["XID_ERRORS", "ROW_REMAP_FAILURE", "GPU_TEMP"], BLANK_32)
    site.scrape()
    assert site.gpus("a") == ["unknown"] * len(blanks) + ["free"]
    assert {gpu["memory_bytes"] for gpu in site.get("/nodes/a")["gpus"]} == {81559 * MIB}


def test_a_gpu_in_mig_mode_is_never_granted(make_site):
    dcgm, smi = Dcgm("a", 4), NvidiaSmi("b", 1)
    dcgm.slices = {0: [1], 1: [1, 2]}
    dcgm.gpus[2]["GPU_UTIL"] = None  # in MIG mode, with no slice yet
    smi.gpus[0]["mig_mode_current"] = 1
    site = make_site(dcgm, {"127.0.0.3:9100": NodeExporter("b"), "127.0.0.3:9835": smi})
    assert (site.gpus("a"), site.gpus("b")) == (["split", "split", "unknown", "free"], ["split"])
    assert indices(site.grant(gpus=1)) == [3]
    site.refusal("busy", vram="1GiB")


def test_a_hardware_xid_holds_until_a_reboot_whatever_follows_it(make_site):
    dcgm = Dcgm("a", 2)
    site = make_site(dcgm)
    for codes in ((31, 62), (31, 45), (0, 0)):
        dcgm.gpus[0]["XID_ERRORS"], dcgm.gpus[1]["XID_ERRORS"] = codes
        site.scrape()
        assert site.gpus("a") == ["free", "faulty"]
    assert site.get("/nodes/a")["gpus"][1]["faults"] == ["xid_62"]
    site.reboot()
    assert site.gpus("a") == ["free", "free"]


def test_nvidia_gpu_exporter_reports_faults(make_site):
    smi = NvidiaSmi("a", 3)
    smi.gpus[0]["gpu_recovery_action"] = 1
    for index, xid in ((1, 79), (2, 31)):
        smi.more += line("nvidia_smi_xid_errors_total", 2, uuid=smi.uuid(index), xid=xid)
    site = make_site(smi)
    assert [gpu["faults"] for gpu in site.get("/nodes/a")["gpus"]] == [["needs_reset"], ["xid_79"], []]
    smi.gpus[0]["gpu_recovery_action"], smi.more = 0, ""
    site.scrape()
    assert site.gpus("a") == ["free", "faulty", "free"]


def test_a_gpu_that_vanishes_is_unknown_until_a_reboot(make_site):
    dcgm = Dcgm("a", 2)
    site = make_site(dcgm)
    del dcgm.gpus[1]
    dcgm.gpus[0]["FB_FREE"] -= 1
    site.scrape()
    assert site.gpus("a") == ["free", "unknown"]
    assert site.get("/nodes/a")["gpus"][0]["memory_bytes"] == 81559 * MIB
    site.reboot()
    assert site.gpus("a") == ["free"]


@pytest.mark.parametrize("failing", [[GPUS], [HOST], [HOST, GPUS]])
def test_the_node_is_down_if_either_exporter_is_and_keeps_its_gpus(make_site, failing):
    site = make_site(Dcgm("a", 2))
    for instance in failing:
        site.exporters[instance].up = False
    for step in (site.scrape, site.restart):
        step()
        assert (site.states(), site.gpus("a")) == ({"a": "down"}, ["unknown", "unknown"])
        assert f"the scrape of {failing[0]} fails" in site.reason()
        site.refusal("busy", gpus=2)


def test_an_outage_of_the_gpu_exporter_makes_the_node_flap(make_site):
    site = make_site(Dcgm("a", 1))
    for site.exporters[GPUS].up in (False, True):
        site.scrape()
    assert site.states() == {"a": "flapping"}


def test_a_gpu_exporter_that_is_no_longer_a_target_takes_no_gpus_away(make_site):
    site = make_site(Dcgm("a", 2))
    del site.exporters[GPUS]
    for step in (site.scrape, site.restart):
        step()
        assert (site.states(), site.gpus("a")) == ({"a": "stale"}, ["unknown", "unknown"])
        assert "no GPU exporter (dcgm, nvidia-smi) is read on 127.0.0.2" in site.reason()


@pytest.mark.parametrize("frozen", [HOST, GPUS])
def test_a_node_is_as_old_as_the_older_of_its_two_scrapes(make_site, frozen):
    site = make_site(Dcgm("a", 1))
    site.frozen.add(frozen)
    site.release(site.grant(gpus=1))
    site.scrape()
    assert site.gpus("a") == ["settling"]
    for _ in range(3):
        site.scrape()
    assert site.states() == {"a": "stale"}


def test_a_gpu_exporter_that_serves_nothing_goes_stale(make_site):
    site = make_site(Dcgm("a", 1))
    site.exporters[GPUS].gpus.clear()
    for _ in range(4):
        site.scrape()
    assert (site.states(), site.gpus("a")) == ({"a": "stale"}, ["unknown"])
    assert GPUS in site.reason()


def test_promalloc_exporter_takes_precedence_even_while_it_is_down(make_site):
    ours = node("ours", 1)
    site = make_site(Dcgm("a", 2), {OURS: ours})
    assert site.states() == {"ours": "ready"}
    ours.up = False
    for step in (site.scrape, site.restart):
        step()
        assert site.states() == {"ours": "down"}


def test_promalloc_exporter_takes_precedence_at_another_address_too(make_site):
    ours = node("ours", 1)
    ours.gpus[0].uuid = uuid_of("a", 0)
    assert make_site(Dcgm("a", 1), {"by-name:10835": ours}).states() == {"ours": "ready"}


def test_a_node_label_joins_exporters_with_different_addresses(make_site):
    labels = {HOST: {"node": "named"}, "127.0.9.9:9400": {"node": "named"}}
    site = make_site(None, {"127.0.9.9:9400": Dcgm("a", 1)}, labels)
    assert site.states() == {"named": "ready"}
    assert site.grant(gpus=1)["head"]["address"] == "127.0.0.2"


def test_a_machine_that_lacks_an_exporter_gets_no_work_and_says_why(make_site):
    more = {
        "web:9100": NodeExporter("web"),
        "pod:9400": Dcgm("pod", 1),
        "other:10835": node("other", 1),
        "127.0.0.4:9100": NodeExporter("cpu"),
    }
    site = make_site(NvidiaSmi("a", 1), more, {"127.0.0.4:9100": {"promalloc_gpus": "none"}}, "dcgm")
    reasons = {
        "a": f"{GPUS} is not one of the exporters in telemetry.sources",
        "web": "narrow telemetry.selector",
        "pod:9400": "no node_exporter is read on pod",
        "other:10835": "no series of telemetry.sources (dcgm)",
    }
    assert site.states() == dict.fromkeys(reasons, "provisioning") | {"cpu": "ready"}
    assert [name for name, reason in reasons.items() if reason not in site.reason(name)] == []


@pytest.mark.parametrize("names", [["old"], ["new"], ["old", "new"]])
def test_dcgm_is_read_under_its_old_and_new_names(make_site, names):
    dcgm = Dcgm("a", 6, names)
    dcgm.gpus[0] |= {"FB_TOTAL": 81559}
    dcgm.gpus[1] |= {"FB_USED": 40000, "FB_FREE": 41079}
    dcgm.gpus[2] |= {"FB_USED": 400, "FB_FREE": 80679, "GPU_UTIL": 97}
    dcgm.gpus[3]["XID_ERRORS"], dcgm.gpus[4]["ROW_REMAP_FAILURE"] = 79, 1
    site = make_site(dcgm)
    assert site.gpus("a") == ["free", "foreign", "foreign", "faulty", "faulty", "free"]
    gpus = site.get("/nodes/a")["gpus"]
    assert {gpu["memory_bytes"] for gpu in gpus} == {81559 * MIB}
    assert [(each.utilization, each.temperature) for each in site.readings()[1:3]] == [(0, 31), (0.97, 31)]


def test_two_names_for_one_reading_must_agree(make_site):
    dcgm = Dcgm("a", 2)
    dcgm.gpus[0]["FB_USED_BYTES"], dcgm.gpus[1]["FB_USED_BYTES"] = MIB // 2, 9 * GIB
    assert make_site(dcgm).gpus("a") == ["free", "unknown"]


@pytest.mark.parametrize(
    ("taken", "idle"),
    [
        ({"pod": "trainer"}, {"pod": ""}),
        ({"pod_name": "trainer"}, {}),
        ({"hpc_job": "4711"}, {}),
        ({"pod": "scraped", "exported_pod": "trainer"}, {"pod": "scraped"}),
        ({"pod": "trainer"}, {"pod": "dcgm-exporter-x7k2p"}),  # the exporter's own
    ],
)
def test_an_idle_gpu_that_another_scheduler_has_assigned_is_foreign(make_site, taken, idle):
    dcgm = Dcgm("a", 2)
    dcgm.labels = {0: taken, 1: idle}
    site = make_site(dcgm)
    assert site.gpus("a") == ["foreign", "free"]
    dcgm.labels = {}
    site.scrape()
    assert site.gpus("a") == ["free", "free"]


def test_load_without_memory_is_not_a_job(make_site):
    smi = NvidiaSmi("a", 3)
    smi.run(1)
    smi.run(2, unlisted=300)
    for fields in smi.gpus.values():
        fields["utilization_gpu_ratio"] = 1
    assert make_site(smi).gpus("a") == ["free", "free", "foreign"]


def test_an_idle_desktop_is_free_and_work_beside_it_is_not(make_site):
    compositor = ("/usr/bin/kwin_wayland", 25)
    smi = NvidiaSmi("a", 8)
    smi.run(0, compositor, ("/opt/chrome/chrome --type=gpu-process --log=/tmp/x", 200), unlisted=571)
    smi.run(1, unlisted=600)
    smi.gpus[1]["display_active"] = 1
    smi.run(2, compositor, ("python", 10), unlisted=571)  # a job that has just started
    smi.run(3, compositor, unlisted=6000)
    smi.run(4, compositor, unlisted=571)
    smi.gpus[4]["utilization_gpu_ratio"] = 0.9
    smi.run(5, ("Xorg", 20000))
    smi.run(6, compositor)
    smi.gpus[6]["compute_apps"] = 2  # one is not named
    smi.run(7, ("/opt/bin/watcher-v2", 700))
    site = make_site(smi)
    assert site.gpus("a") == ["free", "free", *["foreign"] * 6]
    assert [(each.processes, each.helper_memory // MIB) for each in site.readings()] == [
        *((0, 796), (0, 600), (1, 596), (0, 25 + 2048)),
        *((1, 0), (1, 0), (2, 0), (1, 0)),
    ]
    site.set_rules("version: 1\ntelemetry: {sources: [nvidia-smi], helpers: [watcher-*]}")
    site.scrape()
    assert site.gpus("a")[7] == "free"

    smi.more += line("nvidia_smi_compute_apps_last_collect_success", 0)
    site.scrape()
    assert site.gpus("a") == ["foreign"] * 8


def test_each_exporter_has_its_own_numbers_for_compute_modes(make_site):
    dcgm, smi = Dcgm("a", 5), NvidiaSmi("b", 6)
    for index, number in enumerate([0, 2, 1, BLANK_64, 9]):
        dcgm.gpus[index]["COMPUTE_MODE"] = number
    for index, number in enumerate([0, 3, 2, 1, 3, "NaN"]):
        smi.gpus[index]["compute_mode"] = number
    smi.run(4, ("nvidia-cuda-mps-server", 30))
    site = make_site(dcgm, {"127.0.0.3:9100": NodeExporter("b"), "127.0.0.3:9835": smi})
    shared, exclusive, prohibited = ComputeMode
    assert [each.compute_mode for each in site.readings()[:4]] == [shared, exclusive, prohibited, shared]
    modes = [each.compute_mode for each in site.readings("b")[:5]]
    assert modes == [shared, exclusive, prohibited, exclusive, shared]
    assert (site.gpus("a")[3:], site.gpus("b")[4:]) == (["free", "unknown"], ["free", "unknown"])


def test_a_file_cache_in_gpu_memory_is_free_only_where_every_process_is_listed(make_site):
    dcgm, smi = Dcgm("a", 1), NvidiaSmi("b", 3)
    dcgm.gpus[0] |= {"FB_USED": 9000, "FB_FREE": 72079}
    smi.model = "NVIDIA GH200 480GB"
    dcgm.labels[0] = {"modelName": smi.model}
    smi.run(0, unlisted=9000)
    smi.run(1, ("python", 1000), unlisted=9000)
    smi.run(2, unlisted=9000)
    del smi.gpus[2]["compute_apps"]
    site = make_site(dcgm, {"127.0.0.3:9100": NodeExporter("b"), "127.0.0.3:9835": smi})
    assert site.gpus("b") == ["free", "foreign", "foreign"]
    assert [each.used for each in site.readings("b")] == [0, 1000 * MIB, 9000 * MIB]
    assert site.gpus("a") == ["foreign"] and "dcgm-exporter lists no processes" in site.reason()


@pytest.mark.parametrize(("cache", "least", "free"), [(32, 2, 56), (1, 2, 26), (90, 2, 26), (32, None, 26)])
def test_the_cache_that_zfs_gives_back_is_free(make_site, cache, least, free):
    zfs = line("node_zfs_arc_size", cache * GIB) + line("node_zfs_arc_c_min", least and least * GIB)
    site = make_site(Dcgm("a", 1), {HOST: NodeExporter("a", available=26 * GIB, more=zfs)})
    assert site.get("/nodes/a")["free_memory_bytes"] == free * GIB


CONTRADICTIONS = {
    "too little": (Dcgm, lambda exporter: exporter.gpus[1].update(FB_FREE=1024)),
    "less than before": (Dcgm, lambda exporter: exporter.gpus[1].update(FB_FREE=61000)),
    "more than before": (Dcgm, lambda exporter: exporter.gpus[1].update(FB_USED=40000)),
    "more than the total": (Dcgm, lambda exporter: exporter.gpus[1].update(FB_TOTAL=40000)),
    "less than the reserve explains": (
        Dcgm,
        lambda exporter: exporter.gpus[1].update(FB_TOTAL=81559, FB_FREE=78000),
    ),
    "one index": (Dcgm, lambda exporter: exporter.labels.update({1: {"gpu": 2}})),
    "no index": (Dcgm, lambda exporter: exporter.labels.update({1: {"gpu": "N/A"}})),
    "too little free": (NvidiaSmi, lambda exporter: exporter.gpus[1].update(memory_free_bytes=GIB)),
    "used and yet free": (NvidiaSmi, lambda exporter: exporter.gpus[1].update(memory_used_bytes=9 * GIB)),
    "two indices": (NvidiaSmi, lambda exporter: exporter.gpus[1].update(index=7)),
    "processes": (NvidiaSmi, lambda exporter: exporter.run(1, ("python", 9000), unlisted=-9000)),
    "count": (NvidiaSmi, lambda exporter: exporter.gpus[1].update(compute_apps="NaN")),
}


@pytest.mark.parametrize("name", CONTRADICTIONS)
def test_a_contradiction_makes_its_gpu_unknown_and_changes_no_stored_hardware(make_site, name):
    kind, contradict = CONTRADICTIONS[name]
    site = make_site(kind("a", 3))
    before = site.stored()
    contradict(site.exporters[GPUS])
    for step in (site.scrape, site.restart):
        step()
        assert site.gpus("a") == ["free", "unknown", "unknown" if name == "one index" else "free"]
        assert site.stored() == before
        assert name == "no index" or "is unknown, because" in site.reason()
    site.exporters[GPUS] = kind("a", 3)
    site.scrape()
    assert (site.gpus("a"), site.reason()) == (["free"] * 3, None)


def test_a_wrong_first_size_is_unknown_if_the_name_shows_it_and_is_corrected_otherwise(make_site):
    dcgm = Dcgm("a", 2)
    dcgm.labels[1] = {"modelName": "NVIDIA H200"}
    dcgm.gpus[0]["FB_FREE"] = dcgm.gpus[1]["FB_FREE"] = 1024
    site = make_site(dcgm)
    assert site.gpus("a")[0] == "unknown"
    dcgm.gpus[0]["FB_FREE"] = dcgm.gpus[1]["FB_FREE"] = 81079
    site.scrape()
    assert [gpu["memory_bytes"] for gpu in site.get("/nodes/a")["gpus"]] == [81559 * MIB] * 2


def test_more_ram_available_than_installed_is_invalid(make_site):
    site = make_site(Dcgm("a", 1), {HOST: NodeExporter("a", available=65 * GIB)})
    (shown,) = site.get("/nodes")["nodes"]
    assert shown["state"] == "provisioning" and "contradict each other" in shown["reason"]


def test_faults_and_vanished_gpus_outlast_the_allocator_but_not_a_reboot(make_site):
    dcgm = Dcgm("a", 3)
    site = make_site(dcgm)
    dcgm.gpus[0]["XID_ERRORS"] = 62
    del dcgm.gpus[2]
    site.scrape()
    dcgm.gpus[0]["XID_ERRORS"] = 45
    site.restart()
    assert site.gpus("a") == ["faulty", "free", "unknown"]
    assert site.get("/nodes/a")["gpus"][0]["faults"] == ["xid_62"]
    site.exporters[HOST].booted_at = site.now + 5  # while no allocator looks
    site.restart()
    assert site.gpus("a") == ["free", "free"]
    assert not any(gpu.faults for gpu in site.stored()[0].gpus)


def test_a_fault_from_before_a_reboot_is_not_taken_for_a_new_one(make_site):
    dcgm = Dcgm("a", 1)
    dcgm.gpus[0]["XID_ERRORS"] = 79
    site = make_site(dcgm)
    site.frozen.add(GPUS)
    site.reboot()
    site.frozen.clear()
    dcgm.gpus[0]["XID_ERRORS"] = 0
    site.scrape()
    assert site.gpus("a") == ["free"]


def test_a_fault_stays_with_a_machine_that_is_renamed(make_site):
    dcgm = Dcgm("a", 2)
    dcgm.gpus[0]["XID_ERRORS"] = 62
    site = make_site(dcgm)
    dcgm.gpus[0]["XID_ERRORS"], site.exporters[HOST].name = 45, "b"
    site.scrape()
    assert "members" not in site.ask(gpus=2).json
    site.scrape()
    assert site.gpus("b") == ["faulty", "free"]


def test_a_fault_that_one_allocator_saw_reaches_the_other(make_site):
    one, other = make_site(Dcgm("a", 3)), make_site(Dcgm("a", 3))
    for index, site in enumerate((one, other)):
        for code in (62, 45):
            site.exporters[GPUS].gpus[index]["XID_ERRORS"] = code
            site.scrape()
    one.scrape()
    assert one.gpus("a") == other.gpus("a") == ["faulty", "faulty", "free"]
    other.scrape()
    one.reboot()
    other.reboot()
    one.scrape()
    assert one.gpus("a") == other.gpus("a") == ["free"] * 3


def test_an_allocator_that_stores_a_node_keeps_a_fault_that_it_has_not_seen(make_site, monkeypatch):
    one, other = make_site(Dcgm("a", 1)), make_site(Dcgm("a", 2))
    one.exporters[GPUS].gpus[0]["XID_ERRORS"] = 62
    other.exporters[GPUS].labels[1] = {"modelName": "NVIDIA H200"}
    read = other.read
    monkeypatch.setattr(other, "read", lambda *given: one.scrape() or read(*given))
    other.scrape()
    assert [[fault.reason for fault in gpu.faults] for gpu in other.stored()[0].gpus] == [["xid_62"], []]


def test_dcgms_optional_fields_show_faults_that_the_last_xid_hides(make_site):
    dcgm = Dcgm("a", 3)
    dcgm.gpus[0]["GPU_RECOVERY_ACTION"] = 1
    for index, count in ((1, 1), (2, 0)):
        dcgm.more += line("DCGM_EXP_XID_ERRORS_COUNT", count, UUID=uuid_of("a", index), xid=48)
    assert [gpu["faults"] for gpu in make_site(dcgm).get("/nodes/a")["gpus"]] == [
        ["needs_reset"],
        ["xid_48"],
        [],
    ]


def test_a_lost_gpu_keeps_its_fault_when_the_others_take_its_index(make_site):
    dcgm = Dcgm("a", 3)
    site, whole = make_site(dcgm), dcgm.exposition
    dcgm.gpus[0]["XID_ERRORS"] = 79
    site.scrape()
    dcgm.gpus[0]["XID_ERRORS"] = 0
    rest = "".join(each for each in whole().splitlines(True) if 'gpu="0"' not in each)
    dcgm.exposition = lambda: rest.replace('gpu="1"', 'gpu="0"').replace('gpu="2"', 'gpu="1"')
    site.restart()
    assert site.gpus("a") == ["free", "free", "faulty"]
    dcgm.exposition = whole
    site.scrape()
    assert site.gpus("a") == ["faulty", "free", "free"]


def test_a_size_that_was_learnt_on_a_busy_gpu_is_corrected_once_and_outlasts_a_reboot(make_site):
    dcgm = Dcgm("a", 1)
    idle = dict(dcgm.gpus[0])
    dcgm.gpus[0] |= {"FB_USED": 20000}
    site = make_site(dcgm)
    dcgm.gpus[0] |= idle
    site.restart()
    assert site.gpus("a") == ["free"]
    dcgm.gpus[0] |= {"FB_FREE": idle["FB_FREE"] * 3 // 4}
    site.reboot()
    assert site.gpus("a") == ["unknown"]
