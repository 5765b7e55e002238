"""Builds a made-up /sys/bus/pci/devices, and runs the exporter with it in place of the real one."""

from tests.support.exporter import COMMAND

# The vendor, the device and the class, as the kernel writes them.
MI300X = ("0x1002", "0x74a1", "0x120000")


def write_pci_devices(directory, devices):
    """Writes `devices`, which is {address: (vendor, device, class[, driver])}. Returns the directory."""
    for address, (vendor, device, kind, *driver) in devices.items():
        (directory / address).mkdir(parents=True)
        for name, value in {"vendor": vendor, "device": device, "class": kind}.items():
            (directory / address / name).write_text(f"{value}\n")
        if driver:
            (directory / address / "driver").symlink_to(f"../../drivers/{driver[0]}")
    return directory


def with_pci_devices(directory, devices):
    """Returns a command that starts the exporter in a mount namespace of its own."""
    script = 'mount --bind "$0" /sys/bus/pci/devices && exec "$@"'
    made_up = write_pci_devices(directory / "devices", devices)
    return ("unshare", "--map-root-user", "--mount", "sh", "-c", script, str(made_up), *COMMAND)
