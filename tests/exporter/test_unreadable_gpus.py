"""Tests the count of GPUs that are on the PCI bus but that NVML does not list."""

from promalloc_exporter import names
from promalloc_exporter.gpu.pci import PciGpus
from tests.exporter.pci_bus import MI300X, with_pci_devices, write_pci_devices

H100 = ("0x10de", "0x2330", "0x030200")
NO_GPUS = {
    "0000:02:00.0": ("0x1a03", "0x2000", "0x030000", "ast"),  # a BMC
    "0000:03:00.0": ("0x102b", "0x0536", "0x030000", "mgag200"),  # another
    "0000:04:03.0": ("0x1002", "0x515e", "0x030000", "radeon"),  # an old server's console
    "0000:00:02.0": ("0x8086", "0xa780", "0x030000", "i915"),  # in the processor
    "0000:00:0b.0": ("0x8086", "0x7d1d", "0x120000", "intel_vpu"),
    "0000:0e:00.0": ("0x1002", "0x164e", "0x030000", "amdgpu"),  # in the processor, like the next
    "0000:0e:00.2": ("0x1022", "0x1649", "0x108000", "ccp"),
    "0000:05:00.0": ("0x10de", "0x22a3", "0x068000"),  # an NVSwitch
    "0000:06:00.1": ("0x1002", "0xab30", "0x040300"),  # sound
    "0000:07:00.0": (*H100, "vfio-pci"),
}


def test_only_discrete_gpus_are_counted(tmp_path):
    gpus = {
        "0000:06:00.0": ("0x1002", "0x744c", "0x030000", "amdgpu"),
        "0000:00:09.0": ("0x1002", "0x740f", "0x038000"),
        "0000:10:00.0": ("0x8086", "0x0bd5", "0x038000", "i915"),
        "0000:11:00.0": (*H100, "nouveau"),
        "0000:12:00.0": (*H100, "nvidia"),
    }
    bus = PciGpus(write_pci_devices(tmp_path, NO_GPUS | gpus))
    assert bus.unreadable(has_nvidia_driver=True) == {"AMD": 2, "Intel": 1, "NVIDIA": 1}
    assert bus.unreadable(has_nvidia_driver=False) == {"AMD": 2, "Intel": 1, "NVIDIA": 2}
    assert PciGpus(tmp_path / "missing").unreadable(has_nvidia_driver=False) == {}


def test_unreadable_gpus_are_logged_once_and_the_node_stays_usable(start_exporter, tmp_path):
    devices = NO_GPUS | {"0000:20:00.0": MI300X, "0000:21:00.0": MI300X, "0000:22:00.0": (*H100, "nvidia")}
    exporter = start_exporter(None, command=with_pci_devices(tmp_path, devices))
    metrics = exporter.scrape()
    assert metrics.by("vendor", names.UNREADABLE_GPUS) == {"AMD": 2, "NVIDIA": 1}
    assert set(metrics.by("collector", names.COLLECTOR_SUCCESS).values()) == {1}
    assert exporter.log.count("2 AMD GPU") == exporter.log.count("libnvidia-ml.so.1") == 1

    exporter.append("count=1")
    assert exporter.scrape().by("vendor", names.UNREADABLE_GPUS) == {"AMD": 2}
