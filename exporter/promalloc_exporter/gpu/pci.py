"""Finds the machine's GPUs on the PCI bus, which needs neither a driver nor root."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

_VENDORS = {"0x1002": "AMD", "0x8086": "Intel", "0x10de": "NVIDIA"}
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"  # AMD's Instinct MI300 is an accelerator
_AMD_PROCESSOR_VENDOR = "0x1022"
_INTEL_INTEGRATED_ADDRESS = "0000:00:02.0"
_AMD_CONSOLE_CHIPS = frozenset({"0x515e", "0x4752"})  # the ES1000 and Rage XL of older servers
_VIRTUAL_MACHINE_DRIVERS = frozenset({"vfio-pci", "pci-stub", "nvgrace_gpu_vfio_pci"})


class PciGpus:
    """Lists the discrete GPUs on the PCI bus once, at the start, and counts those that cannot be read."""

    def __init__(self, devices: Path = Path("/sys/bus/pci/devices")) -> None:
        self._vendors: dict[Path, str] = {}
        with suppress(OSError):  # the machine or container shows no PCI bus
            self._vendors = {each: vendor for each in devices.iterdir() if (vendor := _gpu_vendor(each))}

    def unreadable(self, *, has_nvidia_driver: bool) -> Counter[str]:
        """Counts by vendor the GPUs that NVML does not list, except those set aside for virtual machines."""
        counts: Counter[str] = Counter()
        for device, vendor in self._vendors.items():
            driver = (device / "driver").resolve().name
            if driver not in _VIRTUAL_MACHINE_DRIVERS and not (driver == "nvidia" and has_nvidia_driver):
                counts[vendor] += 1
        return counts


def _gpu_vendor(device: Path) -> str | None:
    """Returns the vendor of a discrete GPU, or None for any other device."""
    vendor, device_class = _VENDORS.get(_attribute(device, "vendor")), _attribute(device, "class")
    if vendor is None or (device / "physfn").exists():  # a virtual function is part of another GPU
        return None
    if vendor == "AMD" and device_class.startswith(_ACCELERATOR_CLASS):
        return vendor
    if not device_class.startswith(_DISPLAY_CLASS):
        return None
    if vendor == "Intel" and device.name == _INTEL_INTEGRATED_ADDRESS:
        return None
    if vendor == "AMD":
        # A Ryzen's integrated GPU shares its PCI slot with other parts of the processor.
        slot_vendors = {_attribute(each, "vendor") for each in device.parent.glob(f"{device.stem}.*")}
        if _AMD_PROCESSOR_VENDOR in slot_vendors or _attribute(device, "device") in _AMD_CONSOLE_CHIPS:
            return None
    return vendor


def _attribute(device: Path, name: str) -> str:
    try:
        return (device / name).read_text(errors="replace").strip()
    except OSError:
        return ""
