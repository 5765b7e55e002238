"""Stand-ins for dcgm-exporter, nvidia_gpu_exporter and node_exporter, after their docs and source."""

import time
import uuid as uuids
from dataclasses import dataclass, field

from promalloc.model.units import GIB, MIB

BLANK_32, BLANK_64, BLANK_FLOAT = 0x7FFFFFF0, 0x7FFFFFFFFFFFFFF0, 2.0**47


def uuid_of(machine, index):
    return f"GPU-{uuids.uuid5(uuids.NAMESPACE_DNS, f'{machine}-{index}')}"


def line(name, value, /, **labels):
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return "" if value is None else f"{name}{{{pairs}}} {value}\n"


NEW_NAMES = {
    **{f"FB_{each}": (f"FB_{each}_BYTES", MIB) for each in ("FREE", "USED", "RESERVED")},
    "FB_TOTAL": ("FB_CAPACITY_BYTES", MIB),
    "GPU_UTIL": ("GPU_UTIL_RATIO", 0.01),
    "GPU_TEMP": ("GPU_TEMP_CELSIUS", 1),
    "XID_ERRORS": ("XID_ERROR", 1),
    "ROW_REMAP_FAILURE": ("ROW_REMAP_FAILED", 1),
}


class Dcgm:
    """`gpus` has each GPU's fields by index, under the old names and without DCGM_FI_DEV_.

    `slices` has MIG instances' numbers, and `labels` has more labels, both by index. `names` says whether it
    serves the old names, those of version 4.9, or both.
    """

    def __init__(self, machine, count, names=("old",)):
        self.machine, self.up, self.slices, self.labels, self.names = machine, True, {}, {}, names
        self.more = ""
        idle = {"FB_FREE": 81079, "FB_USED": 0, "FB_RESERVED": 480, "GPU_UTIL": 0, "GPU_TEMP": 31}
        self.gpus = {index: idle | {"XID_ERRORS": 0, "ROW_REMAP_FAILURE": 0} for index in range(count)}

    def exposition(self):
        text = "go_goroutines 9\n" + self.more
        for index, fields in self.gpus.items():
            labels = {"gpu": index, "UUID": uuid_of(self.machine, index), "device": f"nvidia{index}"}
            labels |= {"modelName": "NVIDIA H100 80GB HBM3", "Hostname": "dcgm-exporter-x7k2p"}
            labels |= self.labels.get(index, {})
            slices = [{"GPU_I_PROFILE": "3g.40gb", "GPU_I_ID": each} for each in self.slices.get(index, ())]
            for more in slices or [{}]:
                for name, value in fields.items():
                    if "old" in self.names:
                        text += line(f"DCGM_FI_DEV_{name}", value, **labels, **more)
                    if "new" in self.names and name in NEW_NAMES:
                        new, factor = NEW_NAMES[name]
                        text += line(f"DCGM_FI_DEV_{new}", value * factor, **labels, **more)
        return text


class NvidiaSmi:
    """An `old` one has no exit code, and no index among its labels."""

    def __init__(self, machine, count, old=False):
        self.machine, self.up, self.old, self.exit_code, self.more = machine, True, old, 0, ""
        self.model = "NVIDIA GeForce RTX 4090"
        idle = {"memory_total_bytes": 24564 * MIB, "memory_free_bytes": 24200 * MIB, "memory_used_bytes": MIB}
        self.gpus = {
            index: idle | {"utilization_gpu_ratio": 0, "temperature_gpu": 40, "index": index}
            for index in range(count)
        }

    def uuid(self, index):
        return uuid_of(self.machine, index).removeprefix("GPU-")

    def run(self, index, *programs, unlisted=0):
        """Start programs, each a command and its MiB, beside `unlisted` MiB that no compute process holds."""
        used = (sum(memory for _, memory in programs) + unlisted) * MIB
        self.gpus[index] |= {"memory_used_bytes": used, "memory_free_bytes": 24201 * MIB - used}
        self.gpus[index]["compute_apps"] = len(programs)
        for pid, (command, memory) in enumerate(programs, 100):
            labels = {"uuid": self.uuid(index), "pid": pid, "process_name": command}
            self.more += line("nvidia_smi_compute_app_info", 1, **labels)
            self.more += line("nvidia_smi_compute_app_used_memory_bytes", memory * MIB, **labels)

    def exposition(self):
        text = line("nvidia_smi_failed_scrapes_total", int(bool(self.exit_code))) + self.more
        text += line("nvidia_smi_command_exit_code", None if self.old else self.exit_code)
        for index, fields in {} if self.exit_code else self.gpus.items():
            uuid, new = self.uuid(index), {} if self.old else {"index": index, "compute_cap": "8.9"}
            text += line("nvidia_smi_gpu_info", 1, uuid=uuid, name=self.model, **new)
            text += "".join(line(f"nvidia_smi_{name}", value, uuid=uuid) for name, value in fields.items())
        return text


@dataclass
class NodeExporter:
    """Of its 8 cores, `busy` have been in use since the boot, and one of the rest has waited for a disk."""

    name: str
    busy: int = 0
    up: bool = True
    booted_at: float = 1.7e9
    available: int = 48 * GIB
    more: str = ""
    clock: object = field(default=time.time)

    def exposition(self):
        uptime = self.clock() - self.booted_at
        text = line("node_uname_info", 1, nodename=self.name, machine="x86_64", sysname="Linux") + self.more
        for core in range(8):
            spent_in = "user" if core < self.busy else "iowait" if core == self.busy else "idle"
            for mode in ("user", "iowait", "idle"):
                text += line("node_cpu_seconds_total", uptime * (mode == spent_in), cpu=core, mode=mode)
        for mountpoint, free in (("/", 100 * GIB), ("/boot", GIB)):
            text += line("node_filesystem_size_bytes", 2 * free, mountpoint=mountpoint)
            text += line("node_filesystem_avail_bytes", free, mountpoint=mountpoint)
        text += line("node_memory_MemTotal_bytes", 64 * GIB) + line(
            "node_memory_MemAvailable_bytes", self.available
        )
        return text + line("node_boot_time_seconds", self.booted_at) + line("node_time_seconds", self.clock())
