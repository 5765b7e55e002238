"""Reads the CPU and RAM limits of a cgroup, version 1 or 2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_CONTROLLERS = ("memory", "cpu", "cpuacct", "cpuset")
_UNIFIED = ""  # version 2 names no controller


class MemoryLimit(NamedTuple):
    total: int
    available: int


class CpuLimit(NamedTuple):
    cores: float
    used_seconds: float


@dataclass(frozen=True)
class Cgroup:
    """The cgroup directories whose limits apply to this node. With none, there are no limits."""

    levels: dict[str, list[Path]] = field(default_factory=dict)
    """For each controller, the directories whose limits apply, outermost first."""

    @classmethod
    def find(cls, *, own: bool, root: Path = Path("/")) -> "Cgroup":
        """Returns the root of the mounted cgroup hierarchy, which has limits only inside a container.

        With `own`, the levels down to this process's cgroup count too. That is not the default, because a
        limit on the exporter's own service does not apply to jobs.
        """
        memberships = _memberships(_read(root / "proc/self/cgroup"))
        levels: dict[str, list[Path]] = {}
        for controller, mount_root, mount_point in _mounts(_read(root / "proc/self/mountinfo")):
            directories = [root / mount_point.lstrip("/")]
            membership = PurePosixPath(memberships.get(controller, "/"))
            if own and membership.is_relative_to(mount_root) and ".." not in membership.parts:
                for part in membership.relative_to(mount_root).parts:
                    directories.append(directories[-1] / part)
            levels.setdefault(controller, directories)
        return cls(levels)

    def memory(self, host_total: int) -> MemoryLimit | None:
        """Returns the tightest memory limit and what is left of it, or None if the host's own is tighter."""
        limits = []
        for level in self._levels("memory"):
            limit = _parse_number(_read(level / "memory.max") or _read(level / "memory.limit_in_bytes"))
            if limit is not None and limit < host_total:
                limits.append(MemoryLimit(limit, max(0, limit - _working_set(level))))
        if not limits:
            return None
        return MemoryLimit(min(limit.total for limit in limits), min(limit.available for limit in limits))

    def cpu(self, host_cores: int) -> CpuLimit | None:
        """Returns the tightest CPU limit and the time used under it, or None if the host's own is tighter."""
        limits = [(_quota(level), depth) for depth, level in enumerate(self._levels("cpu"))]
        limits += [(_pinned_cores(level), depth) for depth, level in enumerate(self._levels("cpuset"))]
        effective = [(cores, depth) for cores, depth in limits if cores and cores < host_cores]
        if not effective:
            return None
        cores, depth = min(effective)
        accounting_levels = self._levels("cpuacct")[: depth + 1]
        if not accounting_levels:
            raise OSError("the cgroup limits CPU, but no cpuacct controller is mounted to report its use")
        return CpuLimit(cores, _cpu_seconds(accounting_levels[-1]))

    def _levels(self, controller: str) -> list[Path]:
        return self.levels.get(controller) or self.levels.get(_UNIFIED, [])


def count_cpus(cpu_list: str) -> int:
    """Returns the number of CPUs in a list such as "0-3,8"."""
    ranges = re.findall(r"([0-9]+)(?:-([0-9]+))?", cpu_list)
    return sum(max(0, int(last or first) - int(first) + 1) for first, last in ranges)


def _memberships(text: str) -> dict[str, str]:
    """Returns the cgroup path of each controller, given the text of /proc/self/cgroup."""
    rows = (line.split(":", 2) for line in text.splitlines())
    return {controller: row[2] for row in rows if len(row) == 3 for controller in row[1].split(",")}


def _mounts(mountinfo: str) -> Iterator[tuple[str, str, str]]:
    """Yields the controller, root and mount point of each cgroup mount."""
    for line in mountinfo.splitlines():
        mount, _, file_system = line.partition(" - ")
        match mount.split(), file_system.split():
            case [_, _, _, root, point, *_], ["cgroup2", *_]:
                yield _UNIFIED, _unescape(root), _unescape(point)
            case [_, _, _, root, point, *_], ["cgroup", _, options]:
                for controller in set(options.split(",")).intersection(_CONTROLLERS):
                    yield controller, _unescape(root), _unescape(point)


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _working_set(level: Path) -> int:
    """Returns the cgroup's memory use without its page cache."""
    used = _parse_number(_read(level / "memory.current") or _read(level / "memory.usage_in_bytes"))
    if used is None:
        raise OSError(f"cannot read the memory use of cgroup {level}")
    stat = _read_counters(level / "memory.stat")
    # The kernel drops page cache before it enforces the limit, as MemAvailable assumes on a host.
    prefix = "total_" if "total_inactive_file" in stat else ""
    return max(0, used - stat.get(f"{prefix}inactive_file", 0) - stat.get(f"{prefix}active_file", 0))


def _quota(level: Path) -> float | None:
    fields = _read(level / "cpu.max").split()
    if len(fields) != 2:
        fields = [_read(level / "cpu.cfs_quota_us"), _read(level / "cpu.cfs_period_us")]
    quota, period = map(_parse_number, fields)
    return quota / period if quota and period else None


def _pinned_cores(level: Path) -> float:
    return count_cpus(_read(level / "cpuset.cpus.effective") or _read(level / "cpuset.effective_cpus"))


def _cpu_seconds(level: Path) -> float:
    if (nanoseconds := _parse_number(_read(level / "cpuacct.usage"))) is not None:
        return nanoseconds / 1e9
    if (microseconds := _read_counters(level / "cpu.stat").get("usage_usec")) is not None:
        return microseconds / 1e6
    raise OSError(f"cannot read the CPU use of cgroup {level}")


def _read_counters(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(?m)^(\w+) ([0-9]+)$", _read(path))}


def _parse_number(text: str) -> int | None:
    """Returns the number, or None for other text such as "max" and "-1", which mean no limit."""
    return int(text) if text.isdecimal() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""
